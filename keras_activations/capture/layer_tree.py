"""A model's layers and their paths."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

import keras

from keras_activations.backends import keras_private

# These run what they hold once for each timestep.
LOOP_LAYERS = (keras.layers.RNN, keras.layers.TimeDistributed)


@dataclass(frozen=True, eq=False)
class Node:
    layer: keras.Layer
    path: str
    parent: "Node | None"

    def ancestors(self) -> Iterator["Node"]:
        node = self.parent
        while node is not None:
            yield node
            node = node.parent

    @property
    def loop(self) -> "Node | None":
        """The outermost layer that runs this one in a loop."""
        loops = [node for node in self.ancestors() if isinstance(node.layer, LOOP_LAYERS)]
        return loops[-1] if loops else None


def layer_tree(model: keras.Layer) -> list[Node]:
    """Every layer below the model, parents first."""
    nodes: list[Node] = []
    seen = {id(model)}

    def visit(layer: keras.Layer, parent: Node | None) -> None:
        children = keras_private.sublayers(layer)
        names: set[str] = set()
        real_names = {child.name for child in children}
        for child in children:
            if id(child) in seen or isinstance(child, keras.layers.InputLayer):
                continue
            seen.add(id(child))
            name = child.name if child.name not in names else unique(child.name, names | real_names)
            names.add(name)
            node = Node(child, name if parent is None else f"{parent.path}/{name}", parent)
            nodes.append(node)
            visit(child, node)

    visit(model, None)
    return nodes


def unique(name: str, taken: Container[str]) -> str:
    """`name`, or the first of `name_2`, `name_3`, ... that is free."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def activation_of(layer: keras.Layer) -> str | None:
    """The name of the function that the layer applies last, fused or as a layer of its own."""
    if isinstance(layer, keras.layers.ReLU):
        return "leaky_relu" if layer.negative_slope else "relu"
    if isinstance(layer, keras.layers.Softmax):
        return "softmax"
    if isinstance(layer, keras.layers.TimeDistributed):
        return activation_of(layer.layer)
    function = layer.function if isinstance(layer, keras.layers.Lambda) else None
    function = function or getattr(layer, "activation", None)
    if isinstance(function, keras.Layer):
        return activation_of(function)
    name = getattr(function, "__name__", None)
    return None if name == "linear" else name
