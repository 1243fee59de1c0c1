"""The cores and threads that there are to work with."""

import ctypes
import os
import sys
from typing import NamedTuple


class Team(NamedTuple):
    """A framework's OpenMP threads."""

    entry: int  # the address of its `GOMP_parallel`
    size: int


ALONE = Team(0, 1)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def openmp_entry(library: str) -> int:
    """Into the OpenMP that a loaded library is linked to; 0 if it has none, or is not on Linux."""
    if sys.platform != "linux":  # untested, and a wrong call would end the process
        return 0
    try:
        return ctypes.cast(ctypes.CDLL(library).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0
