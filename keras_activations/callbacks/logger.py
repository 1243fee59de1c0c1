"""The base of the callbacks that write summaries to sinks."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from keras_activations import errors, tags
from keras_activations.backends import current
from keras_activations.backends.protocol import Processes, Terms, scales_loss
from keras_activations.callbacks.base import Run
from keras_activations.callbacks.roll_call import WHAT_IS_DUE, WHAT_IS_WATCHED
from keras_activations.callbacks.watcher import Watcher
from keras_activations.capture.interval import Moment, parse_interval
from keras_activations.capture.layer_tree import Node
from keras_activations.capture.request import Captured, Request, Series, Want, fingerprint
from keras_activations.capture.selection import Selection
from keras_activations.capture.stand_in import Step
from keras_activations.records import Record
from keras_activations.sinks import Sink, TensorBoard
from keras_activations.sinks.folders import LogDir
from keras_activations.sinks.writer import Outlet
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.statistics import Compute
from keras_activations.summaries.summary import Summary, merge

Summaries = dict[Series, Summary]


class Output(NamedTuple):
    """What is written for one kind of tensor of one layer."""

    needs: Needs
    histogram: bool = False
    statistics: tuple[tuple[str, Compute], ...] = ()


@dataclass
class _Writing:
    processes: Processes
    outlet: Outlet
    outputs: dict[tuple[str, str], Output] = field(default_factory=dict)
    pooled: Summaries = field(default_factory=dict)
    pooled_at: float | None = None


class SummaryLogger(Watcher):
    """Subclasses say in `_outputs` what to write."""

    def __init__(
        self,
        selection: Selection,
        log_dir: LogDir,
        interval: int | str,
        bins: int,
        eval_batches: int | None,
        sinks: Iterable[Sink] | None,
        initial_step: int | None,
    ) -> None:
        super().__init__(selection, initial_step)
        if selection.is_empty:
            fix = "Leave it out to watch every layer."
            raise errors.bad_argument("layers", "at least one layer", [], fix)
        self._interval = parse_interval(interval)
        self._bins = errors.whole_number("bins", bins, 1, "The default is 64.")
        if eval_batches is not None:
            fix = "Use 0 for no batches, or None for all."
            eval_batches = errors.whole_number("eval_batches", eval_batches, 0, fix)
        self._eval_batches = eval_batches
        self._sinks: Sequence[Sink] = (
            [TensorBoard(log_dir)] if sinks is None else _checked_sinks(sinks)
        )

    def _outputs(
        self, run: Run, chosen: Sequence[Node], tree: Sequence[Node]
    ) -> dict[tuple[str, str], Output]:
        """By layer path and kind of tensor."""
        raise NotImplementedError

    def _review(self, run: Run, summaries: Summaries, record: Record) -> None:
        """A last look at a record before it is written."""

    def _begin(self, run: Run) -> None:
        if run.phase == "validation":
            training = self._runs["train"].state
            run.state = _Writing(training.processes, training.outlet)
        else:
            processes = current.Processes(self._model)
            run.state = _Writing(processes, Outlet(self._sinks if processes.is_chief else ()))
        super()._begin(run)

    def _is_due(self, moment: Moment) -> bool:
        if moment.phase == "train":
            return self._interval.is_due(moment)
        return self._eval_batches is None or moment.index < self._eval_batches

    def _request(self, run: Run, chosen: Sequence[Node], tree: Sequence[Node]) -> Request:
        if not chosen and run.phase != "validation":
            self._warn_once("no layers", "no layer is left to watch, so nothing is logged.")
        outputs = run.state.outputs = self._outputs(run, chosen, tree)
        explicit = self._selection.is_explicit
        return frozenset(
            (path, kind, Want(output.needs, explicit=explicit))
            for (path, kind), output in outputs.items()
        )

    def _gathers(self, run: Run) -> bool:
        return run.phase == "train" or self._eval_batches != 0

    def _terms(self, run: Run, first: Moment) -> Terms:
        terms = {"`eval_batches`": str(self._eval_batches)}
        if run.phase == "train":
            terms[WHAT_IS_DUE] = self._interval.schedule_from(first)
        request = run.subscription.request
        if request is not None and not run.state.processes.share_tensors:
            terms[WHAT_IS_WATCHED] = fingerprint(request, {})  # summaries are merged by name
        return terms

    def _can_wait(self, run: Run) -> bool:
        processes: Processes = run.state.processes
        return processes.count == 1 or processes.share_tensors  # then there is nothing to gather

    def _receive(self, run: Run, step: Step, captured: Captured) -> None:
        writing: _Writing = run.state
        ours = {
            series: summary.for_functions(output.needs.functions)
            for series, summary in captured.summaries.items()
            if (output := writing.outputs.get((series.layer, series.kind))) is not None
        }
        if run.phase == "train":
            self._write(run, step.moment.step, step.wall_time, ours)
        else:
            writing.pooled = self._pool([writing.pooled, ours])
            writing.pooled_at = writing.pooled_at or step.wall_time

    def _end(self, run: Run) -> None:
        writing: _Writing = run.state
        try:
            super()._end(run)
            # Once for the pass, because processes may have different numbers of batches.
            if run.phase != "train" and self._gathers(run) and not run.is_off:
                wall_time = writing.pooled_at or time.time()
                self._write(run, run.clock.completed, wall_time, writing.pooled)
        finally:
            if run.phase != "validation":
                writing.outlet.flush()

    def _pool(self, parts: Sequence[Summaries]) -> Summaries:
        if len(parts) == 1:
            return parts[0]
        every_series = {series: None for part in parts for series in part}
        return {
            series: merge([part[series] for part in parts if series in part], self._bins)
            for series in every_series
        }

    def _write(self, run: Run, step: int, wall_time: float, summaries: Summaries) -> None:
        writing: _Writing = run.state
        everyone = writing.processes.gather(summaries)
        record = Record(run.phase, step, wall_time)
        try:
            summaries = self._pool(everyone)
            for series, summary in summaries.items():
                self._describe(series, summary, writing.outputs[series.layer, series.kind], record)
            self._review(run, summaries, record)
        except Exception as error:
            self._warn_once("fault", f"step {step} is not logged ({errors.describe(error)}).")
            return
        if record.scalars or record.histograms or record.findings:
            writing.outlet.write(record)
        self._warn_of_nonfinite(summaries, record)

    def _describe(self, series: Series, summary: Summary, output: Output, record: Record) -> None:
        for name, compute in output.statistics:
            if (value := compute(summary)) is not None:
                record.scalars[tags.scalar_tag(name, series.path, series.name)] = float(value)
        if output.histogram and (histogram := summary.histogram(self._bins)) is not None:
            alone = series.alone and series.name == f"{series.kind}_0"
            record.histograms[tags.histogram_tag(series.path, series.name, alone)] = histogram

    def _warn_of_nonfinite(self, summaries: Summaries, record: Record) -> None:
        for series, summary in summaries.items():
            if summary.finite == summary.size or "nonfinite" in self._told_of:
                continue
            if not (series.kind.endswith("_grad") and scales_loss(self._model)):
                self._warn_once(
                    "nonfinite",
                    f"{summary.size - summary.finite} of the {summary.size} values in "
                    f"{series.name} of layer {series.path!r} are non-finite (NaN or infinity) at "
                    f"{record.phase} step {record.step}. Such values are left out of histograms "
                    "and statistics, and training goes on.",
                )


def _checked_sinks(sinks: Iterable[Sink]) -> list[Sink]:
    listed = list(sinks) if isinstance(sinks, Iterable) and not isinstance(sinks, str) else [sinks]
    for sink in listed:
        if isinstance(sink, type) or not isinstance(sink, Sink):
            raise errors.bad_argument(
                "sinks",
                "a list of objects with `write(record)` and `flush()`",
                sink,
                'For example sinks=[ka.sinks.TensorBoard("logs"), ka.sinks.Memory()].',
            )
    return listed
