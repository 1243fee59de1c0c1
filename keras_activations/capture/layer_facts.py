"""What diagnosis needs to know about each layer."""

import contextlib
from collections.abc import Sequence

import keras

from keras_activations.capture.layer_tree import Node, activation_of
from keras_activations.diagnosis.observation import LayerFacts


def layer_facts(model: keras.Model, tree: Sequence[Node]) -> dict[str, LayerFacts]:
    heads = _heads(model, tree)
    return {
        node.path: LayerFacts(
            activation_of(node.layer),
            is_head=node in heads,
            in_float16=node.layer.compute_dtype == "float16",
            is_recurrent=isinstance(node.layer, keras.layers.RNN)
            or hasattr(node.layer, "state_size"),
        )
        for node in tree
    }


def _heads(model: keras.Model, tree: Sequence[Node]) -> set[Node]:
    """The layers from each output back to the last one with weights."""
    children: dict[Node | None, list[Node]] = {}
    for node in tree:
        children.setdefault(node.parent, []).append(node)

    def ends(container: keras.Layer, owner: Node | None) -> set[Node]:
        found: set[Node] = set()
        for node in _last_layers(container, children.get(owner, [])):
            found |= {node} | ends(node.layer, node)
        return found

    heads = ends(model, None)
    if type(model).train_step is not keras.Model.train_step:  # a GAN's parts each have outputs
        for node in children.get(None, []):
            if isinstance(node.layer, keras.Model):
                heads |= {node} | ends(node.layer, node)
    return heads


def _last_layers(container: keras.Layer, nodes: list[Node]) -> list[Node]:
    last = []
    with contextlib.suppress(AttributeError, ValueError):  # only a graph of layers has `outputs`
        producers = {id(x): node for node in nodes for x in keras.tree.flatten(node.layer.output)}
        pending = list(container.outputs)
        while pending:
            if (node := producers.get(id(pending.pop()))) is not None and node not in last:
                last.append(node)
                if not node.layer.weights:
                    pending += keras.tree.flatten(node.layer.input)
    if last:
        return last
    # No graph to follow: go by the order of definition, and take each lone sigmoid for a head.
    weighted = [at for at, node in enumerate(nodes) if node.layer.weights]
    lone_sigmoids = [
        node
        for node in nodes
        if getattr(node.layer, "units", None) == 1 and activation_of(node.layer) == "sigmoid"
    ]
    return nodes[max(weighted, default=0) :] + lone_sigmoids
