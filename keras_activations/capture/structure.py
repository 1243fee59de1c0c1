"""The tensors inside arguments and results, and their names."""

import copy
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_activations.backends.current import tensors
from keras_activations.backends.protocol import Tensor
from keras_activations.capture.nests import keyed_leaves, opened, unique

Arguments = dict[str, Any]  # of a call, by name


def with_replacements(value: Any, by_id: Mapping[int, Tensor]) -> Any:
    """A copy for the model to go on with, so every container keeps its type."""

    def replace(leaf: Any) -> Any:
        if (fields := opened(leaf)) is leaf:
            return by_id.get(id(leaf), leaf)
        duplicate = copy.copy(leaf)
        for name, member in fields.items():
            object.__setattr__(duplicate, name, with_replacements(member, by_id))  # even if frozen
        return duplicate

    return keras.tree.map_structure(replace, value)


def named_tensors(kind: str, value: Any) -> dict[str, Any]:
    if tensors.is_tensor(value):
        return {f"{kind}_0": value}
    named: dict[str, Any] = {}
    for keys, leaf in keyed_leaves(value):
        if tensors.is_tensor(leaf):
            # A slash would make part of the name look like part of the path.
            suffix = "_".join(keys).replace("/", "_") if keys else len(named)
            named[unique(f"{kind}_{suffix}", named)] = leaf
    return named


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in keyed_leaves(value) if tensors.is_tensor(leaf)]


def unknown_type(value: Any) -> str | None:
    """The name of a type among the leaves that may hold values, but cannot be opened."""
    plain = (type(None), numbers.Number, str, bytes)
    leaves = (leaf for _, leaf in keyed_leaves(value) if not tensors.is_tensor(leaf))
    return next((type(leaf).__name__ for leaf in leaves if not isinstance(leaf, plain)), None)


def shape_of(x: object) -> tuple[int | None, ...]:
    """Empty for what is no tensor, or one whose rank TensorFlow does not know."""
    try:
        return tuple(x.shape) if tensors.is_tensor(x) else ()  # type: ignore[attr-defined]
    except ValueError:
        return ()


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Those that can be passed by position, then "*", then the others."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # as for a method that `torch.jit.trace` has made
        return ["*"]
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [*positional, "*", *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """A call's arguments in the order of the signature, however they were passed."""
    bound, named = {}, names.index("*")
    for at, arg in enumerate(args):
        bound[names[at] if at < named else f"*{at}"] = arg
    for name in names if kwargs else ():
        if name in kwargs:
            bound[name] = kwargs[name]
    return bound | kwargs


def layer_inputs(arguments: Arguments) -> Any:
    """The arguments that hold tensors, masks aside; a lone one as it is."""
    inputs = []
    for at, (name, value) in enumerate(arguments.items()):
        is_input = at == 0 or not (name in ("mask", "training") or name.endswith("_mask"))
        if is_input and (tensors.is_tensor(value) or tensors_in(value)):
            inputs.append(value)
    return inputs[0] if len(inputs) == 1 else tuple(inputs) or None


def batch_fields(batch: Any) -> dict[str, Any]:
    """The parts of a batch as Keras hands it to the step, named as in `Batch`."""
    # A custom step may take a longer tuple, which has no agreed meaning.
    is_packed = isinstance(batch, list | tuple) and 1 <= len(batch) <= 3
    parts = batch if is_packed else (batch,)
    return dict(zip(("x", "y_true", "sample_weight"), parts, strict=False))
