"""Finding the attention in one trace of the step, and the layer that it belongs to."""

import collections
import functools
import re
from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from keras_activations.backends.current import tensors
from keras_activations.backends.protocol import Tensor
from keras_activations.capture import masks, scores
from keras_activations.capture.calls import Call, CallStack
from keras_activations.capture.exporter import Exporter
from keras_activations.capture.layer_tree import ATTENTION_LAYERS, Layer, Node, is_built_in
from keras_activations.capture.layout import layout_of
from keras_activations.capture.manifest import Key
from keras_activations.capture.request import MODEL, Absence, Failure, Series
from keras_activations.capture.scores import Scores
from keras_activations.capture.structure import Arguments, parameter_names, shape_of
from keras_activations.capture.taps import Taps
from keras_activations.kinds import ATTENTION

_NAMED = re.compile("attention|attn", re.IGNORECASE)
_MAY_ATTEND = (
    *ATTENTION_LAYERS,
    layers.Attention,
    layers.Lambda,
    layers.Softmax,
    layers.Activation,
)
_OF_SCORES = set(parameter_names(scores.of_queries_and_keys))
_NOT_OF_SCORES = {"value", "flash_attention"}
_NOT_FOUND = (
    "no attention was found in it. A chosen layer must itself call "
    "`keras.ops.dot_product_attention`, or take Keras' softmax over the last axis of its scores"
)
_IN_THE_MODEL = (
    "the model computes attention outside any of its layers, where it is not captured. Move that "
    "into a layer."
)


class AttentionRecorder:
    def __init__(self, taps: Taps, stack: CallStack, exporter: Exporter) -> None:
        self._taps, self._stack, self._exporter = taps, stack, exporter
        self._found: set[Node] = set()
        self._parts: collections.Counter[Call] = collections.Counter()

    def enter(self, call: Call) -> None:
        """A softmax layer shows its mask, and may take several axes without Keras' softmax."""
        if isinstance(layer := call.node.layer, layers.Softmax):
            self._softmax(call.first_argument, call.arguments.get("mask"), layer.axis)

    def attend(self, function: str, arguments: Arguments) -> None:
        """The running layer has called one of the functions in `attention_wrappers.py`."""
        call = self._stack.calls[-1]
        if function == "softmax":
            if not isinstance(call.node.layer, layers.Softmax):
                self._softmax(arguments["x"], None, arguments.get("axis", -1))
            return
        given = {k: x for k, x in arguments.items() if x is not None and k not in _NOT_OF_SCORES}
        self._record(call, functools.partial(_of_known_arguments, given))

    def finish(self) -> None:
        """Say where attention was to be expected, and was not found."""
        notes, taps = self._exporter.manifest.notes, self._taps
        if taps.root in self._found:
            notes.caveat = _IN_THE_MODEL
        asked = [node for node in taps.tree if taps.of(node.path, ATTENTION)]
        around = {outer for node in self._found for outer in (node, *node.ancestors())}
        suspects = [
            node
            for node in asked
            if (_is_so_called(node.layer) or not is_built_in(node.layer))
            and self._stack.counts[node.path]
            and node not in around
            and self._found.isdisjoint(node.ancestors())
        ]
        is_explained = any(want.kind == ATTENTION for want in notes.absent)
        has_any = is_explained or not self._found.isdisjoint([*asked, taps.root])
        for node in suspects if has_any else suspects or asked:
            for want in taps.of(node.path, ATTENTION):
                notes.idle[want] = Absence(_NOT_FOUND, has_any and not _is_so_called(node.layer))

    def _softmax(self, x: Tensor, mask: Tensor | None, axis: Any) -> None:
        *outer, call = self._stack.calls
        is_part = isinstance(call.node.layer, layers.Softmax | layers.Activation)
        if is_part and outer and not _is_only_wiring(outer[-1].node):
            call = outer[-1]
        elif is_built_in(call.node.layer) and not isinstance(call.node.layer, _MAY_ATTEND):
            return  # such as a `Dense` with a softmax
        shape, axes = shape_of(x), axis if isinstance(axis, list | tuple) else [axis]
        rank, count = len(shape), len(axes)
        if rank <= 2 * count or None in axes:
            return
        is_over_keys = sorted(each % rank for each in axes) == list(range(rank - count, rank))
        if is_over_keys and _are_scores(shape, call.node):
            is_keras = isinstance(call.node.layer, ATTENTION_LAYERS)
            batch_axes = rank - 2 * count - 1 if is_keras else 1
            self._record(call, functools.partial(scores.of_logits, x, mask, count, batch_axes))

    def _record(self, call: Call, make_scores: Callable[[], Scores]) -> None:
        if call.replay or call.discarded:
            return
        self._found.add(call.node)
        self._parts[call] += 1
        path = call.path if self._parts[call] == 1 else f"{call.path}/part_{self._parts[call]}"
        loop = call.loop
        self._exporter.repeats = loop.timesteps if loop else None
        for want in self._taps.of(call.node.path, ATTENTION):
            key = want, Series(call.node.path, path, ATTENTION, ATTENTION.name, alone=True)
            try:
                self._export(key, call, make_scores())
            except Exception as error:
                self._exporter.fail(Failure(want), error)

    def _export(self, key: Key, call: Call, found: Scores) -> None:
        if key[0].form == "values":
            return self._exporter.export(key, scores.probabilities(found), in_loop=call.in_loop)
        # Most layers mask only the keys, so queries that are padding are found as for any tensor.
        rows, of_query = (
            ops.zeros((found.batch, found.queries, 1)),
            masks.first_mask(call.incoming_mask),
        )
        layout = layout_of(rows, -1, call, call.node.layer, key[0].mask, of_query, is_input=True)
        if layout is None:
            return self._exporter.manifest.miss(key, "its padding cannot be told from its data")
        is_real = layout.mask
        if is_real is not None:
            is_real = ops.reshape(tensors.row_mask(is_real, rows), (found.batch, found.queries))
        self._exporter.export(key, scores.by_query(found, is_real))


def _of_known_arguments(given: Arguments) -> Scores:
    if unknown := sorted(given.keys() - _OF_SCORES):
        raise NotImplementedError(f"attention with {unknown} needs a newer keras-activations")
    return scores.of_queries_and_keys(**given)


def _is_only_wiring(node: Node) -> bool:
    """A softmax in a graph of layers, or directly in the model, stands for itself."""
    is_graph = isinstance(node.layer, keras.Function | keras.Sequential | layers.Wrapper)
    return is_graph or node.path == MODEL


def _is_so_called(layer: Layer) -> bool:
    """By its class. The norm before attention often has that word in its own name."""
    return bool(_NAMED.search(type(layer).__name__))


def _is_named(layer: Layer) -> bool:
    return _is_so_called(layer) or bool(_NAMED.search(getattr(layer, "name", "")))


def _are_scores(shape: tuple[int | None, ...], node: Node) -> bool:
    """Classifiers and routers of experts take a softmax too."""
    is_one_head = node.parent is not None and _is_named(node.parent.layer)
    return _is_named(node.layer) or (shape[-1] == shape[-2] and (len(shape) > 3 or is_one_head))
