"""Which rows of a tensor are padding."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras

from keras_activations.backends.current import tensors
from keras_activations.backends.keras_private import get_keras_mask
from keras_activations.backends.protocol import Tensor
from keras_activations.capture.layer_tree import ATTENTION_LAYERS, Layer
from keras_activations.capture.nests import keyed_leaves, map_leaves
from keras_activations.capture.structure import Arguments, shape_of

_TOKEN_MASK_NAMES = ("padding_mask", "attention_mask")


class TokenMask(NamedTuple):
    """A mask that Keras does not know of, because it travels as an ordinary tensor."""

    given: Tensor
    is_real: Tensor | None  # None: it cannot be followed into this loop


def fits(mask_shape: Sequence[int | None], shape: Sequence[int | None], axis: int) -> bool:
    """Whether a mask marks whole rows of a tensor. Unknown sizes get the benefit of the doubt."""
    leading = list(shape)
    if len(leading) > 1:
        del leading[axis]
    pairs = zip(mask_shape, leading, strict=False)
    return 0 < len(mask_shape) <= len(leading) and all(None in p or p[0] == p[1] for p in pairs)


def named_mask(layer: Layer, arguments: Arguments) -> Tensor | None:
    """A `(batch, tokens)` tensor among the arguments, under one of the usual names."""
    named, first = arguments, next(iter(arguments.values()), None)
    is_unnamed = arguments.keys().isdisjoint(_TOKEN_MASK_NAMES)
    if is_unnamed and tensors.is_tensor(first):
        return None
    if isinstance(first, list | tuple) and isinstance(layer, keras.Function):
        named = named | {x.name: value for x, value in zip(layer.inputs, first, strict=False)}
    elif is_unnamed and not isinstance(first, Mapping):
        return None
    for keys, leaf in keyed_leaves(named):
        if keys[-1] in _TOKEN_MASK_NAMES and len(shape_of(leaf)) == 2:
            return leaf
    return None


def token_mask(given: Tensor) -> TokenMask:
    values: Tensor = tensors.values(given)
    if not tensors.is_float(values):
        return TokenMask(given, tensors.cast(values, "bool"))
    # A mask that is added to attention scores has zeros for real tokens, and nothing above zero.
    return TokenMask(given, (values > 0) | ((values >= 0) & (tensors.max(values) <= 0)))


def incoming_mask(arguments: Arguments) -> object:
    """What Keras will hand to `compute_mask`. Asked before the call, which may remove it."""
    if arguments.get("mask") is not None:
        return arguments["mask"]
    first = next(iter(arguments.values()), None)
    return get_keras_mask(first) if tensors.is_tensor(first) else map_leaves(get_keras_mask, first)


def first_mask(masks: object) -> Tensor | None:
    while isinstance(masks, list | tuple) and masks:
        masks = masks[0]
    return masks if tensors.is_tensor(masks) else None


def output_masks(
    layer: Layer, first_argument: object, incoming: object, outputs: object
) -> dict[int, Tensor | None]:
    """By `id` of the output. Keras attaches these only after `call` has returned."""
    if isinstance(layer, keras.layers.TimeDistributed):  # it drops the mask, not the padding
        return {id(output): first_mask(incoming) for output in keras.tree.flatten(outputs)}
    if not isinstance(layer, keras.Layer):
        return {}
    only_passes_on = type(layer).compute_mask is keras.Layer.compute_mask
    # An RNN knows its output's mask even where it does not claim to support masking.
    if only_passes_on and (incoming is None or not layer.supports_masking):
        return {}
    flat = keras.tree.flatten(outputs)
    if all(get_keras_mask(output) is not None for output in flat):
        return {}
    masks = keras.tree.flatten(layer.compute_mask(first_argument, incoming))
    return {id(output): mask for output, mask in zip(flat, masks, strict=False)}


def runs_backwards(layer: Layer) -> bool:
    """Such a layer returns its sequence reversed, and Keras leaves the mask as it was."""
    return isinstance(layer, keras.layers.RNN) and bool(layer.go_backwards)


def handles_scores(child: Layer) -> bool:
    """Of the layers inside attention."""
    return isinstance(child, keras.layers.Softmax | keras.layers.Dropout)


def is_returned_score(layer: Layer, arguments: Arguments, x: Tensor) -> bool:
    """The scores that attention can return have one axis more than its query."""
    return (
        isinstance(layer, ATTENTION_LAYERS)
        and bool(arguments.get("return_attention_scores"))
        and len(x.shape) > len(shape_of(arguments.get("query")))
    )


def is_softmax_over_tokens(layer: Layer, x: Tensor, mask: Tensor) -> bool:
    """As in attention that is written by hand."""
    return isinstance(layer, keras.layers.Softmax) and shape_of(x)[2:] == shape_of(mask)[1:] * 2


def is_masked_attention(arguments: Arguments) -> bool:
    return any(arguments.get(f"{name}_mask") is not None for name in ("query", "value", "key"))


def mask_of_projection(arguments: Arguments, child: Layer) -> Tensor | None:
    """Attention takes the masks off its inputs before its projections see them."""
    if not isinstance(child, keras.layers.EinsumDense):
        return None
    source = child.name if child.name in ("key", "value") else "query"
    if source == "key" and arguments.get("key") is None:
        source = "value"
    return arguments.get(f"{source}_mask")
