"""Kernels compiled with Numba, for where it is installed.

Compiling takes half a minute, and Numba then keeps the result on disk. Until then another process
does it: a thread would take the interpreter away from training.
"""

import functools
import importlib.util
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_activations import errors


class Kernels(NamedTuple):
    summarize: Callable[..., Any]
    start: Callable[..., Any]
    choose: Callable[..., Any]
    grids: Callable[..., Any]


class NotCompiled(Exception):
    """Numba has not found a kernel on disk."""


def compiled() -> Kernels:
    """However long that takes."""
    from keras_activations.summaries.fast.choose import choose
    from keras_activations.summaries.fast.grids import grids
    from keras_activations.summaries.fast.summarize import start, summarize

    return Kernels(summarize, start, choose, grids)


class Loader:
    def __init__(self) -> None:
        self.is_usable = importlib.util.find_spec("numba") is not None
        self._kernels: Kernels | None = None
        self._compiler: threading.Thread | None = None
        self._lock = threading.Lock()

    def kernels(self) -> Kernels | None:
        """None without a working Numba, and while they are being compiled."""
        if self._kernels is None and self.is_usable:
            with self._lock:
                try:
                    self._kernels = self._load()
                except Exception as error:
                    self.is_usable = False
                    why = errors.describe(error)
                    errors.warn(f"Numba is installed but unusable ({why}); going without.")
        return self._kernels

    def _load(self) -> Kernels | None:
        if self._compiler is not None:  # if it has left nothing on disk, we compile after all
            return None if self._compiler.is_alive() else compiled()
        if getattr(sys, "frozen", False):  # then `sys.executable` is the user's program
            return compiled()
        from keras_activations.summaries.fast.compiling import only_from_disk

        try:
            with only_from_disk():
                return compiled()
        except NotCompiled:
            self._compiler = threading.Thread(target=_compile_in_another_process, daemon=True)
            self._compiler.start()
            return None


def _compile_in_another_process() -> None:
    """It outlives a short run, so that the next one finds the kernels."""
    command = [sys.executable, "-P", "-m", __name__]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    nowhere = subprocess.DEVNULL
    subprocess.run(command, env=environment, stdin=nowhere, stdout=nowhere, stderr=nowhere)


@functools.cache
def loader() -> Loader:
    return Loader()
