"""The tensors inside arguments and results, and their names."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from keras_activations.backends.current import tensors
from keras_activations.capture.layer_tree import unique


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Unlike `keras.tree`, this keeps the order of a dict and can be traced by `torch.compile`."""
    if isinstance(value, dict):
        return {key: map_leaves(function, member) for key, member in value.items()}
    if isinstance(value, list):
        return [map_leaves(function, member) for member in value]
    if isinstance(value, tuple):
        members = [map_leaves(function, member) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    return function(value)


def to_numpy(value: Any) -> Any:
    """Computed tensors as arrays, in the same structure."""
    return map_leaves(lambda x: tensors.to_numpy(x) if tensors.is_tensor(x) else None, value)


def take_apart(value: Any) -> tuple[Any, list[Any]]:
    """The structure with an index for each tensor, and the tensors, ready to be sent."""
    arrays: list[Any] = []

    def index(leaf: Any) -> int | None:
        if not tensors.is_tensor(leaf):
            return None
        arrays.append(tensors.frozen(leaf))
        return len(arrays) - 1

    return map_leaves(index, value), arrays


def keyed_leaves(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each leaf with the dict keys that lead to it, and its positions in lists below a key."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from keyed_leaves(member, (*keys, str(key)))
    elif isinstance(value, list | tuple):
        for at, member in enumerate(value):
            yield from keyed_leaves(member, (*keys, str(at)) if keys else keys)
    else:
        yield keys, value


def named_tensors(kind: str, value: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for keys, leaf in keyed_leaves(value):
        if tensors.is_tensor(leaf):
            # A slash would make part of the name look like part of the path.
            suffix = "_".join(keys).replace("/", "_") if keys else len(named)
            named[unique(f"{kind}_{suffix}", named)] = leaf
    return named


def parameter_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments in the order of the signature, however they were passed."""
    bound = {names[at] if at < len(names) else f"*{at}": arg for at, arg in enumerate(args)}
    return bound | {name: kwargs[name] for name in names if name in kwargs} | kwargs


def layer_inputs(arguments: dict[str, Any]) -> Any:
    """The arguments that hold tensors, masks aside; a lone one as it is."""
    inputs = [
        value
        for at, (name, value) in enumerate(arguments.items())
        if (at == 0 or not (name in ("mask", "training") or name.endswith("_mask")))
        and any(tensors.is_tensor(leaf) for _, leaf in keyed_leaves(value))
    ]
    return inputs[0] if len(inputs) == 1 else tuple(inputs) or None


def batch_fields(batch: Any) -> dict[str, Any]:
    """A batch as Keras hands it to the step, in NumPy."""
    # A custom step may take a longer tuple, which has no agreed meaning.
    is_packed = isinstance(batch, list | tuple) and 1 <= len(batch) <= 3
    parts = to_numpy(batch if is_packed else (batch,))
    return dict(zip(("x", "y_true", "sample_weight"), parts, strict=False))
