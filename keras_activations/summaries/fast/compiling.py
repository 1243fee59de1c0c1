"""How the loops over finite float32 values are compiled: without the GIL, and cached on disk.

Their indices are unsigned or run over slices from zero: a possibly negative one would stop Numba
from vectorizing the loop.
"""

import contextlib
import functools
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import float32, int64, types
from numba.core import event

from keras_activations.summaries import buckets, cells, measures
from keras_activations.summaries.fast import NotCompiled

Array = np.ndarray
VALUES = types.Array(float32, 1, "C", readonly=True)
CACHED_VALUES = 1 << 16  # twice as many fit the second-level cache

_FILES = sorted(Path(__file__).parent.glob("*.py"))
_FILES += [Path(str(module.__file__)) for module in (buckets, cells, measures)]
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in _FILES))

# For a function that only kernels call.
loop = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def kernel(*argument_types: Any) -> Callable[[Any], Any]:
    return functools.partial(_compile, functools.partial(numba.njit, [argument_types], nogil=True))


def thread_work(function: Any) -> Any:
    """A C function of one pointer."""
    return _compile(functools.partial(numba.cfunc, types.none(types.voidptr)), function)


def _compile(compiler: Callable[..., Any], function: Any) -> Any:
    # Numba sees a change in the function's own file only, not in those that it calls.
    function.__qualname__ += f"_{_SOURCES}"
    options = {"error_model": "numpy"}  # no fastmath: it would undo exact shifts
    try:
        return compiler(cache=True, **options)(function)
    except (RuntimeError, OSError):  # nowhere to keep the cache
        return compiler(**options)(function)


@contextlib.contextmanager
def only_from_disk() -> Iterator[None]:
    """Inside, this thread raises `NotCompiled` where it would begin to compile."""
    thread = threading.get_ident()

    class Refusal(event.Listener):
        def on_start(self, _: object) -> None:
            if threading.get_ident() == thread:
                raise NotCompiled

        def on_end(self, _: object) -> None: ...

    with event.install_listener("numba:run_pass", Refusal()):
        yield


@numba.njit(inline="always")
def aligned(length: int, dtype: Any) -> Array:
    """Zeros that begin on a cache line: a vector that straddles two takes twice the time."""
    room = np.zeros(length + 16, dtype)
    start = (64 - int64(room.ctypes.data) % 64) % 64 // room.itemsize
    return room[start : start + length]


@loop
def end_to_end(arrays: list[Array]) -> Array:
    length = 0
    for array in arrays:
        length += len(array)
    joined, start = np.empty(length, arrays[0].dtype), 0
    for array in arrays:
        part, start = joined[start:], start + len(array)
        for at in range(len(array)):
            part[at] = array[at]
    return joined
