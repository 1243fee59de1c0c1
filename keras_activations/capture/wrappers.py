"""The wrappers that stand in for methods of layers, the model and its optimizers."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import keras

from keras_activations.backends import keras_private
from keras_activations.backends.current import SecondStep
from keras_activations.backends.protocol import Place, optimizers_of
from keras_activations.capture import structure
from keras_activations.capture.layer_tree import Node
from keras_activations.capture.plan import Plan
from keras_activations.capture.request import BATCH, LOSS
from keras_activations.patching import Patch

Function = Callable[..., Any]
_BATCH_FIELDS = ["x", "y", "y_pred", "sample_weight"]


class Audience(threading.local):
    """Who is told of the calls on this thread. Another thread's calls are not the step's."""

    def __init__(self) -> None:
        self.observer: Any = None  # a `Recorder` or a `Journal`
        self.port: Any = None
        self.in_optimizer = False

    def listening(self) -> Any:
        # Shape inference calls layers with placeholders.
        return None if keras_private.in_symbolic_scope() else self.observer


def make_patches(model: keras.Model, plan: Plan, audience: Audience) -> list[Patch]:
    patches: list[Patch] = []
    for node in plan.followed:
        patches += _layer_patches(node, plan, audience)
    if plan.mode != "predict" and (BATCH in plan.wants or LOSS in plan.wants):
        for name in ("compute_loss", "compute_metrics"):
            patches.append((model, name, _wrap_loss_or_metrics(model, name, audience)))
    if plan.mode == "train" and plan.kinds & {"output_grad", "weight_grad"}:
        for optimizer in optimizers_of(model):
            patches += _optimizer_patches(optimizer, plan, audience)
        if plan.weights and hasattr(model, "compute_loss_and_updates"):
            wrapper = _wrap_differentiated_function(model, audience)
            patches.append((model, "compute_loss_and_updates", wrapper))
    return patches


def _layer_patches(node: Node, plan: Plan, audience: Audience) -> list[Patch]:
    layer = node.layer
    names = ["call"] if layer.quantization_mode is None else ["call", "quantized_call"]
    patches: list[Patch] = [
        (layer, name, _wrap_call(node, SecondStep.undecorated(layer, name), audience))
        for name in names
    ]
    if keras_private.uses_remat(layer):
        patches.append((layer, "rematerialized_call", _wrap_remat(node, audience)))
    if "preactivation" in plan.wants.get(node.path, {}) and has_preactivation(node):
        patches.append((layer, "activation", _wrap_activation(node, audience)))
    return patches


def has_preactivation(node: Node) -> bool:
    """An RNN picks its kernel by the identity of its cell's activation, so that stays as it is."""
    is_cell = hasattr(node.layer, "state_size")
    return callable(_own_activation(node.layer)) and not is_cell


def _own_activation(layer: keras.Layer) -> Any:
    # PyTorch keeps a sublayer outside the instance dictionary.
    is_property = isinstance(getattr(type(layer), "activation", None), property)
    return None if is_property else getattr(layer, "activation", None)


def _wrap_call(node: Node, original: Function, audience: Audience) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        observer = audience.listening()
        if observer is None or observer.is_running(node):
            return original(*args, **kwargs)
        place = audience.port.place()
        if place is Place.UNREACHABLE:
            observer.out_of_reach(node)
            return original(*args, **kwargs)
        observer.enter(node, args, kwargs, place, audience.port.surroundings())
        try:
            outputs = original(*args, **kwargs)
        except BaseException:
            observer.abort()
            raise
        return observer.leave(outputs)

    return _looking_like(original, call)


def _looking_like(original: Function, wrapper: Function) -> Function:
    return functools.update_wrapper(wrapper, original, updated=())


