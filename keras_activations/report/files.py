"""Finding the event files of a log folder, local or remote."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from keras_activations.errors import bad_argument
from keras_activations.records import PHASES
from keras_activations.sinks.folders import LogDir
from keras_activations.sinks.tensorboard import RUNS_FOLDER

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


class RunFile(NamedTuple):
    phase: str
    size: int
    open: Callable[[], BinaryIO]


def location_of(log_dir: LogDir) -> str:
    text = os.fspath(log_dir) if isinstance(log_dir, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise bad_argument("log_dir", "a string or a path", log_dir, 'Try "logs".')
    return text if _URL.match(text) else os.path.expanduser(text)


def run_files(location: str) -> list[RunFile]:
    """Each phase's files in the order in which TensorBoard reads them: by name."""
    return _remote_files(location) if _URL.match(location) else _local_files(Path(location))


def _local_files(folder: Path) -> list[RunFile]:
    if (folder / RUNS_FOLDER).is_dir() or folder.resolve().name != RUNS_FOLDER:
        folder /= RUNS_FOLDER
    return [
        RunFile(phase, path.stat().st_size, functools.partial(_open_local, path))
        for phase in PHASES
        for path in sorted((folder / phase).glob("*tfevents*"))
        if path.is_file()
    ]


def _open_local(path: Path) -> BinaryIO:
    return path.open("rb")


def _remote_files(url: str) -> list[RunFile]:
    filesystem, root = _filesystem(url)
    filesystem.invalidate_cache()  # a run in progress has grown since the last listing
    files = []
    for phase in PHASES:
        listing = filesystem.find(f"{root.rstrip('/')}/{RUNS_FOLDER}/{phase}", 1, detail=True)
        files += [
            RunFile(phase, entry["size"], functools.partial(filesystem.open, path, "rb"))
            for path, entry in sorted(listing.items())
            if "tfevents" in path.rpartition("/")[2]
        ]
    return files


def _filesystem(url: str) -> tuple[Any, str]:
    try:
        import fsspec

        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise bad_argument(
            "log_dir",
            "a local folder, or a URL that fsspec can open",
            url,
            f"Install fsspec and the driver for this scheme, or copy the folder here ({error}).",
        ) from error


def no_logs_error(location: str) -> ValueError:
    expected = f"a folder with event files in {RUNS_FOLDER}/<phase>"
    return bad_argument("log_dir", expected, location, _what_to_try(location))


def _what_to_try(location: str) -> str:
    advice = "Pass the `log_dir` that the callback was given, once it has logged a step."
    if _URL.match(location):
        return advice
    folder = Path(location)
    if not folder.exists():
        return f"There is no such folder. {advice}"
    nearby = [found.parent for found in sorted(folder.glob(f"*/{RUNS_FOLDER}"))]
    nearby += [above.parent for above in folder.resolve().parents[:2] if above.name == RUNS_FOLDER]
    if with_logs := [str(other) for other in nearby if _local_files(other)]:
        return f"There are logs in {', '.join(map(repr, with_logs[:5]))}."
    return f"It holds no logs. {advice}"
