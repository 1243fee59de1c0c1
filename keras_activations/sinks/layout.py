"""The custom-scalars layout: one chart for each statistic, with every layer in it."""

import re
from collections.abc import Iterable

from tensorboard.plugins.custom_scalar import layout_pb2

from keras_activations import tags

TAG = "custom_scalars__config__"
PLUGIN = "custom_scalars"

# Title, and the pattern for tensor names. Inputs and gradients have scales of their own.
_CATEGORIES = {
    "output": ("Outputs", r"output_(?!grad_)[^/]*(?<!_grad)"),
    "input": ("Inputs", r"input_[^/]*(?<!_grad)"),
    "preactivation": ("Preactivations", r"preactivation_[^/]*"),
    "output_grad": ("Output gradients", r"output_grad(?:_[^/]*)?"),
    "weight_grad": ("Weight gradients", r"(?!output_grad(?:_[^/]*)?$)[^/]*_grad"),
}


def charts_for(scalar_tags: Iterable[str]) -> dict[tuple[str, str], None]:
    """The (tensor kind, statistic) pairs among the tags, as an ordered set."""
    parsed = filter(None, map(tags.parse_scalar_tag, scalar_tags))
    return {(tags.kind_of(tag.tensor), tag.stat): None for tag in parsed}


def serialize(charts: dict[tuple[str, str], None]) -> bytes:
    layout = layout_pb2.Layout()
    for kind, (title, tensor_pattern) in _CATEGORIES.items():
        if stats := [stat for chart_kind, stat in charts if chart_kind == kind]:
            category = layout.category.add(title=title, closed=kind == "input")
            for stat in stats:
                pattern = tags.scalar_tag(re.escape(stat), ".+", tensor_pattern) + "$"
                category.chart.add(title=stat).multiline.tag.append(pattern)
    return bytes(layout.SerializeToString())
