"""One phase's folder, which TensorBoard calls a run."""

from keras_activations import tags
from keras_activations.records import Record
from keras_activations.sinks import event_format, layout, resuming
from keras_activations.sinks.event_file import event_file
from keras_activations.sinks.folders import Folder, RemoteFolder
from keras_activations.sinks.repeats import Moment, RepeatFilter, moment_of


class Run:
    def __init__(self, folder: Folder | RemoteFolder) -> None:
        self.folder = folder
        self.file = event_file(folder)
        self._is_new_pass = True
        self._layers_of_pass: set[str] = set()
        self._last_steps: dict[frozenset[str], int] = {}  # newest last; spares reading the files
        self._last_moment: Moment | None = None
        self._repeats = RepeatFilter()
        self._layout = layout.Layout()
        self._tags_in_layout: set[str] = set()

    def begin_pass(self) -> None:
        self._is_new_pass = True

    def step_hidden_by(self, record: Record) -> int | None:
        """At a model's first record in a pass: its last step so far, if the record hides that."""
        if self._is_new_pass:
            self._is_new_pass = False
            self._layers_of_pass.clear()
            self._follow_newest_file()
        layers = tags.layers_of(record)
        is_first = bool(layers) and layers.isdisjoint(self._layers_of_pass)
        self._layers_of_pass |= layers
        if not is_first or moment_of(record) == self._last_moment:
            return None
        known = (step for seen, step in reversed(self._last_steps.items()) if seen & layers)
        if (last := next(known, None)) is None:
            last = resuming.last_step(self.file, layers)
        # Evaluating twice without training in between rightly repeats a step.
        first_hidden = record.step if record.phase == "train" else record.step + 1
        return last if last is not None and last >= first_hidden else None

    def restart_at(self, record: Record) -> None:
        """A restart hides every tag's later points, so none is written among other models'."""
        if resuming.is_alone_from(self.file, tags.layers_of(record), record.step):
            self.file.append(event_format.restart_frames(record))
            self._forget()

    def write(self, record: Record) -> bool:
        """Returns whether the file had been deleted."""
        record = self._repeats.new_part(record)
        has_points = record.scalars or record.histograms or record.vectors
        if not (has_points or record.findings or record.diagnosed):
            return False
        event = event_format.to_event(record)
        if has_new_tags := not self._tags_in_layout.issuperset(record.scalars):
            self._layout.add(record)
            value = event.summary.value.add(tag=layout.TAG)
            event_format.set_string(value, layout.PLUGIN, self._layout.serialize())
        if deleted := self.file.append(event_format.frame(event)):
            self._forget()
        elif has_new_tags:
            self._tags_in_layout.update(record.scalars)
        if layers := tags.layers_of(record):
            self._last_steps.pop(layers, None)
            self._last_steps[layers], self._last_moment = record.step, moment_of(record)
        return deleted

    def flush(self) -> None:
        try:
            self.file.flush()
        except Exception:
            self._tags_in_layout.clear()  # the layout may have been among what was lost
            raise

    def _follow_newest_file(self) -> None:
        """TensorBoard's Python loader never goes back to an older file."""
        if self.file.name not in self.file.names()[-1:]:
            self.file.leave()
            self._forget()

    def _forget(self) -> None:
        self._tags_in_layout.clear()
        self._last_steps.clear()
