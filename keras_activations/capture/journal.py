"""Notes taken inside `torch.compile`, for a recorder to work through after the step.

The compiler traces our Python along with the model's. Appending to a fresh list is all that it
can take without splitting its graph.
"""

from collections.abc import Sequence
from typing import Any

import keras

from keras_activations.backends.current import tensors
from keras_activations.backends.keras_private import get_keras_mask, set_keras_mask
from keras_activations.backends.protocol import Place, Surroundings
from keras_activations.capture.layer_tree import Node
from keras_activations.capture.plan import Plan
from keras_activations.capture.recorder import Recorder
from keras_activations.capture.request import BATCH
from keras_activations.capture.structure import map_leaves


class _Noted:
    def __init__(self, x: Any, mask: Any) -> None:
        self.x, self.mask = x, mask


def _note(value: Any, needs_values: bool = True) -> Any:
    def note(x: Any) -> Any:
        if not tensors.is_tensor(x):
            return x
        # Detached out here: the compiler keeps whatever a constructor was given.
        return _Noted(tensors.frozen(x) if needs_values else x.detach(), get_keras_mask(x))

    return map_leaves(note, value)


def _recall(leaf: Any) -> Any:
    if not isinstance(leaf, _Noted):
        return leaf
    if leaf.mask is not None:
        set_keras_mask(leaf.x, leaf.mask)
    return leaf.x


class Journal:
    """Has the methods of `Recorder` that the wrappers call."""

    def __init__(self, plan: Plan) -> None:
        self._wants = plan.wants
        self._running: list[Node] = []
        self._entries: list[tuple[str, tuple[Any, ...], Any, tuple[Any, ...]]] = []

    def is_running(self, node: Node) -> bool:
        return len(self._running) > 0 and self._running[-1] is node

    def _needs_values(self, node: Node, kind: str) -> bool:
        stands_for_its_layer = isinstance(node.layer, keras.layers.TimeDistributed)
        return stands_for_its_layer or kind in self._wants.get(node.path, {})

    def enter(self, node: Node, args: Any, kwargs: Any, place: Place, at: Surroundings) -> None:
        self._running.append(node)
        noted = _note((args, kwargs), self._needs_values(node, "input"))
        self._entries.append(("enter", (node,), noted, (place, at)))

    def out_of_reach(self, node: Node) -> None:
        self._entries.append(("out_of_reach", (node,), (), ()))

    def preactivation(self, node: Node, x: Any) -> None:
        self._entries.append(("preactivation", (node,), _note((x,)), ()))

    def leave(self, outputs: Any) -> Any:
        needs_values = self._needs_values(self._running.pop(), "output")
        self._entries.append(("leave", (), _note((outputs,), needs_values), ()))
        return outputs

    def abort(self) -> None:
        self._running.pop()
        self._entries.append(("abort", (), (), ()))

    def loss_scale(self, scale: Any) -> None:
        self._entries.append(("loss_scale", (), _note((scale,)), ()))

    def before_update(self, gradients: Sequence[Any], weights: Sequence[Any]) -> None:
        self._entries.append(("before_update", (), _note((list(gradients),)), (weights,)))

    def after_update(self) -> None:
        self._entries.append(("after_update", (), (), ()))

    def batch_fields(self, fields: dict[str, Any]) -> None:
        if BATCH in self._wants:
            self._entries.append(("batch_fields", (), _note((fields,)), ()))

    def check(self, path: str, value: Any) -> None:
        self._entries.append(("check", (path,), _note((value,)), ()))

    def replay(self, recorder: Recorder) -> None:
        for method, before, noted, after in self._entries:
            getattr(recorder, method)(*before, *map_leaves(_recall, noted), *after)
