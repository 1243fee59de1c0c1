"""The event files of one run folder."""

import os
import time

from keras_activations.sinks import event_format
from keras_activations.sinks.folders import Folder, RemoteFolder, append_whole

REMOTE_FILE_BYTES = 2**20


class LocalEventFile:
    """Appends frames to the newest event file of a folder, which it starts itself."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.name: str | None = None  # None: the next frame starts a new file

    def append(self, frame: bytes) -> bool:
        """Returns whether the file had been deleted, in which case a new one is started."""
        deleted = self.name is not None and not (self._folder.path / self.name).exists()
        if self.name is None or deleted:
            self._folder.path.mkdir(parents=True, exist_ok=True)
        name = _new_name() if self.name is None or deleted else self.name
        with (self._folder.path / name).open("ab", buffering=0) as file:
            self.name = name
            append_whole(file, frame if file.tell() else _first_frame() + frame)
        return deleted

    def flush(self) -> None:
        """Every frame is handed to the operating system as it is appended."""


class RemoteEventFile:
    """Uploads the newest file again as it grows, and starts another before that gets costly."""

    def __init__(self, folder: RemoteFolder) -> None:
        self._folder = folder
        self.name: str | None = None  # None: the next upload starts a new file
        self._uploaded = b""
        self._pending: list[bytes] = []

    def append(self, frame: bytes) -> bool:
        """Never reports a deletion: the next upload puts the whole file back."""
        self._pending.append(frame)
        return False

    def flush(self) -> None:
        frames, self._pending = self._pending, []
        if not frames:
            return
        if self.name is None or len(self._uploaded) >= REMOTE_FILE_BYTES:
            self.name, self._uploaded = _new_name(), _first_frame()
        content = b"".join([self._uploaded, *frames])
        self._folder.write_file(self.name, content)
        self._uploaded = content


def event_file_names(folder: Folder | RemoteFolder) -> list[str]:
    """In the order in which TensorBoard reads them."""
    return [name for name in folder.file_names() if "tfevents" in name]


def last_step(folder: Folder | RemoteFolder, names: list[str]) -> int | None:
    for name in reversed(names):
        with folder.open_file(name) as file:
            if (step := event_format.last_step(file)) is not None:
                return step
    return None


def _new_name() -> str:
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"events.out.tfevents.{seconds}.{nanoseconds:09}.{os.getpid()}"


def _first_frame() -> bytes:
    return event_format.frame(event_format.first_event(time.time()))
