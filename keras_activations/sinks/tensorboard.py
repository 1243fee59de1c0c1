"""Records as TensorBoard event files."""

import contextlib

from keras_activations import errors
from keras_activations.records import Record
from keras_activations.sinks import event_file, event_format, layout
from keras_activations.sinks.event_file import LocalEventFile, RemoteEventFile
from keras_activations.sinks.folders import Folder, LogDir, RemoteFolder, as_folder
from keras_activations.sinks.repeats import RepeatFilter

RUNS_FOLDER = "activations"
REMOTE_FLUSH_SECONDS = 5.0


class TensorBoard:
    """Writes each phase as a TensorBoard run, `<log_dir>/activations/<phase>`."""

    lossless = True

    def __init__(self, log_dir: LogDir = "logs") -> None:
        self._folder = as_folder(log_dir)
        self.destination = ("tensorboard", str(self._folder))
        if isinstance(self._folder, RemoteFolder):
            self.flush_seconds = REMOTE_FLUSH_SECONDS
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
                "Use a new `log_dir`, or go on after that step (callbacks take `initial_step`).",
            )
        if run.write(record):
            self._warn_once(
                "deleted",
                f"The log folder {run.folder} was deleted during training, and with it the "
                f"steps before {record.step}. Training goes on, and logging starts a new file.",
            )

    def flush(self) -> None:
        with contextlib.ExitStack() as stack:  # one run's failure must not hold back the others
            for run in self._runs.values():
                stack.callback(run.flush)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._told_of:
            self._told_of.add(topic)
            errors.warn(message)


class _Run:
    def __init__(self, folder: Folder | RemoteFolder) -> None:
        self.folder = folder
        self.resumed = False
        self._file = (
            LocalEventFile(folder) if isinstance(folder, Folder) else RemoteEventFile(folder)
        )
        self._last_step: int | None = None
        self._repeats = RepeatFilter()
        self._tags_in_layout: set[str] = set()
        self._charts: dict[tuple[str, str], None] = {}

    def step_hidden_by(self, record: Record) -> int | None:
        """At the first record of a pass: the folder's last step, if this pass will hide it."""
        if self.resumed or self._repeats.continues_step(record):
            return None
        self.resumed = True
        names = event_file.event_file_names(self.folder)
        # TensorBoard's Python loader never goes back to an older file.
        if self._file.name not in names[-1:]:
            self._file.name = None
            self._tags_in_layout.clear()
            self._last_step = event_file.last_step(self.folder, names)
        # Evaluating twice without training in between rightly repeats a step.
        first_hidden = record.step if record.phase == "train" else record.step + 1
        last = self._last_step
        return last if last is not None and last >= first_hidden else None

    def write(self, record: Record) -> bool:
        """Returns whether the file had been deleted."""
        record = self._repeats.new_part(record)
        event = event_format.to_event(record)
        if not self._tags_in_layout.issuperset(record.scalars):
            self._charts |= layout.charts_for(record.scalars)
            value = event.summary.value.add(tag=layout.TAG)
            event_format.set_string(value, layout.PLUGIN, layout.serialize(self._charts))
        if not event.summary.value:
            return False
        deleted = self._file.append(event_format.frame(event))
        self._last_step = record.step
        if deleted:
            self._tags_in_layout.clear()
        else:
            self._tags_in_layout.update(record.scalars)
        return deleted

    def flush(self) -> None:
        try:
            self._file.flush()
        except Exception:
            self._tags_in_layout.clear()  # the layout may have been among what was lost
            raise
