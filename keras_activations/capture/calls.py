"""The layer calls in progress: their series paths, and the loops they stand in."""

import collections
from dataclasses import dataclass
from typing import Any

import keras

from keras_activations.backends import keras_private
from keras_activations.backends.current import tensors
from keras_activations.backends.protocol import Place, Surroundings
from keras_activations.capture import masks
from keras_activations.capture.layer_tree import LOOP_LAYERS, Node


@dataclass(eq=False)
class Call:
    node: Node
    arguments: dict[str, Any]
    place: Place
    incoming_mask: Any = None
    path: str = ""
    in_loop: bool = False
    replay: bool = False
    discarded: bool = False
    per_example: bool = False
    # For tensors that carry no mask of their own.
    mask: Any = None
    # Its inputs and outputs are taken whole from the `TimeDistributed` around it.
    stands_for_slice: bool = False
    # For a `TimeDistributed`: the wrapped layer's call over all timesteps at once.
    whole: "Call | None" = None
    # Its tensors have padding that no row mask at hand can remove.
    hides_padding: bool = False
    iterations: int = 0

    @property
    def timesteps(self) -> int | None:
        shape: Any = getattr(next(iter(self.arguments.values()), None), "shape", ())
        return shape[1] if len(shape) > 2 else None


class CallStack:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.counts: collections.Counter[str] = collections.Counter()
        self._pooled: dict[tuple[object, str], str] = {}

    def push(self, node: Node, arguments: dict[str, Any], place: Place, at: Surroundings) -> Call:
        call = Call(node, arguments, place, replay=at.replay, discarded=at.discarded)
        call.per_example = at.per_example
        parent = self.calls[-1] if self.calls else None
        self.calls.append(call)
        call.incoming_mask = masks.incoming_mask(arguments)
        if parent is not None and not call.discarded:
            self._inherit(call, parent)
        if not call.discarded and not call.stands_for_slice:
            self.name(call, at.loop)
        return call

    def name(self, call: Call, framework_loop: object) -> None:
        """Give a call its path: the layer's, numbered unless it is an iteration of a loop."""
        path = call.node.path
        loop = self.outermost_loop(call) or framework_loop
        call.in_loop = loop is not None
        if call.replay:
            call.path = path
        elif (loop, path) in self._pooled:
            call.path = self._pooled[loop, path]
        else:
            self.counts[path] += 1
            call.path = path if self.counts[path] == 1 else f"{path}/call_{self.counts[path]}"
            if loop is not None:
                self._pooled[loop, path] = call.path

    def outermost_loop(self, call: Call | None = None) -> Call | None:
        others = (other for other in self.calls if other is not call)
        return next((other for other in others if isinstance(other.node.layer, LOOP_LAYERS)), None)

    def _inherit(self, call: Call, parent: Call) -> None:
        outer = parent.node.layer
        call.discarded = parent.discarded
        call.mask = masks.mask_within(outer, parent.arguments, call.node.layer)
        holds_scores = masks.holds_padded_scores(outer, parent.arguments, call.node.layer)
        call.hides_padding = parent.hides_padding or holds_scores
        if call.mask is None:
            call.mask = parent.mask
        if not isinstance(outer, LOOP_LAYERS):
            return
        is_rnn = isinstance(outer, keras.layers.RNN)
        if call.node.layer is not (outer.cell if is_rnn else outer.layer):
            return
        iteration, parent.iterations = parent.iterations, parent.iterations + 1
        if not is_rnn:
            call.stands_for_slice, call.in_loop = True, True
            call.path = parent.whole.path if parent.whole else call.node.path
        elif tensors.probes_rnn_cell and not outer.unroll:
            iteration -= 1
            call.discarded |= iteration < 0
        mask = masks.first_mask(parent.incoming_mask)
        if mask is None or call.discarded or len(mask.shape) < 2:
            return
        if is_rnn and not outer.unroll and (column := keras_private.timestep_mask()) is not None:
            call.mask = column
        elif call.place is not parent.place:
            call.hides_padding = True
        else:
            call.mask = mask[:, -1 - iteration if is_rnn and outer.go_backwards else iteration]
