"""Everything about an instrumented step that is settled before it runs."""

import os

import keras

from keras_activations.backends import keras_private
from keras_activations.backends.current import tensors
from keras_activations.capture.layer_tree import Node, layer_tree, unique
from keras_activations.capture.request import Wants
from keras_activations.capture.structure import parameter_names
from keras_activations.summaries import host


def summarizes_on_host() -> bool:
    """The variable forces the path that accelerators take, for tests and measurements."""
    forced_into_step = os.environ.get("KERAS_ACTIVATIONS_IN_GRAPH", "0") not in ("", "0")
    return not forced_into_step and tensors.on_cpu() and host.has_kernel()


class Plan:
    def __init__(self, model: keras.Model, mode: str, wants: Wants, on_host: bool) -> None:
        self.mode, self.wants, self.on_host = mode, wants, on_host
        self.kinds = {kind for kinds in wants.values() for kind in kinds}
        step = f"{mode}_step"
        self.has_custom_step = step in vars(model) or (
            getattr(type(model), step) is not getattr(keras.Model, step)
        )
        self.tree = layer_tree(model)
        self.node_of = {id(node.layer): node for node in self.tree}
        watched = [node for node in self.tree if node.path in wants]
        # Before the first of these has run, no output has a gradient.
        self.trainable = {
            node
            for node in (self.tree if "output_grad" in self.kinds else ())
            if node.layer.trainable_weights
        }
        self.trains_own_weights = any(w.trainable for w in keras_private.own_weights(model))
        # Containers are followed too: they decide about loops and masks.
        self.followed = [
            node
            for node in (self.tree if watched else ())
            if node.path in wants or node in self.trainable or keras_private.sublayers(node.layer)
        ]
        self.parameters = {node: parameter_names(node.layer.call) for node in self.followed}
        self.weights: dict[int, tuple[Node, str]] = {}
        for node in watched:
            if "weight_grad" in wants[node.path]:
                names: set[str] = set()
                for weight in keras_private.own_weights(node.layer):
                    names.add(name := unique(weight.name, names))
                    self.weights.setdefault(id(weight), (node, f"{name}_grad"))
