"""The wrappers that stand in for methods of layers and of the model."""

import contextlib
import types
from collections.abc import Iterator, Sequence

import keras

from keras_activations import kinds
from keras_activations.backends import keras_private
from keras_activations.backends.current import SecondFunction, native
from keras_activations.backends.protocol import Function, Place, Surroundings, Tensor
from keras_activations.capture import attention_wrappers, structure
from keras_activations.capture.audience import Audience, looking_like
from keras_activations.capture.layer_tree import Layer, Node
from keras_activations.capture.optimizer_wrappers import OptimizerWrappers
from keras_activations.capture.recorder import Recorder
from keras_activations.capture.request import BATCH, LOSS
from keras_activations.capture.taps import Taps, forward_methods
from keras_activations.patching import Patch, patched

# The arguments of `compute_loss` and `compute_metrics`, and their names in `Batch`.
_BATCH_FIELDS = {"x": "x", "y": "y_true", "y_pred": "y_pred", "sample_weight": "sample_weight"}


class Wrappers:
    def __init__(self, taps: Taps, optimizers: Sequence[object]) -> None:
        self._taps, self.audience, model = taps, Audience(), taps.root.layer
        self._patches = [patch for node in taps.followed for patch in self._of_layer(node)]
        if taps.is_from_keras and taps.mode != "predict" and taps.paths & {BATCH, LOSS}:
            self._patches += map(self._of_loss_or_metrics, ("compute_loss", "compute_metrics"))
        if kinds.WEIGHT_GRAD in taps.kinds and hasattr(model, "compute_loss_and_updates"):
            name = "compute_loss_and_updates" if taps.is_from_keras else "stateless_call"
            self._patches.append(self._of_differentiated_method(name))
        self._of_optimizers = OptimizerWrappers(taps, optimizers, self.audience)
        self._patches += self._of_optimizers.patches

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        attention: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._taps.has_attention:
            attention = attention_wrappers.heard_by(self.audience, not self._taps.doubt)
        with patched(self._patches), self._of_optimizers.watching_native(), attention:
            yield

    def _surroundings(self) -> Surroundings:
        return Surroundings() if self._taps.doubt else self.audience.trace.surroundings()

    def _of_layer(self, node: Node) -> Iterator[Patch]:
        layer = node.layer
        for name in forward_methods(layer):
            wrapper = self._wrap_call(node, method := SecondFunction.undecorated(layer, name))
            is_keras = isinstance(layer, keras.Layer)
            yield layer, name, wrapper if is_keras else _as_method(layer, method, wrapper)
        if keras_private.uses_remat(layer):
            yield layer, "rematerialized_call", self._wrap_remat(node)
        if self._taps.of(node.path, kinds.PREACTIVATION) and (original := _own_activation(layer)):
            yield layer, "activation", self._wrap_activation(node, original)

    def _wrap_call(self, node: Node, original: Function) -> Function:
        def call(*args: object, **kwargs: object) -> object:
            recorder = self.audience.listening()
            if recorder is None or recorder.is_running(node):
                return original(*args, **kwargs)
            place = self.audience.trace.place()
            if place is Place.UNREACHABLE:
                recorder.out_of_reach(node)
                return original(*args, **kwargs)
            recorder.enter(node, args, kwargs, place, self._surroundings())
            try:
                outputs = original(*args, **kwargs)
            except BaseException:
                self.audience.catch_up()
                recorder.abort()
                raise
            self.audience.catch_up()
            return recorder.leave(outputs)

        native.compile_only_within_callers(call)
        return looking_like(original, call)

    def _wrap_remat(self, node: Node) -> Function:
        """Observe from outside the part that remat traces apart and replays."""
        rematerialize = node.layer.rematerialized_call
        unobserved = SecondFunction.undecorated(node.layer, forward_methods(node.layer)[-1])

        def rematerialized_call(_: Function, *args: object, **kwargs: object) -> Function:
            # A new function each time, or JAX would reuse its trace of an earlier call.
            fresh = looking_like(unobserved, lambda *a, **k: unobserved(*a, **k))
            return self._wrap_call(node, rematerialize(fresh, *args, **kwargs))

        return rematerialized_call

    def _wrap_activation(self, node: Node, original: Function) -> Function:
        def activation(x: Tensor, *args: object, **kwargs: object) -> object:
            if (recorder := self.audience.listening()) is not None:
                at = self._surroundings()
                if not at.replay and not at.discarded:
                    recorder.preactivation(node, x)
            return original(x, *args, **kwargs)

        return looking_like(original, activation)

    def _of_loss_or_metrics(self, name: str) -> Patch:
        original = getattr(model := self._taps.root.layer, name)

        def method(*args: object, **kwargs: object) -> object:
            if (recorder := self.audience.listening()) is not None:
                given = structure.by_name([*_BATCH_FIELDS, "*"], args, kwargs)
                recorder.batch_fields({new: given.get(old) for old, new in _BATCH_FIELDS.items()})
            result = original(*args, **kwargs)
            if recorder is not None and name == "compute_loss":
                recorder.loss(result)
            return result

        return model, name, looking_like(original, method)

    def _of_differentiated_method(self, name: str) -> Patch:
        original = getattr(model := self._taps.root.layer, name)

        def method(
            trainable_variables: Sequence[Tensor], *args: object, **kwargs: object
        ) -> object:
            values = trainable_variables
            if isinstance(recorder := self.audience.listening(), Recorder):
                values = recorder.watch_weights(model.trainable_variables, values) or values
            return original(values, *args, **kwargs)

        return model, name, looking_like(original, method)


def _as_method(module: Layer, original: Function, wrapper: Function) -> Function:
    """A deep copy of the module that is made during the step must run with its own weights."""
    unbound = getattr(original, "__func__", None)
    unbound = unbound if getattr(original, "__self__", None) is module else None

    def forward(self: Layer, /, *args: object, **kwargs: object) -> object:
        if self is module:
            return wrapper(*args, **kwargs)
        return original(*args, **kwargs) if unbound is None else unbound(self, *args, **kwargs)

    if native.is_framework_code(unbound):  # which `torch.compile` takes only within the user's
        native.compile_only_within_callers(own := forward)
    else:  # it allows a code object only a few variants, and each block would take one
        own = types.FunctionType(forward.__code__.replace(), globals(), closure=forward.__closure__)
    if unbound is not None:
        looking_like(unbound, own).__name__ = "forward"  # by which a pickle finds the method again
    return types.MethodType(own, module)


def _own_activation(layer: Layer) -> Function | None:
    """An RNN picks its kernel by the identity of its cell's activation, so that stays as it is."""
    # PyTorch keeps a sublayer outside the instance dictionary.
    is_property = isinstance(getattr(type(layer), "activation", None), property)
    if is_property or hasattr(layer, "state_size") or not isinstance(layer, keras.Layer):
        return None
    activation = getattr(layer, "activation", None)
    return activation if callable(activation) else None
