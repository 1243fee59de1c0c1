"""The count of training batches that each model has completed."""

import weakref
from typing import Any

import keras

from keras_activations.backends import keras_private


class Clock:
    """Shared by all of our callbacks on one model, so each update may be repeated."""

    def __init__(self) -> None:
        self.completed = 0
        self.epoch_start = 0
        # Stands for the model without keeping it alive, and can be pickled.
        self.model_token = object()
        # Set by `initial_step`: how far the count is from that optimizer's own.
        self._offsets: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._set_by: tuple[object, int] | None = None

    def catch_up(self, model: keras.Model) -> None:
        if (optimizer := getattr(model, "optimizer", None)) is not None:
            applied = keras_private.batches_applied(optimizer) + self._offsets.get(optimizer, 0)
            self.completed = max(self.completed, applied)

    def set(self, model: keras.Model, step: int, run: object) -> None:
        """`run` identifies the call of `fit`, `evaluate` or `predict`."""
        if self._set_by is not None and self._set_by[0] is run and self._set_by[1] != step:
            raise ValueError(
                "Expected all callbacks on one model to agree on `initial_step`. "
                f"Received: initial_step={self._set_by[1]} and initial_step={step}. "
                "Pass it to just one of them; the others follow."
            )
        self.completed, self._set_by = step, (run, step)
        if (optimizer := getattr(model, "optimizer", None)) is not None:
            self._offsets[optimizer] = step - keras_private.batches_applied(optimizer)

    def reach(self, completed: int) -> None:
        """Batch-end hooks may run out of order, so the count only moves forward."""
        if completed > self.completed:
            self.completed = completed


_clocks: weakref.WeakKeyDictionary[keras.Model, Clock] = weakref.WeakKeyDictionary()


def clock_of(model: keras.Model) -> Clock:
    return _clocks.setdefault(model, Clock())
