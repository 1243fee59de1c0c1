"""The cores and threads that there are to work with."""

import contextlib
import ctypes
import os
import sys
from typing import NamedTuple

from keras_activations.summaries.passes import IN_NUMPY, Passes


class Team(NamedTuple):
    """A framework's threads: through OpenMP for the kernel, or else through its operations."""

    entry: int  # the address of its `GOMP_parallel`
    size: int
    passes: Passes = IN_NUMPY


ALONE = Team(0, 1)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def openmp_entry(library: str) -> int:
    """Into the OpenMP that a loaded library uses; 0 if there is none, or this is not Linux."""
    if sys.platform != "linux":  # untested, and a wrong call would end the process
        return 0
    for scope in (None, library):  # in the linker's order: a preloaded OpenMP takes over
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(scope).GOMP_parallel, ctypes.c_void_p).value or 0
    return 0
