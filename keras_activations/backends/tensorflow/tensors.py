"""TensorFlow's tensors."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_activations.backends import protocol
from keras_activations.backends.tensorflow.array_ops import ArrayOps


class Tensors(ArrayOps, protocol.Tensors):
    def is_tensor(self, x: Any) -> bool:
        return tf.is_tensor(x) or isinstance(x, tf.distribute.DistributedValues)

    def is_float(self, x: Any) -> bool:
        return bool(x.dtype.is_floating)

    def values(self, x: Any) -> Any:
        if isinstance(x, tf.SparseTensor):
            return None
        x = x.flat_values if isinstance(x, tf.RaggedTensor) else tf.convert_to_tensor(x)
        if x.shape.rank is None:
            x = tf.reshape(x, [-1, tf.concat([[1], tf.shape(x)[1:]], 0)[-1]])
        return tf.stop_gradient(x)

    def frozen(self, x: Any) -> Any:
        if isinstance(x, tf.SparseTensor):
            x = tf.sparse.to_dense(tf.sparse.reorder(x))
        return tf.stop_gradient(x.to_tensor() if isinstance(x, tf.RaggedTensor) else x)

    def host_view(self, x: Any) -> np.ndarray | None:
        return view(x) if tf.executing_eagerly() and "CPU" in x.device else None

    def to_numpy(self, x: Any) -> np.ndarray:
        if isinstance(x, tf.distribute.DistributedValues):
            parts = [self.to_numpy(part) for part in x.values]
            if not parts[0].ndim:  # their sum may be meant, or their mean
                raise ValueError(
                    "it has a number for each replica; join them with `strategy.reduce`"
                )
            return np.concatenate(parts)
        return np.asarray((x if isinstance(x, tf.Tensor) else self.frozen(x)).numpy())

    def both(self, mask: Any, other: Any) -> Any:
        # Sizes may be unknown until the step runs, and a mask that does not fit must not stop it.
        size, fits = tf.size(mask), tf.reduce_all(tf.shape(mask) == tf.shape(other))
        flags = tf.concat([tf.reshape(other, [-1]), tf.ones([size], tf.bool)], 0)[:size] | ~fits
        return mask & tf.reshape(flags, tf.shape(mask))


def replica_index() -> int:
    """Counted over all workers."""
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        return 0
    return int(tf.get_static_value(replica.replica_id_in_sync_group))


def view(x: Any) -> np.ndarray:
    """An eager tensor in NumPy; `x.numpy()` always copies."""
    return np.asarray(memoryview(x) if _has_view(x) else x.numpy())


def views_of(batch: object) -> list[np.ndarray]:
    """Of those of its tensors that `view` does not copy."""
    leaves = tf.nest.flatten(batch, expand_composites=True)
    return [view(x) for x in leaves if isinstance(x, tf.Tensor) and _has_view(x)]


def _has_view(x: Any) -> bool:
    return x.dtype in (tf.float32, tf.float64, tf.float16) and "CPU" in x.device
