"""The consumer that turns summaries into records, and hands them to the sinks."""

import functools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from keras_activations import kinds
from keras_activations.capture.request import (
    ALL_GRADIENTS,
    LEARNING_RATE,
    LOSS_NUMBER,
    MODEL,
    OPTIMIZER,
    PENALTY,
    WHAT_IS_WATCHED,
    Captured,
    Mask,
    Request,
    Series,
    Want,
    series_of,
)
from keras_activations.consumers import training, units
from keras_activations.consumers.entry import Entry
from keras_activations.consumers.examiner import OF_UNITS, Examiner
from keras_activations.consumers.overview import Overview
from keras_activations.consumers.pool import Pool, merged
from keras_activations.diagnosis.diagnoser import Diagnoser
from keras_activations.diagnosis.observation import LayerFacts
from keras_activations.errors import bad_argument
from keras_activations.kinds import Kind
from keras_activations.records import Finding, Record
from keras_activations.session.consumer import Consumer, Layers, Run
from keras_activations.session.interval import Interval, Moment
from keras_activations.sinks import Sink
from keras_activations.sinks.outlet import Outlet
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.statistics import Statistic, needs_of
from keras_activations.summaries.summary import Summary, histograms

if TYPE_CHECKING:
    from keras_activations.backends.protocol import Terms
    from keras_activations.session.step import Step

_NOTHING, _ONLY_LOSS = Request(), Request.of([LOSS_NUMBER])


@dataclass(frozen=True)
class Settings:
    """The logging callbacks' arguments, checked."""

    sinks: Sequence[Sink]
    interval: Interval
    bins: int = 64
    eval_batches: int | None = 1
    mask: Mask = "auto"
    kinds: Sequence[Kind] = (kinds.OUTPUT,)
    statistics: Mapping[str, Statistic] = field(default_factory=dict)
    histograms: bool = True
    logs_training: bool = False  # the loss, the learning rate and the gradients' norm
    has_overview: bool = False
    has_units: bool = False
    on_spike: int = 0
    prints_findings: bool = True
    training_phases: Sequence[str] = ("train",)  # those with gradients and an optimizer


