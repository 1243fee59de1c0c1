"""Records as TensorBoard event files."""

import dataclasses

from keras_activations import errors
from keras_activations.records import Record
from keras_activations.sinks import event_format, layout
from keras_activations.sinks.event_file import EventFile
from keras_activations.sinks.folders import Folder, LogDir, as_folder

RUNS_FOLDER = "activations"


class TensorBoard:
    """Writes each phase as a TensorBoard run, `<log_dir>/activations/<phase>`."""

    lossless = True

    def __init__(self, log_dir: LogDir = "logs") -> None:
        self._folder = as_folder(log_dir)
        self.destination = ("tensorboard", str(self._folder))
        self._runs: dict[str, _Run] = {}
        self._told_of: set[str] = set()

    def __repr__(self) -> str:
        return f"TensorBoard({str(self._folder)!r})"

    def open(self) -> None:
        self._folder.check_writable()
        (self._folder / RUNS_FOLDER).check_writable()
        self._told_of.clear()
        for run in list(self._runs.values()):
            run.resumed = False

    def write(self, record: Record) -> None:
        if record.phase not in self._runs:
            self._runs[record.phase] = _Run(self._folder / RUNS_FOLDER / record.phase)
        run = self._runs[record.phase]
        if (hidden := run.step_hidden_by(record)) is not None:
            self._warn_once(
                "later steps",
                f"{run.folder} already holds later steps, up to {hidden}, and this run writes "
                f"from step {record.step}: TensorBoard will hide the earlier run from there on. "
                "Use a new `log_dir`, or pass `initial_step` to go on after it.",
            )
        if run.write(record):
            self._warn_once(
                "deleted",
                f"The log folder {run.folder} was deleted during training, and with it the "
                f"steps before {record.step}. Training goes on, and logging starts a new file.",
            )

    def flush(self) -> None:
        """Every record is handed to the operating system as it is written."""

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._told_of:
            self._told_of.add(topic)
            errors.warn(message)


class _Run:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.resumed = False
        self._file = EventFile(folder.path)
        self._moment: tuple[int, float] | None = None
        self._tags_at_moment: set[str] = set()
        self._known_scalars: set[str] = set()
        self._charts: dict[tuple[str, str], None] = {}

    def step_hidden_by(self, record: Record) -> int | None:
        """At the first record of a pass: the folder's last step, if this pass will hide it."""
        if self.resumed:
            return None
        self.resumed = True
        self._known_scalars.clear()
        last = self._file.resume()
        # Evaluating twice without training in between rightly repeats a step.
        first_hidden = record.step if record.phase == "train" else record.step + 1
        return last if last is not None and last >= first_hidden else None

    def write(self, record: Record) -> bool:
        record = self._without_repeats(record)
        event = event_format.to_event(record)
        if not self._known_scalars.issuperset(record.scalars):
            self._known_scalars.update(record.scalars)
            self._charts |= layout.charts_for(record.scalars)
            value = event.summary.value.add(tag=layout.TAG)
            event_format.set_string(value, layout.PLUGIN, layout.serialize(self._charts))
        if not event.summary.value:
            return False
        deleted = self._file.append(event_format.frame(event))
        if deleted:
            self._known_scalars.clear()
        return deleted

    def _without_repeats(self, record: Record) -> Record:
        """Two callbacks that watch one layer report the same tag for the same step."""
        seen = self._tags_at_moment
        if self._moment == (record.step, record.wall_time):
            record = dataclasses.replace(
                record,
                scalars={tag: v for tag, v in record.scalars.items() if tag not in seen},
                histograms={tag: v for tag, v in record.histograms.items() if tag not in seen},
            )
        else:
            self._moment = (record.step, record.wall_time)
            seen.clear()
        seen.update(record.scalars, record.histograms)
        return record
