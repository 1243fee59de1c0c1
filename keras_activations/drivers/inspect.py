"""`ka.inspect`: one look at a model, without training."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import keras

from keras_activations import errors, kinds
from keras_activations.backends import current, keras_private
from keras_activations.backends.protocol import Tensor
from keras_activations.callbacks.arguments import checked_for_one_pass, logger_settings
from keras_activations.capture.model_facts import weight_samples
from keras_activations.capture.request import Mask
from keras_activations.capture.selection import Selection, Selectors
from keras_activations.capture.structure import named_tensors
from keras_activations.capture.values import to_numpy
from keras_activations.consumers.logger import Logger, Settings
from keras_activations.diagnosis.diagnoser import Diagnoser
from keras_activations.drivers.fit import ConsumerCallback
from keras_activations.drivers.one_pass import borrowed
from keras_activations.drivers.watch import Watch
from keras_activations.patching import patched
from keras_activations.report.inspection import Inspection
from keras_activations.session.consumer import Run
from keras_activations.sinks import Memory
from keras_activations.summaries.statistics import STATISTICS


def inspect(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    layers: Selectors = None,
    exclude: Selectors = (),
    batch_size: int = 32,
    training: bool = False,
    mask: Mask = "auto",
) -> Inspection:
    """Use this for every layer's statistics and the findings, without training or a log folder.

    The model, its optimizer and the random state are left as they were.

    Args:
        model: Any Keras model.
        x: Anything that `model.evaluate` takes. All of it is pooled.
        y: The targets. With these and a compiled model, gradients are taken too.
        layers: A layer, a path, a glob, a layer class, a predicate, or a list of these. None is
            every layer at every depth.
        exclude: Layers to leave out, in the forms that `layers` takes.
        batch_size: How many rows to compute at a time.
        training: Whether dropout and batch normalization behave as in training.
        mask: Which rows are padding, as for `ActivationMonitor`.

    Example:

    >>> result = ka.inspect(model, x, y)
    >>> result.findings, int(result.histograms["head/kernel_grad"].counts.sum())
    ([], 8)
    """
    batch_size = checked_for_one_pass("inspect", model, batch_size)
    selection, memory = Selection(layers, exclude), Memory()
    settings = logger_settings(selection, "", [memory], 1, 64, None, mask)
    batches = map(keras.utils.unpack_x_y_sample_weight, keras_private.batches(x, y, batch_size))
    if (first := next(batches, None)) is None:
        raise errors.bad_argument("x", "at least one row", x, "There is nothing to look at.")
    with borrowed(model, x), patched(keras_private.scratch_loss(model)):
        if not model.built:
            keras_private.build_symbolically(model, keras.tree.map_structure(_like, first[0]))
        has_targets = first[1] is not None and model.compiled and model.loss is not None
        look = _Look(model, training, model.trainable_weights if has_targets else [])
        callback = _Inspecting(selection, settings, has_gradients=bool(look.weights))
        evidence = callback.diagnoser.evidence
        evidence.first_weights, evidence.is_new_model = weight_samples(model), True
        with Watch(model, [callback], [look.optimizer]) as watch:
            take = watch.step(look.take, phase="test")
            finish = watch.step(look.show_gradients, phase="test")
            for inputs, targets, sample_weight in itertools.chain([first], batches):
                take(inputs, targets, sample_weight)
                if has_targets:
                    tensors = keras.tree.map_structure(keras.ops.convert_to_tensor, targets)
                    named = to_numpy(named_tensors(kinds.OUTPUT.name, tensors))
                    evidence.add_targets(named, sample_weight, in_validation=False)
            finish()
    return Inspection(memory.records)


def _like(array: Any) -> keras.KerasTensor | None:
    return None if array is None else keras.KerasTensor(array.shape, str(array.dtype))


class _Idle(keras.Optimizer):
    """Gradients are tapped where an optimizer gets them."""

    def apply(self, grads: Sequence[Tensor], trainable_variables: object = None) -> None: ...


class _Look:
    """Runs the model in a scope that keeps every change from its variables."""

    def __init__(
        self, model: keras.Model, training: bool, weights: Sequence[keras.Variable]
    ) -> None:
        self.weights, self.optimizer = weights, _Idle(learning_rate=0.0, name="idle")
        self._model, self._training = model, training
        self._sums: list[Tensor | None] = [None] * len(weights)
        self._rows = 0

    def take(self, x: Any, y: Any, sample_weight: Any) -> None:
        def run(values: Sequence[tuple[keras.Variable, Tensor]]) -> Tensor:
            with keras.StatelessScope(values, collect_losses=True):
                y_pred = self._model(x, training=self._training)
                given = (x, y, y_pred, sample_weight, self._training)
                return keras_private.loss_of(self._model, *given) if self.weights else None

        if not self.weights:
            run([])
            return
        self._rows += (rows := len(keras.tree.flatten(y)[0]))
        for at, gradient in enumerate(current.Backward.differentiate(run, self.weights)):
            if gradient is not None:
                part = rows * keras.ops.cast(current.tensors.frozen(gradient), "float32")
                self._sums[at] = part if self._sums[at] is None else self._sums[at] + part

    def show_gradients(self) -> None:
        """Those of the mean loss over all rows, whatever the batch size."""
        means = [None if total is None else total / self._rows for total in self._sums]
        if means:
            self.optimizer.apply(means, self.weights)


class _Inspecting(ConsumerCallback):
    def __init__(self, selection: Selection, settings: Settings, has_gradients: bool) -> None:
        super().__init__(selection, initial_step=None)
        self.diagnoser = Diagnoser()
        gradients = [kinds.OUTPUT_GRAD, kinds.WEIGHT_GRAD] * has_gradients
        self._logging = dataclasses.replace(
            settings,
            kinds=[kinds.INPUT, kinds.OUTPUT, *gradients],
            statistics=STATISTICS,
            training_phases=["test"],
            prints_findings=False,
        )

    def _consumer(self, run: Run) -> Logger:
        run.uses_compiled_loss = True
        return Logger(run, self._logging, self.diagnoser)

    def _own_name(self) -> str:
        return "inspect"
