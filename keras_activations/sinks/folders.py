"""Folders that logs are written to."""

import os
import re
import tempfile
from pathlib import Path

from keras_activations.errors import bad_argument

LogDir = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


class Folder:
    """A local folder, made on first use."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path / name)

    def check_writable(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise bad_argument(
                "log_dir",
                "a folder that can be written to",
                str(self.path),
                f"Choose another folder, or fix this: {error}.",
            ) from error

    def write_file(self, name: str, content: bytes) -> str:
        """Write a whole file and return where it is."""
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content)
        return str(self.path / name)


def as_folder(log_dir: LogDir) -> Folder:
    text = os.fspath(log_dir) if isinstance(log_dir, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise bad_argument("log_dir", "a string or a path", log_dir, 'Try log_dir="logs".')
    if _URL.match(text):
        raise bad_argument("log_dir", "a local folder", text, 'Try log_dir="logs".')
    return Folder(Path(text).expanduser().resolve())
