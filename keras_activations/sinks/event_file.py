"""The event file of one run folder."""

import os
import time
from pathlib import Path

from keras_activations.sinks import event_format


class EventFile:
    """Appends frames to the newest event file of a local folder, which it starts itself."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None

    def resume(self) -> int | None:
        """Get ready for a new pass, and return the last step that the folder holds."""
        files = sorted(self._folder.glob("*tfevents*"))
        # TensorBoard's Python loader never goes back to an older file.
        if self._path not in files[-1:]:
            self._path = None
        for path in reversed(files):
            with path.open("rb") as file:
                if (step := event_format.last_step(file)) is not None:
                    return step
        return None

    def append(self, frame: bytes) -> bool:
        """Returns whether the file had been deleted, in which case a new one is started."""
        deleted = self._path is not None and not self._path.exists()
        if self._path is None or deleted:
            self._folder.mkdir(parents=True, exist_ok=True)
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)
            name = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{os.getpid()}"
            self._path = self._folder / name
        with self._path.open("ab", buffering=0) as file:
            size = file.tell()
            if size == 0:
                frame = event_format.frame(event_format.first_event(time.time())) + frame
            try:
                while frame:
                    frame = frame[file.write(frame) :]
            except OSError:
                file.truncate(size)  # half a frame would hide every later one
                raise
        return deleted
