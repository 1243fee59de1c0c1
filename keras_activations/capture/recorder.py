"""Turns what happens in one trace of the step into exports."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras

from keras_activations.backends.current import tensors
from keras_activations.backends.keras_private import (
    get_keras_mask,
    is_built_in_layer,
    own_weights,
    set_keras_mask,
)
from keras_activations.backends.protocol import Place, Port, Surroundings
from keras_activations.capture import masks, structure
from keras_activations.capture.calls import Call, CallStack
from keras_activations.capture.exporter import UNREACHABLE, Exporter, Rows
from keras_activations.capture.gradients import Gradients
from keras_activations.capture.layer_tree import Node
from keras_activations.capture.manifest import Manifest
from keras_activations.capture.plan import Plan
from keras_activations.capture.request import BATCH, INPUT, LOSS, Series, Want

Method = TypeVar("Method", bound=Callable[..., Any])


def _contained(method: Method) -> Method:
    """A fault of ours must cost the step's values, never the step."""

    @functools.wraps(method)
    def guarded(self: "Recorder", *args: Any) -> Any:
        try:
            return method(self, *args)
        except Exception as error:
            self.failure = self.failure or error
            return None

    return guarded  # type: ignore[return-value]


class Recorder:
    def __init__(self, plan: Plan, port: Port) -> None:
        self.failure: Exception | None = None
        self._plan, self._port = plan, port
        self._exporter = Exporter(port, plan.on_host)
        self._stack = CallStack()
        self._gradients = Gradients(plan, self._exporter)
        self._gradients_flow = plan.trains_own_weights
        self._saw: set[str] = set()

    def is_running(self, node: Node) -> bool:
        return bool(self._stack.calls) and self._stack.calls[-1].node is node

    @_contained
    def enter(self, node: Node, args: Any, kwargs: Any, place: Place, at: Surroundings) -> None:
        arguments = structure.by_name(self._plan.parameters[node], args, kwargs)
        call = self._stack.push(node, arguments, place, at)
        if call.discarded:
            return
        if node in self._plan.trainable:
            self._gradients_flow |= any(weight.trainable for weight in own_weights(node.layer))
        layer, mask = node.layer, masks.first_mask(call.incoming_mask)
        wraps = isinstance(layer, keras.layers.TimeDistributed)
        if wraps and (inner := self._plan.node_of.get(id(layer.layer))) is not None:
            call.whole = dataclasses.replace(call, node=inner, mask=mask)
            self._stack.name(call.whole, at.loop)
            call.whole.in_loop = call.in_loop
        if not call.stands_for_slice:
            for each in filter(None, (call, call.whole)):
                if "input" in self._wants(each):
                    self._record(each, "input", structure.layer_inputs(arguments), layer, {})

    def out_of_reach(self, node: Node) -> None:
        taken_whole = any(call.whole and call.whole.node is node for call in self._stack.calls)
        if not taken_whole:
            self._stack.counts[node.path] += 1
            self._exporter.manifest.missed.setdefault(node.path, UNREACHABLE)

    @_contained
    def preactivation(self, node: Node, x: Any) -> None:
        if not (call := self._stack.calls[-1]).discarded:
            mask = masks.first_mask(call.incoming_mask) if node.layer.supports_masking else None
            self._record(call, "preactivation", x, node.layer, {id(x): mask})

    def leave(self, outputs: Any) -> Any:
        """Returns what the layer's caller should get in place of `outputs`."""
        tapped = self._record_outputs(outputs)
        self.abort()
        return outputs if tapped is None else tapped

    def abort(self) -> None:
        del self._stack.calls[-1:]

    @_contained
    def _record_outputs(self, outputs: Any) -> Any:
        call = self._stack.calls[-1]
        self._gradients_flow |= call.node in self._plan.trainable
        calls = [each for each in (call.whole, call) if each is not None and self._wants(each)]
        if call.discarded or call.stands_for_slice or not calls:
            return None
        layer, first = call.node.layer, next(iter(call.arguments.values()), None)
        for each in calls:
            found = masks.output_masks(layer, first, call.incoming_mask, outputs)
            if "output_grad" in self._wants(each) and self._gradients_flow:
                outputs = self._tap(each, outputs, layer, found)
            self._record(each, "output", outputs, layer, found)
        return outputs

    def _wants(self, call: Call) -> dict[str, Want]:
        return self._plan.wants.get(call.node.path, {})

    def _rows(
        self, call: Call, kind: str, x: Any, layer: keras.Layer, found: dict[int, Any]
    ) -> Rows | None:
        """None where there is padding that cannot be told from data."""
        if call.hides_padding or masks.is_padded_score(layer, call.arguments, x):
            return None
        candidates = (get_keras_mask(x), found.get(id(x)), call.mask)
        mask = next((mask for mask in candidates if mask is not None), None)
        if kind != "input" and masks.runs_backwards(layer) and len(getattr(mask, "shape", ())) == 2:
            mask = keras.ops.flip(mask, 1)
        return Rows(masks.feature_axis(layer, _rank(x)), mask, call.per_example)

    def _record(
        self, call: Call, kind: str, value: Any, layer: keras.Layer, found: dict[int, Any]
    ) -> None:
        want = self._wants(call).get(kind)
        if want is None or call.replay:
            return
        loop = self._stack.outermost_loop(call)
        self._exporter.repeats = loop.timesteps if loop else None
        named = structure.named_tensors(kind, value)
        for name, x in named.items():
            series = Series(call.node.path, call.path, kind, name, len(named) == 1)
            self._measure(series, x, want, self._rows(call, kind, x, layer, found))
        if want.values:
            series = Series(call.node.path, call.path, kind, "")
            self._exporter.send_values(series, value, call.in_loop)

    def _measure(self, series: Series, x: Any, want: Want, rows: Rows | None) -> None:
        if rows is None and want.summary:
            # Unless asked for, a sublayer of attention is covered by the layer around it.
            if want.explicit or not series.alone:
                self._exporter.manifest.miss(series, "its padding cannot be told from its data")
            want = dataclasses.replace(want, summary=None)
        self._exporter.measure(series, x, want, rows or Rows())

    def _tap(self, call: Call, outputs: Any, layer: keras.Layer, found: dict[int, Any]) -> Any:
        manifest, want = self._exporter.manifest, self._wants(call)["output_grad"]
        named = structure.named_tensors("output_grad", outputs)
        replacements: dict[int, Any] = {}
        for name, x in named.items():
            if not tensors.is_float(x):
                continue
            series = Series(call.node.path, call.path, "output_grad", name, len(named) == 1)
            if call.replay and self._stack.counts[call.node.path] > 1:
                reason = "remat replays it, and its several calls cannot be told apart"
                manifest.reasons_for_absence[series] = reason
                continue
            if (why := tensors.why_no_gradient(x)) is not None:
                manifest.reasons_for_absence[series] = f"its output has no gradient: {why}"
            rows = self._rows(call, "output_grad", x, layer, found)
            receive = functools.partial(self._output_gradient, series, want, rows, call.in_loop)
            row_mask = rows.mask if rows and tensors.is_tensor(rows.mask) else None
            tapped = tensors.tap(replacements.get(id(x), x), row_mask, receive)
            if tapped is not x:
                replacements[id(x)] = tapped
                found[id(tapped)] = found.get(id(x))
                if (mask := get_keras_mask(x)) is not None:
                    set_keras_mask(tapped, mask)
        if not replacements:
            return outputs
        return keras.tree.map_structure(lambda x: replacements.get(id(x), x), outputs)

    @_contained
    def _output_gradient(
        self, series: Series, want: Want, rows: Rows | None, in_loop: bool, x: Any, mask: Any
    ) -> None:
        series = series if in_loop else self._gradients.numbered(series)
        self._measure(series, self._gradients.of_output(x), want, rows and rows._replace(mask=mask))

    @_contained
    def loss_scale(self, scale: Any) -> None:
        self._gradients.loss_scale = tensors.values(scale)

    @_contained
    def watch_weights(self, weights: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        return self._gradients.watch_weights(weights, values)

    @_contained
    def before_update(self, gradients: Sequence[Any], weights: Sequence[Any]) -> None:
        self._gradients.before_update(gradients, weights)

    @_contained
    def summed(self, shares: Sequence[Any], sums: Sequence[Any]) -> None:
        self._gradients.summed(shares, sums)

    @_contained
    def after_update(self) -> None:
        self._gradients.after_update()

    @_contained
    def batch_fields(self, fields: dict[str, Any]) -> None:
        """The arguments of `compute_loss` or `compute_metrics`; the first of each counts."""
        for name, value in fields.items() if BATCH in self._plan.wants else ():
            # Keras' own step hands over the batch as it came, and that is on the host already.
            worth_sending = name == "y_pred" or self._plan.has_custom_step
            if value is not None and worth_sending and name not in self._saw:
                self._saw.add(name)
                self._exporter.send_values(Series(BATCH, BATCH, name, ""), value, False)

    @_contained
    def check(self, path: str, value: Any) -> None:
        """Count the non-finite values of the `INPUT` or the `LOSS`."""
        self._saw.add(path)
        for kind, want in self._plan.wants.get(path, {}).items():
            for name, x in structure.named_tensors(kind, value).items():
                self._exporter.measure(Series(path, path, kind, name), x, want, Rows())

    def begin(self, data: Any) -> None:
        self.check(INPUT, data)

    @_contained
    def finish(self, result: Any) -> Manifest:
        if self._plan.mode == "predict":
            self.batch_fields({"y_pred": result})
        elif LOSS not in self._saw and isinstance(result, dict):
            self.check(LOSS, {key: value for key, value in result.items() if "loss" in key})
        manifest = self._exporter.finish()
        for node in self._plan.followed:
            if not self._stack.counts[node.path] and self._was_expected(node):
                reason = "it did not run as a layer: it is unused, or the backend fused it away"
                manifest.missed.setdefault(node.path, reason)
        return manifest

    def _was_expected(self, node: Node) -> bool:
        wants = self._plan.wants.get(node.path, {})
        of_its_call = [want for kind, want in wants.items() if kind != "weight_grad"]
        if any(want.explicit for want in of_its_call):
            return True
        # Keras' own layers skip their parts by design, and not every part runs in every phase.
        parent = node.parent and node.parent.layer
        built_in = is_built_in_layer(parent)
        watched = any(want.summary or want.values for want in of_its_call)
        return watched and self._plan.mode == "train" and not built_in and bool(node.layer.weights)


def _rank(x: Any) -> int:
    try:
        return len(x.shape)
    except ValueError:  # TensorFlow may not know even the rank
        return 0
