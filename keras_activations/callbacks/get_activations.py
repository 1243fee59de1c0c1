"""`get_activations`."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_activations import errors
from keras_activations.backends import current, keras_private
from keras_activations.callbacks.base import Run
from keras_activations.callbacks.watcher import Watcher
from keras_activations.capture.interval import Moment
from keras_activations.capture.layer_tree import Node
from keras_activations.capture.request import Captured, Request, Want
from keras_activations.capture.selection import Selection, Selectors
from keras_activations.capture.stand_in import Step
from keras_activations.patching import patched


def get_activations(
    model: keras.Model,
    x: Any,
    layers: Selectors = None,
    *,
    batch_size: int = 32,
    training: bool = False,
) -> dict[str, Any]:
    """Use this to get layers' outputs for given data, outside training. The model is unchanged.

    Args:
        model: Any Keras model; it need not be compiled.
        x: Anything that `model.predict` takes. A dataset keeps its own batches.
        layers: A layer, a path, a glob, a layer class, a predicate, or a list of these. None is
            every layer at every depth.
        batch_size: How many rows to compute at a time.
        training: Whether dropout and batch normalization behave as in training.

    Returns:
        Each layer's output by path, in execution order: an array with the rows of `x`, or the
        dict, list or tuple of them that the layer returns.
    """
    if not isinstance(model, keras.Model):
        fix = "Put a lone layer into `keras.Sequential([layer])`."
        raise errors.bad_argument("model", "a `keras.Model`", model, fix)
    batch_size = errors.whole_number("batch_size", batch_size, 1, "The default is 32.")
    collector = _Collector(Selection(layers))
    settings = [
        (model, "predict_function", None),
        (model, "predict_step", current.StepCall.forward_step(model, training)),
        (model, "steps_per_execution", 1),
        *keras_private.eager_settings(model),  # a single pass does not repay compiling
    ]
    with patched(settings), current.StepCall.random_state_kept():
        try:
            model.predict(x, batch_size=batch_size, verbose=0, callbacks=[collector])
        finally:
            collector.restore_state()
    outputs = collector.outputs.items()
    return {path: keras.tree.map_structure(_join, *batches) for path, batches in outputs}


class _Collector(Watcher):
    def __init__(self, selection: Selection) -> None:
        super().__init__(selection, initial_step=None)
        self.outputs: dict[str, list[Any]] = {}
        self._saved: list[tuple[keras.Variable, Any]] | None = None

    def restore_state(self) -> None:
        """Moving averages, dropout seeds and recurrent states advance with each batch."""
        if self._saved is not None:
            self.model  # noqa: B018  # on JAX, this hands the state back after an exception
            for variable, value in self._saved:
                variable.assign(value)

    def _call_roll(self, run: Run, first: Moment) -> None:
        """Needless: the processes call this function together, as they do `predict`."""

    def _is_due(self, moment: Moment) -> bool:
        return True

    def _request(self, run: Run, chosen: Sequence[Node], tree: Sequence[Node]) -> Request:
        want = Want(values=True, explicit=self._selection.is_explicit)
        return frozenset((node.path, "output", want) for node in chosen)

    def _before_step(self, run: Run, step: Step) -> None:
        if self._saved is None:
            with step.call.model_in_use():
                self._saved = [(v, v.numpy().copy()) for v in self._model.non_trainable_variables]

    def _receive(self, run: Run, step: Step, captured: Captured) -> None:
        for series, value in captured.values.items():
            self.outputs.setdefault(series.path, []).append(value)

    def _warn_once(self, topic: object, message: str) -> None:
        if topic == "failure":  # there is no training to protect here
            raise RuntimeError(f"get_activations {message}")
        super()._warn_once(topic, message)


def _join(*batches: np.ndarray | None) -> np.ndarray | None:
    arrays = [batch for batch in batches if batch is not None]
    if not arrays:
        return None
    if len({array.shape[1:] for array in arrays}) > 1:
        rows = np.empty(sum(map(len, arrays)), object)  # sequence lengths differ between batches
        for at, row in enumerate(row for array in arrays for row in array):
            rows[at] = row
        return rows
    return np.concatenate(arrays) if arrays[0].ndim else np.stack(arrays)
