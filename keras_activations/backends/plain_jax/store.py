"""Arrays that running JAX code has sent to the host, up to a limit."""

import collections
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_activations.backends.jax.callback_pieces import join


class ArrayStore:
    """Filled from JAX's threads and read from the user's."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._arrays: dict[str, list[np.ndarray]] = {}
        self._bytes = 0
        self._dropped: collections.Counter[str] = collections.Counter()
        self._cause: str | None = None
        self._told = False

    def add(self, name: str, shape: tuple[int, ...], pieces: Sequence[Any]) -> None:
        """Never raises and runs no JAX operation: one fails the step, the other can hang it."""
        with self._lock:
            # Nothing is kept after the first loss, so that no list has a gap in it.
            if self._cause is None:
                try:
                    self._cause = self._keep(name, shape, pieces)
                except Exception as error:
                    self._cause = f"could not copy a value ({type(error).__name__}: {error})"
            if self._cause is not None:
                self._dropped[name] += 1

    def _keep(self, name: str, shape: tuple[int, ...], pieces: Sequence[Any]) -> str | None:
        """Returns the reason when the value is not kept."""
        if self._bytes + sum(piece.nbytes for piece in pieces) > self._max_bytes:
            return f"reached its limit of max_bytes={self._max_bytes:,}"
        array = join(pieces, shape)
        self._arrays.setdefault(name, []).append(array)
        self._bytes += array.nbytes
        return None

    def read(self, forget: bool) -> tuple[dict[str, list[np.ndarray]], str | None]:
        """The arrays, and word of any loss that has not been reported yet."""
        with self._lock:
            arrays = {name: list(values) for name, values in self._arrays.items()}
            loss = None
            if self._cause is not None and not self._told:
                self._told = True
                counts = ", ".join(f"{count} of {name!r}" for name, count in self._dropped.items())
                loss = (
                    f"The ActivationLogger {self._cause} and dropped every array from there on: "
                    f"{counts}. Call `write` or `reset` more often, or raise `max_bytes`."
                )
            if forget:
                self._arrays, self._bytes, self._cause, self._told = {}, 0, None, False
                self._dropped.clear()
        return arrays, loss
