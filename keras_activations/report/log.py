"""Reading a log folder back."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from keras_activations.records import Finding, Record
from keras_activations.report import files, layers, plots, table
from keras_activations.report.history import History
from keras_activations.report.progress import Progress
from keras_activations.sinks import event_format
from keras_activations.sinks.folders import LogDir, as_folder
from keras_activations.sinks.writer import catch_up

if TYPE_CHECKING:
    from keras_activations.report.page import Report


class Log:
    """Every point of a log folder, as `load` found it.

    Attributes:
        scalars: `scalars[phase][tag]` is `{step: float}`, in step order.
        histograms: `histograms[phase][tag]` is `{step: Histogram}`, in step order.
        findings: the findings of all phases, in the order of the steps where they began.
        phases: the phases that were logged.
        paths: the layers that were logged, in execution order.
    """

    def __init__(self, log_dir: str, histories: dict[str, History]) -> None:
        self.log_dir = log_dir
        self.phases = list(histories)
        self.scalars: layers.Scalars = {phase: h.scalars for phase, h in histories.items()}
        self.histograms: layers.Histograms = {phase: h.histograms for phase, h in histories.items()}
        # By message, because a finding whose value is NaN does not equal its own copy.
        found = {(f.path, f.step, f.message): f for h in histories.values() for f in h.findings}
        self.findings: list[Finding] = sorted(found.values(), key=lambda finding: finding.step)
        self.paths = layers.execution_order(
            order for history in histories.values() for order in history.tag_orders
        )

    def __repr__(self) -> str:
        return (
            f"<Log {self.log_dir!r}: phases={self.phases}, "
            f"layers={len(self.paths)}, findings={len(self.findings)}>"
        )

    def to_dataframe(self, *, histograms: bool = True) -> Any:
        """A pandas table with the columns phase, step, path, tensor, stat and value.

        With `histograms`, each histogram adds its percentiles as the statistics
        `histogram_min`, `histogram_p5`, ... `histogram_p95` and `histogram_max`.
        """
        return table.to_dataframe(self._tensors(), self.phases, histograms)

    def plot(
        self,
        tag_or_stat: str,
        *,
        phase: str | None = None,
        tensor: str | None = None,
        full_range: bool = False,
        ax: Any = None,
    ) -> Any:
        """Draw with matplotlib, and return the axes.

        Args:
            tag_or_stat: a histogram's tag or a layer's path, for its distribution over time;
                a statistic, for a heat map of layers and steps; or a scalar's tag, for a line.
            phase: by default every phase, or for a heat map the first that has the statistic.
            tensor: for a path or a statistic: a kind (`"input"`, `"weight_grad"`) or a name
                (`"output_1"`). By default the outputs.
            full_range: let outlying steps stretch the axis or the colours.
            ax: the axes to draw on, instead of a new figure.
        """
        return plots.plot(self._tensors(), self.phases, tag_or_stat, phase, tensor, full_range, ax)

    def report(self) -> "Report":
        """The report page. A notebook shows it inline, and `save` writes it to a file."""
        from keras_activations.report.page import Report  # page.py imports this module

        return Report(self)

    def _tensors(self) -> list[layers.Tensor]:
        return layers.group_tensors(self.scalars, self.histograms, self.paths)


def load(log_dir: LogDir) -> Log:
    """Read what the callbacks wrote under `log_dir`, unsampled, also while training goes on."""
    folder = as_folder(log_dir)
    catch_up()
    histories: dict[str, History] = {}
    for file_number, record in _records(files.run_files(folder)):
        if record.scalars or record.histograms or record.findings:
            histories.setdefault(record.phase, History()).add(record, file_number)
    if not histories:
        raise files.no_logs_error(folder)
    return Log(str(folder), histories)


def _records(run_files: list[files.RunFile]) -> Iterator[tuple[int, Record]]:
    weights = [run_file.weight() for run_file in run_files]
    done = 0
    with Progress("Reading logs", sum(weights)) as progress:
        for number, (phase, folder, name) in enumerate(run_files):
            with folder.open_file(name) as file:
                size = max(file.seek(0, os.SEEK_END), 1)
                for event in event_format.read_events(file):
                    yield number, event_format.from_event(event, phase)
                    progress.update(done + weights[number] * file.tell() // size)
            done += weights[number]
