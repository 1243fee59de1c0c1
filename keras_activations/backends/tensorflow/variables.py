"""Variables that a graph writes and the host reads."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_activations.backends.outside import outside_the_step
from keras_activations.backends.tensorflow import private


def current_device() -> str:
    """A graph that is traced inside `tf.device` does not name that device itself."""
    return str(tf.constant(0).device or private.context_device())


def new_variable(dtype: Any, shape: Any = None, size: int | None = 0) -> Any:
    """A plain variable of `size` zeros (None: a scalar), for the replica that is being traced."""
    device = current_device() or None

    def make() -> Any:
        with tf.device(device):
            initial = tf.zeros([] if size is None else [size], dtype)
            return tf.Variable(initial, shape=tf.TensorShape(shape), trainable=False)

    return outside_the_step(make)


def read(variable: Any, and_empty: bool = False) -> Any:
    """Emptied, or this step's activations would stay in memory beside the next one's.

    The raw operations take a fraction of the time of the variable's own methods.
    """
    value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    if and_empty:
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=_nothing(variable.dtype))
    return value


@functools.cache
def _nothing(dtype: Any) -> Any:
    return tf.zeros([0], dtype)


def storable(x: Any) -> Any:
    """TensorFlow keeps int32 variables on the host, where XLA on a GPU cannot reach them."""
    return tf.bitcast(x, tf.float32) if x.dtype == tf.int32 else x


def restored(array: np.ndarray, dtype: Any) -> np.ndarray:
    return array.view(np.int32) if dtype == tf.int32 else array


class Buffer:
    """A vector that a graph appends to. XLA cannot resize it, so there it has a `capacity`."""

    def __init__(self, dtype: Any, capacity: int | None) -> None:
        self._dtype, self._capacity = dtype, capacity
        stored = tf.float32 if dtype == tf.int32 else dtype
        self._data = new_variable(stored, [None], capacity or 0)
        self._used = new_variable(tf.int64, [], None)

    def append(self, x: Any, is_open: Any) -> None:
        flat = storable(tf.reshape(x, [-1]))
        size = tf.size(flat, tf.int64)
        if self._capacity is None:
            self._data.assign(tf.concat([self._data, flat[: size * is_open]], 0))
        else:
            data = self._data.read_value()
            start = tf.reshape(self._used, [1])
            self._data.assign(keras.ops.slice_update(data, start, flat[: tf.size(data)]))
        self._used.assign_add(size * is_open)

    def drain(self) -> np.ndarray | None:
        """None if there was more than fits, in which case there is room the next time."""
        used = int(self._used.numpy())
        self._used.assign(0)
        if self._capacity is not None and used > self._capacity:
            self._capacity = 2 * used
            self._data.assign(tf.zeros([self._capacity], self._data.dtype))
            return None
        data = self._data[:used].numpy()
        if self._capacity is None:
            self._data.assign(tf.zeros([0], self._data.dtype))
        return restored(data, self._dtype)
