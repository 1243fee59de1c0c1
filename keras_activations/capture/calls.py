"""The layer calls in progress: their series paths, and the loops and masks that hold for them."""

import collections
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import keras

from keras_activations.backends import keras_private
from keras_activations.backends.current import tensors
from keras_activations.backends.protocol import Place, Surroundings, Tensor
from keras_activations.capture import masks
from keras_activations.capture.layer_tree import Node
from keras_activations.capture.masks import TokenMask
from keras_activations.capture.request import Mask
from keras_activations.capture.structure import Arguments, shape_of


@dataclass(eq=False, slots=True)
class Call:
    node: Node
    arguments: Arguments
    place: Place
    incoming_mask: object = None
    path: str = ""
    in_loop: bool = False
    loop: "Call | None" = None  # the outermost call around it of a layer that loops
    replay: bool = False
    discarded: bool = False
    per_example: bool = False
    # Keras' mask, for tensors that carry none of their own.
    mask: Tensor | None = None
    token_masks: Mapping[Mask, TokenMask] = field(default_factory=dict)
    # Its inputs and outputs are taken whole from the `TimeDistributed` around it.
    stands_for_slice: bool = False
    # For a `TimeDistributed`: the wrapped layer's call over all timesteps at once.
    whole: "Call | None" = None
    # Its tensors are attention scores, which have padding along their rows too.
    has_scores: bool = False
    # Its tensors have padding that no row mask at hand can remove.
    hides_padding: bool = False
    iterations: int = 0

    @property
    def first_argument(self) -> object:
        return next(iter(self.arguments.values()), None)

    @property
    def timesteps(self) -> int | None:
        shape = shape_of(self.first_argument)
        return shape[1] if len(shape) > 2 else None


class CallStack:
    def __init__(self, wanted_masks: Collection[Mask]) -> None:
        self.calls: list[Call] = []
        self.counts: collections.Counter[str] = collections.Counter()
        self._finds_named_masks = "auto" in wanted_masks
        self._pooled: dict[tuple[object, str], str] = {}

    def push(self, node: Node, arguments: Arguments, place: Place, at: Surroundings) -> Call:
        call = Call(node, arguments, place, replay=at.replay, discarded=at.discarded)
        call.per_example = at.per_example
        parent = self.calls[-1] if self.calls else None
        self.calls.append(call)
        call.incoming_mask = masks.incoming_mask(arguments)
        if parent is not None:
            call.loop = parent.loop or (parent if parent.node.loops else None)
            if not call.discarded:
                self._inherit(call, parent)
        if call.per_example:  # nothing here begins with the batch's axis
            call.token_masks = {}
        elif self._finds_named_masks and not node.attends:  # whose mask is (queries, keys)
            given, outer = masks.named_mask(node.layer, arguments), call.token_masks.get("auto")
            if given is not None and (outer is None or outer.given is not given):
                call.token_masks = {**call.token_masks, "auto": masks.token_mask(given)}
        if not call.discarded and not call.stands_for_slice:
            self.name(call, at.loop)
        return call

    def name(self, call: Call, framework_loop: object) -> None:
        """Give a call its path: the layer's, numbered unless it is an iteration of a loop."""
        path = call.node.path
        loop = call.loop or framework_loop
        call.in_loop = loop is not None
        if call.replay:
            call.path = path
        elif call.in_loop and (loop, path) in self._pooled:
            call.path = self._pooled[loop, path]
        else:
            self.counts[path] = count = self.counts.get(path, 0) + 1
            call.path = path if count == 1 else f"{path}/call_{count}"
            if loop is not None:
                self._pooled[loop, path] = call.path

    def _inherit(self, call: Call, parent: Call) -> None:
        outer, layer = parent.node.layer, call.node.layer
        call.discarded, call.token_masks = parent.discarded, parent.token_masks
        call.hides_padding, call.mask = parent.hides_padding, parent.mask
        if parent.node.attends:
            call.has_scores = masks.handles_scores(layer)
            call.hides_padding |= call.has_scores and masks.is_masked_attention(parent.arguments)
            if (own := masks.mask_of_projection(parent.arguments, layer)) is not None:
                call.mask = own
        if parent.node.loops:
            is_rnn = isinstance(outer, keras.layers.RNN)
            if layer is (outer.cell if is_rnn else outer.layer):
                self._enter_timestep(call, parent, is_rnn)

    def _enter_timestep(self, call: Call, parent: Call, is_rnn: bool) -> None:
        outer = parent.node.layer
        iteration, parent.iterations = parent.iterations, parent.iterations + 1
        if not is_rnn:
            call.stands_for_slice, call.in_loop = True, True
            call.path = parent.whole.path if parent.whole else call.node.path
        elif tensors.probes_rnn_cell and not outer.unroll:
            iteration -= 1
            call.discarded |= iteration < 0
        if call.discarded:
            return

        def column(mask: Tensor | None) -> Tensor | None:
            if mask is None or call.place is not parent.place:  # a compiled loop is traced once
                return None
            return mask[:, -1 - iteration if is_rnn and outer.go_backwards else iteration]

        sequences = shape_of(parent.first_argument)
        call.token_masks = {
            rule: TokenMask(given, column(is_real))
            for rule, (given, is_real) in parent.token_masks.items()
            if is_real is None or masks.fits(shape_of(is_real), sequences, -1)
        }
        mask = masks.first_mask(parent.incoming_mask)
        if len(shape_of(mask)) >= 2:
            from_keras = keras_private.timestep_mask() if is_rnn and not outer.unroll else None
            call.mask = column(mask) if from_keras is None else from_keras
            call.hides_padding |= call.mask is None
