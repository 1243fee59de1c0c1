"""Keras' step functions on TensorFlow."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_activations.backends import keras_loops, keras_private, protocol
from keras_activations.backends.protocol import Function, Restore


class KerasCall(protocol.KerasCall):
    def batches(self) -> Iterator[Any]:
        return itertools.islice(self._args[0], self.model.steps_per_execution)

    def run_plain(self, function: Function, batch: object) -> object:
        return _call_with(self.mode, function, batch)

    def compile(self, step: Function) -> Function:
        return functools.partial(_call_with, self.mode, self._made_by_keras(step))

    def run_whole(self, function: Function) -> tuple[Any, int] | None:
        # The graph draws its own batches, so only the optimizer can tell how many there were.
        optimizer = self.model.optimizer
        counts_every_batch = (
            self._has_keras_step()
            and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
            and self.model.trainable_weights
        )
        if not counts_every_batch:
            return None
        before = keras_private.batches_applied(optimizer)
        return function(*self._args), keras_private.batches_applied(optimizer) - before

    def build(self, x: Any) -> None:
        def placeholder(leaf: Any) -> Any:
            if not isinstance(leaf, tf.Tensor):
                return leaf
            return keras.KerasTensor(tuple(leaf.shape), leaf.dtype.name)

        if not self.model.built:
            keras_private.build_symbolically(self.model, keras.tree.map_structure(placeholder, x))

    def save_variables(self, optimizers: Sequence[object]) -> Restore:
        optimizer = self.model.optimizer
        # Its moments would be made during the step, and so keep the step's NaN.
        if self._has_keras_step() and not optimizer.built:
            optimizer.build(self.model.trainable_weights)
        return super().save_variables(optimizers)

    @staticmethod
    def _safe_for_others(step: Function, usual: Function) -> Function:
        return keras_loops.only_on_this_thread(step, usual)

    def _has_keras_step(self) -> bool:
        return type(self.model).train_step is keras.Model.train_step

    def _copy(self, value: Any) -> Any:
        return tf.identity(value)


def _call_with(mode: str, function: Function, batch: object) -> object:
    return function([batch] if mode == "predict" else iter([batch]))
