"""How series are named, and how a name is taken apart again."""

from typing import NamedTuple

SCALAR_PREFIX = "activations"
KINDS = ("input", "output", "preactivation", "output_grad", "weight_grad")


class ScalarTag(NamedTuple):
    stat: str
    path: str
    tensor: str


def scalar_tag(stat: str, path: str, tensor: str) -> str:
    return f"{SCALAR_PREFIX}/{stat}/{path}/{tensor}"


def histogram_tag(path: str, tensor: str, alone: bool) -> str:
    """`alone`: the tensor is the layer's only one of its kind."""
    return f"{path}/{tensor.removesuffix('_0') if alone else tensor}"


def parse_scalar_tag(tag: str) -> ScalarTag | None:
    parts = tag.split("/")
    if len(parts) < 4 or parts[0] != SCALAR_PREFIX:
        return None
    return ScalarTag(parts[1], "/".join(parts[2:-1]), parts[-1])


def kind_of(tensor: str) -> str:
    """Which of `KINDS` a tensor name belongs to, in a scalar's or a histogram's spelling."""
    if tensor == "output_grad" or tensor.startswith("output_grad_"):
        return "output_grad"
    if tensor.endswith("_grad"):
        return "weight_grad"
    return tensor.partition("_")[0]
