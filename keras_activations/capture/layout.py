"""How to read a tensor of a layer's call as rows: along which axis, and without which."""

from typing import NamedTuple

import keras

from keras_activations.backends.current import tensors
from keras_activations.backends.keras_private import get_keras_mask
from keras_activations.backends.protocol import Tensor
from keras_activations.capture import masks
from keras_activations.capture.calls import Call
from keras_activations.capture.layer_tree import Layer
from keras_activations.capture.request import Mask
from keras_activations.capture.structure import shape_of


class Layout(NamedTuple):
    axis: int = -1
    mask: Tensor | None = None  # booleans over the leading axes, false for padding
    per_example: bool = False  # the tensor lacks the batch's axis
    # Equal where one tensor has the same mask: whether Keras' counts, and the token mask's `id`.
    mask_key: tuple[bool, int | None] = (False, None)


def layout_of(
    x: Tensor, axis: int, call: Call, layer: Layer, rule: Mask, later_mask: Tensor, is_input: bool
) -> Layout | None:
    """None where there is padding that cannot be told from data.

    `later_mask`: the one that Keras will attach to `x` after the call, if any.
    """
    if rule is None or not _may_be_padded(x, call, later_mask):
        return Layout(axis, None, call.per_example)
    tokens = call.token_masks.get(rule)
    if call.hides_padding or _has_padded_scores(x, call, layer, tokens):
        return None
    candidates = (get_keras_mask(x), later_mask, call.mask)
    from_keras = _fitting(next((mask for mask in candidates if mask is not None), None), x, axis)
    is_real = tokens and _fitting(tokens.is_real, x, axis)
    if tokens and tokens.is_real is None and (from_keras is None or rule != "auto"):
        return None
    mask = from_keras if is_real is None else is_real
    if rule == "auto" and is_real is not None and len(shape_of(from_keras)) == len(is_real.shape):
        mask = tensors.both(from_keras, is_real)
    if not is_input and masks.runs_backwards(layer) and len(shape_of(mask)) == 2:
        mask = keras.ops.flip(mask, 1)
    key = from_keras is not None, None if tokens is None or is_real is None else id(tokens.given)
    return Layout(axis, mask, call.per_example, key)


def _may_be_padded(x: Tensor, call: Call, later_mask: Tensor | None) -> bool:
    if call.token_masks or call.hides_padding or call.node.attends:
        return True
    return not (later_mask is None and call.mask is None and get_keras_mask(x) is None)


def _has_padded_scores(x: Tensor, call: Call, layer: Layer, tokens: masks.TokenMask | None) -> bool:
    if masks.is_returned_score(layer, call.arguments, x):
        return tokens is not None or masks.is_masked_attention(call.arguments)
    if tokens is None:
        return False
    return call.has_scores or masks.is_softmax_over_tokens(layer, x, tokens.given)


def _fitting(mask: object, x: Tensor, axis: int) -> Tensor | None:
    values = tensors.values(mask) if tensors.is_tensor(mask) else None
    if values is None or not masks.fits(shape_of(values), shape_of(x), axis):
        return None
    return tensors.cast(values, "bool")