def _wrap_remat(node: Node, audience: Audience) -> Function:
    """Observe from outside the part that remat traces apart and replays."""
    rematerialize = node.layer.rematerialized_call
    name = "call" if node.layer.quantization_mode is None else "quantized_call"
    unobserved = SecondStep.undecorated(node.layer, name)

    def rematerialized_call(_: Function, *args: Any, **kwargs: Any) -> Function:
        # A new function each time, or JAX would reuse its trace of an earlier call.
        fresh = _looking_like(unobserved, lambda *a, **k: unobserved(*a, **k))
        return _wrap_call(node, rematerialize(fresh, *args, **kwargs), audience)

    return rematerialized_call


def _wrap_activation(node: Node, audience: Audience) -> Function:
    original = _own_activation(node.layer)

    def activation(x: Any, *args: Any, **kwargs: Any) -> Any:
        if (observer := audience.listening()) is not None and observer.is_running(node):
            at = audience.port.surroundings()
            if not at.replay and not at.discarded:
                observer.preactivation(node, x)
        return original(x, *args, **kwargs)

    return _looking_like(original, activation)


def _wrap_loss_or_metrics(model: keras.Model, name: str, audience: Audience) -> Function:
    original = getattr(model, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        observer = audience.listening()
        if observer is not None:
            given = structure.by_name(_BATCH_FIELDS, args, kwargs)
            observer.batch_fields({field: given.get(field) for field in _BATCH_FIELDS})
        result = original(*args, **kwargs)
        if observer is not None and name == "compute_loss":
            observer.check(LOSS, result)
        return result

    return _looking_like(original, method)


def _wrap_differentiated_function(model: keras.Model, audience: Audience) -> Function:
    original = model.compute_loss_and_updates

    def compute_loss_and_updates(values: Any, *args: Any, **kwargs: Any) -> Any:
        if (observer := audience.listening()) is not None:
            values = observer.watch_weights(model.trainable_variables, values) or values
        return original(values, *args, **kwargs)

    return compute_loss_and_updates


def _optimizer_patches(optimizer: keras.Optimizer, plan: Plan, audience: Audience) -> list[Patch]:
    scale_loss, apply, stateless_apply = (
        optimizer.scale_loss,
        optimizer.apply,
        optimizer.stateless_apply,
    )
    sum_gradients: Any = getattr(optimizer, keras_private.SUM_GRADIENTS, None)

    def observed_scale_loss(loss: Any) -> Any:
        scaled = scale_loss(loss)
        if (observer := audience.listening()) is not None and scaled is not loss:
            observer.loss_scale(scale_loss(keras.ops.ones((), "float32")))
        return scaled

    def observing(gradients: Any, weights: Any, update: Callable[[], Any]) -> Any:
        """One optimizer's update may call another's, with the same gradients."""
        observer = audience.listening()
        if observer is None or audience.in_optimizer:
            return update()
        observer.before_update(gradients, weights or keras_private.built_for(optimizer))
        audience.in_optimizer = True
        try:
            result = update()
        finally:
            audience.in_optimizer = False
        observer.after_update()
        return result

    def observed_sum(pairs: Any) -> Any:
        pairs = list(pairs)
        sums = sum_gradients(pairs)
        if (observer := audience.listening()) is not None:
            observer.summed([share for share, _ in pairs], [total for total, _ in sums])
        return sums

    def observed_apply(grads: Any, trainable_variables: Any = None) -> Any:
        weights = None if trainable_variables is None else list(trainable_variables)
        return observing(grads, weights, lambda: apply(grads, weights))

    def observed_stateless_apply(
        optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        arguments = (optimizer_variables, grads, trainable_variables)
        return observing(grads, None, lambda: stateless_apply(*arguments))

    patches: list[Patch] = [(optimizer, "scale_loss", observed_scale_loss)]
    if plan.weights:
        patches.append((optimizer, "apply", observed_apply))
        patches.append((optimizer, "stateless_apply", observed_stateless_apply))
        if sum_gradients is not None:
            patches.append((optimizer, keras_private.SUM_GRADIENTS, observed_sum))
    return patches
