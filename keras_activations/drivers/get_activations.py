"""`get_activations`."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_activations import errors, kinds
from keras_activations.backends import current, keras_loops, keras_private
from keras_activations.backends.protocol import Function, Tensor
from keras_activations.callbacks.arguments import checked_for_one_pass
from keras_activations.capture import probe
from keras_activations.capture.audience import looking_like
from keras_activations.capture.selection import Selection, Selectors
from keras_activations.consumers.collector import Collector
from keras_activations.drivers.fit import ConsumerCallback
from keras_activations.drivers.one_pass import borrowed
from keras_activations.kinds import Kind
from keras_activations.patching import patched
from keras_activations.session.consumer import Run

Objective = Callable[[Any], Any]

_EXAMPLE = "For example objective=lambda logits: logits[:, 3]."
_IF_THERE_IS_NONE = {
    kinds.PREACTIVATION: (
        "layers with an `activation` of their own, such as `Dense`",
        'For a layer that is an activation, pass tensor="input".',
    ),
    kinds.OUTPUT_GRAD: (
        "layers whose outputs the objective depends on",
        "No gradient reaches any: compute `objective` from its argument, with `keras.ops` alone.",
    ),
}


def get_activations(
    model: keras.Model,
    x: Any,
    layers: Selectors = None,
    *,
    batch_size: int = 32,
    training: bool = False,
    tensor: str = "output",
    objective: Objective | None = None,
) -> dict[str, Any]:
    """Use this to get layers' values for given data, outside training. The model is unchanged.

    Args:
        model: Any Keras model; it need not be compiled.
        x: Anything that `model.predict` takes. A dataset keeps its own batches.
        layers: A layer, a path, a glob, a layer class, a predicate, or a list of these. None is
            every layer at every depth.
        batch_size: How many rows to compute at a time.
        training: Whether dropout and batch normalization behave as in training.
        tensor: What to get of each layer: "output", "input", "preactivation", "attention" (the
            probabilities, as `(batch, heads, queries, keys)`) or "output_grad".
        objective: For "output_grad", a function of the model's output, written with `keras.ops`.
            The gradient is that of the sum of what it returns.

    Returns:
        Each layer's values by path, in execution order: an array with the rows of `x`, or the
        dict, list or tuple of them that the layer returns. An output that has no batch axis and
        never changes, such as a table of positions, is given once. A layer that has no such
        tensor is left out.

    Example:

    >>> ka.get_activations(model, x, "head")["head"].shape
    (64, 1)
    >>> ka.get_activations(model, x, tensor="output_grad", objective=lambda y: 3 * y)["head"][0]
    array([3.], dtype=float32)
    """
    batch_size = checked_for_one_pass("get_activations", model, batch_size)
    selection, kind = Selection(layers), _checked_kind(tensor, objective)
    collector = _collect(model, x, selection, batch_size, training, kind, objective)
    if not collector.outputs and not selection.is_empty and kind in _IF_THERE_IS_NONE:
        expected, fix = _IF_THERE_IS_NONE[kind]
        raise errors.bad_argument("layers", expected, layers, fix)

    def with_one_more_row() -> Collector | None:
        def longer(rows: np.ndarray) -> np.ndarray:
            return np.concatenate([rows, rows[:1]])

        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore", errors.ActivationWarning)  # they have been issued
            more = keras.tree.map_structure(longer, collector.first_x)
            rows = collector.rows[0] + 1
            return _collect(model, more, selection, rows, training, kind, objective)
        return None  # the model may insist on its batch size

    return collector.joined(with_one_more_row)


def _checked_kind(tensor: str, objective: Objective | None) -> Kind:
    names = [kind.name for kind in kinds.KINDS.values() if not kind.is_of_weights]
    if not isinstance(tensor, str) or tensor not in names:
        fix = "Call `get_activations` once for each that you need."
        raise errors.bad_argument("tensor", f"one of {names}", tensor, fix)
    if tensor == kinds.OUTPUT_GRAD.name and not callable(objective):
        expected = "a function of the model's output, whose gradient is taken"
        raise errors.bad_argument("objective", expected, objective, _EXAMPLE)
    if tensor != kinds.OUTPUT_GRAD.name and objective is not None:
        fix = 'Pass tensor="output_grad" to get its gradients.'
        raise errors.bad_argument("objective", f"None with {tensor=}", objective, fix)
    return kinds.KINDS[tensor]


def _with_gradients(
    model: keras.Model, step: Function, objective: Objective
) -> dict[str, Function]:
    """Methods under which each step ends in a backward pass from the objective."""
    outputs: list[object] = []
    original = current.SecondFunction.undecorated(model, "call")

    def call(*args: object, **kwargs: object) -> object:
        outputs[:] = [original(*args, **kwargs)]
        return outputs[0]

    def forward(*args: object) -> tuple[Tensor, object]:
        result, value = step(*args), objective(outputs.pop())
        if not current.tensors.is_tensor(value) or not current.tensors.is_float(value):
            got = f"{type(value).__name__} {getattr(value, 'dtype', '')}".strip()
            expected = "a function that returns one tensor of floats, made with `keras.ops`"
            fix = f"It returned: {got}. {_EXAMPLE}"
            raise errors.bad_argument("objective", expected, objective, fix)
        return keras.ops.sum(value), result

    def whole_step(*args: object) -> object:
        return probe.with_backward_pass(functools.partial(forward, *args))

    return {"call": looking_like(original, call), "predict_step": whole_step}


def _collect(
    model: keras.Model,
    x: Any,
    selection: Selection,
    batch_size: int,
    training: bool,
    kind: Kind = kinds.OUTPUT,
    objective: Objective | None = None,
) -> Collector:
    callback, step = _Collecting(selection, kind), current.KerasCall.forward_step(model, training)
    with borrowed(model, x):
        methods = _with_gradients(model, step, objective) if objective else {"predict_step": step}
        settings = [
            *(
                (model, name, keras_loops.only_on_this_thread(ours, getattr(model, name)))
                for name, ours in methods.items()
            ),
            *keras_private.eager_settings(model),  # a single pass does not repay compiling
        ]
        with patched(settings):
            function = current.KerasCall.new_function(model, "predict")
            with patched([(model, "predict_function", function)]), callback.restoring:
                model.predict(x, batch_size=batch_size, verbose=0, callbacks=[callback])
    return callback.collector


class _Collecting(ConsumerCallback):
    def __init__(self, selection: Selection, kind: Kind) -> None:
        super().__init__(selection, initial_step=None)
        self.collector = Collector(self._save_state, kind)
        self.restoring = contextlib.ExitStack()

    def _consumer(self, run: Run) -> Collector:
        return self.collector

    def _own_name(self) -> str:
        return "get_activations"

    def _save_state(self) -> None:
        """Moving averages, dropout seeds and recurrent states advance with each batch."""
        saved = [(v, v.numpy().copy()) for v in self._model.non_trainable_variables]
        self.restoring.callback(current.native.save_state(self._model))  # it is built by now
        self.restoring.callback(self._restore, saved)

    def _restore(self, saved: Sequence[tuple[keras.Variable, np.ndarray]]) -> None:
        self.model  # noqa: B018  # on JAX, this hands the state back after an exception
        for variable, value in saved:
            variable.assign(value)