class Logger(Consumer):
    def __init__(self, run: Run, settings: Settings, diagnoser: Diagnoser | None = None) -> None:
        super().__init__()
        of_optimizer = {kinds.WEIGHT_GRAD, kinds.UPDATE}.intersection(settings.kinds)
        if run.is_own_loop and not run.knows_optimizer and of_optimizer:
            fix = "Weights' gradients and updates are read from it."
            raise bad_argument("optimizer", "the optimizer of your loop", None, fix)
        if run.is_own_loop and settings.on_spike and run.processes.count > 1:
            fix = "Each process has a loss of its own there, so they would log different steps."
            raise bad_argument(
                "on_spike", "0 in `ka.watch` on several processes", settings.on_spike, fix
            )
        self._run, self._settings = run, settings
        self._examiner = (
            None
            if diagnoser is None
            else Examiner(run, diagnoser, settings.interval, settings.prints_findings)
        )
        self._of_spikes = diagnoser or Diagnoser()
        self._after_spike, self._most_rows = range(0), 0
        self._functions = needs_of(settings.statistics.values()).functions
        self._entries: dict[tuple[str, Kind], Entry] = {}
        self._overview: Overview | None = None
        self._passes: dict[str, tuple[Pool, float]] = {}  # by phase, with the time it began
        self._awaits_loss: Pool | None = None
        batches = settings.eval_batches
        self._outside_training = None if batches == 0 else Interval(1, limit=batches)
        # A spike must be known before the next step, and gathering is for the training thread.
        is_alone = run.processes.count == 1 or run.processes.share_tensors
        self._could_wait = self.can_wait = is_alone and not settings.on_spike
        self._outlet = Outlet(settings.sinks if run.processes.is_chief else (), run.model_token)
        run.outlets.append(self._outlet)

    def interval(self, phase: str) -> Interval | None:
        return self._settings.interval if phase == "train" else self._outside_training

    def is_due(self, moment: Moment) -> bool:
        if self._is_look(moment) or (self._settings.on_spike and moment.phase == "train"):
            return True
        return self._examiner is not None and self._examiner.wants_targets(moment)

    def request(self, phase: str, layers: Layers) -> Request:
        if not layers.chosen:
            self.warnings["no layers"] = "no layer is left to watch, so nothing is logged."
            return _NOTHING
        settings, needs = self._settings, {}
        facts = layers.facts().layers if "saturated_fraction" in settings.statistics else {}
        bins = settings.bins if settings.histograms else 0
        entry_of = functools.cache(lambda kind, of: Entry.of(kind, settings.statistics, bins, of))
        for kind in settings.kinds:
            if phase in settings.training_phases or not (kind.is_gradient or kind.is_of_weights):
                for path in layers.weight_owners if kind.is_of_weights else layers.chosen:
                    entry = entry_of(kind, facts.get(path, LayerFacts()).activation)
                    self._entries[path, kind], needs[path, kind] = entry, entry.needs
        logged = list(needs)
        extras = [training.needs_for_ratios(logged), units.needs(logged * settings.has_units)]
        if settings.has_overview:
            self._overview = Overview(logged, layers.facts().layers)
            extras.append(self._overview.needs)
        if self._examiner and self._is_examined(phase):
            extras.append(self._examiner.needs(layers, logged))
        for key, more in (pair for extra in extras for pair in extra.items()):
            needs[key] = needs.get(key, Needs()) | more
        wants = {Want(*key, "summary", settings.mask): needs[key] for key in needs}
        if settings.logs_training and phase == "train":
            numbers = [LOSS_NUMBER, LEARNING_RATE, *[PENALTY] * bool(self._examiner)]
            wants |= dict.fromkeys(numbers, Needs())
            wants |= {ALL_GRADIENTS: training.NORM} if kinds.WEIGHT_GRAD in settings.kinds else {}
        return Request(wants)

    def terms(self, phase: str, request: Request | None) -> "Terms | None":
        if self.interval(phase) is None and not self._run.processes.share_tensors:
            return None
        settings = self._settings
        terms = {"`eval_batches`": str(settings.eval_batches), "`on_spike`": str(settings.on_spike)}
        if self._examiner:  # its extra looks count from the first step that it saw
            terms["which fit the monitor began with"] = str(self._examiner.has_begun)
        if request is not None:
            terms[WHAT_IS_WATCHED] = request.fingerprint({})  # summaries are merged by name
        return terms

    def before(self, step: "Step", request: Request) -> Request:
        moment, examiner = step.moment, self._examiner
        is_look = self._is_look(moment)
        if examiner:
            self.can_wait = not examiner.before(step, is_look) and self._could_wait
        if not is_look:
            return _ONLY_LOSS if self._settings.on_spike and moment.phase == "train" else _NOTHING
        if examiner and moment.phase == "train" and examiner.wants_every_unit(moment):
            return _with_every_unit(request)
        return request

    def receive(self, step: "Step", captured: Captured) -> None:
        moment, pool = step.moment, Pool.of(captured, self._functions)
        if moment.phase != "train":
            if self._is_logged(moment):
                earlier, began = self._passes.get(moment.phase, (Pool(batches=0), step.wall_time))
                self._passes[moment.phase] = merged([earlier, pool], self._settings.bins), began
        elif self._run.is_own_loop and self._settings.logs_training:
            self._awaits_loss = self._of_all_processes(pool)  # the loss may reach only some
        elif self._settings.on_spike or self._is_look(moment):
            pool = self._of_all_processes(pool)
            if self._examiner:
                self._examiner.take_targets(moment)
            record = Record("train", moment.step, step.wall_time)
            self._write(record, pool, self._is_logged(moment), step.rows)
        if self._examiner:  # last, so that a fault here leaves no other process waiting
            self._examiner.after(step)

    def receive_loss(self, step: "Step", loss: np.ndarray | None) -> None:
        pool, self._awaits_loss = self._awaits_loss, None
        if pool is not None:
            if loss is not None:
                number = {series_of(LOSS_NUMBER): float(loss.mean())}
                pool = pool._replace(numbers={**pool.numbers, **number})
            record = Record("train", step.moment.step, step.wall_time)
            self._write(record, pool, self._is_logged(step.moment))

    def abandon(self, step: "Step") -> None:
        if self._examiner and (found := self._examiner.explain_failure(step)):
            phase, number = step.moment.phase, step.moment.step
            self._outlet.write(Record(phase, number, time.time(), findings=found, diagnosed=True))
            self._outlet.flush()

    def end_epoch(self, step: int, logs: Mapping[str, float]) -> None:
        if self._examiner:
            self._examiner.end_epoch(step, logs)

    def end_pass(self, phase: str, step: int) -> None:
        # Gathered once for the pass, because processes may have different numbers of batches.
        if self.interval(phase) is not None:
            pool, began = self._passes.pop(phase, (Pool(), time.time()))
            if not self._run.is_own_loop:  # where it is usual to validate on one process only
                pool = self._of_all_processes(pool)
            self._write(Record(phase, step, began), pool, is_logged=True)

    def close(self) -> None:
        try:
            if self._examiner:
                if record := self._examiner.conclude():
                    self._outlet.write(record)
                self._examiner.sum_up()
        finally:
            self._outlet.flush()

    def _is_logged(self, moment: Moment) -> bool:
        return super().is_due(moment) or (
            moment.phase == "train" and moment.step in self._after_spike
        )

    def _is_look(self, moment: Moment) -> bool:
        """Whether the layers are captured, be it only for diagnosis."""
        return bool(self._examiner and self._examiner.wants_look(moment)) or self._is_logged(moment)

    def _is_examined(self, phase: str) -> bool:
        return phase == self._run.mode or phase in self._settings.training_phases

    def _of_all_processes(self, own: Pool) -> Pool:
        return merged(self._run.processes.gather(own), self._settings.bins)

    def _write(self, record: Record, pool: Pool, is_logged: bool, rows: int = 0) -> None:
        if is_logged:
            training.write_numbers(pool, record, self._run.scales_loss)
            self._write_tensors(pool, record)
            ratios = training.write_ratios(pool, record)
            if self._overview:
                self._overview.write(pool, ratios, record)
            self._warn_of_nonfinite(pool, record)
        if self._is_examined(record.phase):
            record.findings.extend(self._findings(record, pool, rows))
        if record.scalars or record.histograms or record.vectors or record.findings:
            self._outlet.write(replace(record, diagnosed=self._examiner is not None))

    def _write_tensors(self, pool: Pool, record: Record) -> None:
        logged = [
            (series, summary, entry)
            for series, summary in pool.summaries.items()
            if (entry := self._entries.get((series.layer, series.kind))) is not None
        ]
        counted = [summary for _, summary, entry in logged if entry.bins]
        found = iter(histograms(counted, self._settings.bins))
        for series, summary, entry in logged:
            entry.write(series, summary, next(found) if entry.bins else None, record)
            if self._settings.has_units and series.kind in units.KINDS:
                self._write_units(series, summary, record)

    def _write_units(self, series: Series, summary: Summary, record: Record) -> None:
        if not units.write(series, summary, record):
            self.warnings.setdefault(
                "units",
                f"the units of layer {series.path!r} are not logged where their number changes "
                "between the batches or loop iterations that one point pools.",
            )

    def _findings(self, record: Record, pool: Pool, rows: int) -> list[Finding]:
        loss, spike = pool.numbers.get(series_of(LOSS_NUMBER)), None
        if loss is not None and (self._examiner or self._settings.on_spike):
            is_shared, self._most_rows = self._run.processes.count > 1, max(self._most_rows, rows)
            # The few rows that end an epoch have a loss that says little.
            if is_shared or 2 * rows >= self._most_rows or not math.isfinite(loss):
                spike = self._of_spikes.add_loss(record.step, loss, is_shared)
        if spike is not None:
            self._after_spike = range(record.step + 1, record.step + 1 + self._settings.on_spike)
        return self._examiner.examine(record, pool, spike) if self._examiner else []

    def _warn_of_nonfinite(self, pool: Pool, record: Record) -> None:
        for series, summary in pool.summaries.items():
            is_by_design = series.kind.is_gradient and self._run.scales_loss
            if (
                summary.finite < summary.size
                and not is_by_design
                and series.layer not in (MODEL, OPTIMIZER)
            ):
                self.warnings.setdefault(
                    "nonfinite",
                    f"{summary.size - summary.finite} of the {summary.size} values in "
                    f"{series.name} of layer {series.path!r} are non-finite (NaN or infinity) at "
                    f"{record.phase} step {record.step}. Such values are left out of histograms "
                    "and statistics, and training goes on.",
                )
                return


def _with_every_unit(request: Request) -> Request:
    outputs = (
        want for want in request.wants if (want.kind, want.form) == (kinds.OUTPUT, "summary")
    )
    return Request.merged([request, Request(dict.fromkeys(outputs, OF_UNITS))])
