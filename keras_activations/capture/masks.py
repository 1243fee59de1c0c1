"""Which rows of a tensor are padding, and which axis holds its units."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_activations.backends.current import tensors
from keras_activations.backends.keras_private import get_keras_mask
from keras_activations.capture.structure import map_leaves

_ATTENTION = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)


def feature_axis(layer: keras.Layer, rank: int) -> int:
    """Counted from the end, so that it holds when a loop or `vmap` adds axes in front."""
    if isinstance(layer, keras.layers.TimeDistributed):
        return feature_axis(layer.layer, rank - 1)
    if getattr(layer, "data_format", None) != "channels_first" or rank < 3:
        return -1
    if isinstance(layer, keras.layers.RNN):  # a ConvLSTM, whose sequences have time on axis 1
        return -1 - getattr(layer, "rank", 0)
    return 1 - rank


def fits(mask_shape: Sequence[int | None], shape: Sequence[int | None], axis: int) -> bool:
    """Whether a mask marks whole rows of a tensor. Unknown sizes get the benefit of the doubt."""
    leading = list(shape)
    if len(leading) > 1:
        del leading[axis]
    pairs = zip(mask_shape, leading, strict=False)
    return 0 < len(mask_shape) <= len(leading) and all(None in p or p[0] == p[1] for p in pairs)


def incoming_mask(arguments: dict[str, Any]) -> Any:
    """What Keras will hand to `compute_mask`. Asked before the call, which may remove it."""
    if arguments.get("mask") is not None:
        return arguments["mask"]
    return map_leaves(get_keras_mask, next(iter(arguments.values()), None))


def first_mask(masks: Any) -> Any:
    while isinstance(masks, list | tuple) and masks:
        masks = masks[0]
    return masks if tensors.is_tensor(masks) else None


def output_masks(
    layer: keras.Layer, first_argument: Any, incoming: Any, outputs: Any
) -> dict[int, Any]:
    """By `id` of the output. Keras attaches these only after `call` has returned."""
    if isinstance(layer, keras.layers.TimeDistributed):  # it drops the mask, not the padding
        return {id(output): first_mask(incoming) for output in keras.tree.flatten(outputs)}
    only_passes_on = type(layer).compute_mask is keras.Layer.compute_mask
    # An RNN knows its output's mask even where it does not claim to support masking.
    if only_passes_on and (incoming is None or not layer.supports_masking):
        return {}
    flat = keras.tree.flatten(outputs)
    if all(get_keras_mask(output) is not None for output in flat):
        return {}
    masks = keras.tree.flatten(layer.compute_mask(first_argument, incoming))
    return {id(output): mask for output, mask in zip(flat, masks, strict=False)}


def runs_backwards(layer: keras.Layer) -> bool:
    """Such a layer returns its sequence reversed, and Keras leaves the mask as it was."""
    return isinstance(layer, keras.layers.RNN) and bool(layer.go_backwards)


def holds_padded_scores(parent: keras.Layer, arguments: dict[str, Any], child: keras.Layer) -> bool:
    """Attention scores have padding along their rows as well, which no row mask can remove."""
    return (
        isinstance(parent, _ATTENTION)
        and isinstance(child, keras.layers.Softmax | keras.layers.Dropout)
        and _is_masked_attention(arguments)
    )


def is_padded_score(layer: keras.Layer, arguments: dict[str, Any], x: Any) -> bool:
    """The scores that attention can return have one axis more than its query."""
    return (
        isinstance(layer, _ATTENTION)
        and bool(arguments.get("return_attention_scores"))
        and _is_masked_attention(arguments)
        and len(x.shape) > len(arguments["query"].shape)
    )


def _is_masked_attention(arguments: dict[str, Any]) -> bool:
    return any(arguments.get(f"{name}_mask") is not None for name in ("query", "value", "key"))


def mask_within(parent: keras.Layer, arguments: dict[str, Any], child: keras.Layer) -> Any:
    """Attention takes the masks off its inputs before its projections see them."""
    if not isinstance(parent, _ATTENTION) or not isinstance(child, keras.layers.EinsumDense):
        return None
    source = child.name if child.name in ("key", "value") else "query"
    if source == "key" and arguments.get("key") is None:
        source = "value"
    return arguments.get(f"{source}_mask")
