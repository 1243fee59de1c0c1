"""Tensors under XLA whose sizes depend on the data, as after `tf.boolean_mask`.

XLA holds those in arrays with room to spare, and only some of its operations can take them.
"""

from typing import Any

import tensorflow as tf

from keras_activations.backends.checks import Check, first_failure
from keras_activations.backends.tensorflow.private import xla


def can_pad() -> bool:
    """It takes a private name. Without that, only a size that does depend on the data fails."""
    return first_failure([Check("TensorFlow", "an array's spare room", _pads)]) is None


def _pads() -> bool:
    @tf.function(autograph=False, jit_compile=True)
    def kept(x: Any) -> Any:
        return padded(tf.boolean_mask(x, x[:, 0] > 0), None)[1]

    return bool(kept(tf.constant([[-1.0], [1.0]])).numpy().tolist() == [True, False])


def padded(x: Any, mask: Any) -> tuple[Any, Any]:
    """`x` with all the room of its leading axes, and a mask over those that leaves it out."""
    *leading, _ = x.shape
    sizes, x = tf.shape(x), _with_room(x, len(leading))
    room, inside = tf.shape(x)[:-1], True

    def spread(flags: Any, last_axis: int) -> Any:
        return flags[(..., *[None] * (len(leading) - 1 - last_axis))]

    for axis in (axis for axis, size in enumerate(leading) if size is None):
        # Mostly there is no room to spare, and the first term lets XLA drop this mask.
        inside &= spread((sizes[axis] == room[axis]) | (tf.range(room[axis]) < sizes[axis]), axis)
    if mask is not None:
        rank = len(mask.shape)
        fits, own = tf.reduce_all(tf.shape(mask) == sizes[:rank]), room[:rank]
        mask = tf.pad(_with_room(mask, rank), tf.stack([0 * own, own], 1))  # it may have less room
        inside &= spread(tf.slice(mask, 0 * own, own), rank - 1) | ~fits
    inside = tf.broadcast_to(inside, room)
    inside.set_shape(leading)
    return x, inside


def _with_room(x: Any, axes: int) -> Any:
    shape = x.shape
    for axis in (axis for axis in range(axes) if shape[axis] is None):
        x = xla().remove_dynamic_dimension_size(x, axis)
    x.set_shape(shape)
    return x
