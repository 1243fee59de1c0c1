"""One batch of `fit`, `evaluate` or `predict`, as the session sees it."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from keras_activations import kinds
from keras_activations.backends import current
from keras_activations.backends.protocol import Function, KerasCall, Restore, StepFunction
from keras_activations.capture.capture import Unread
from keras_activations.capture.layer_tree import is_built
from keras_activations.capture.optimizers import optimizers_of
from keras_activations.capture.reducers import Reducer
from keras_activations.capture.request import Request
from keras_activations.capture.structure import batch_fields, named_tensors, tensors_in
from keras_activations.capture.values import to_numpy
from keras_activations.session.interval import Moment
from keras_activations.session.session import Session
from keras_activations.session.step import Captures, Step

STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class KerasStep(Step):
    def __init__(
        self, session: Session, moment: Moment, call: KerasCall, plain: Function, batch: object
    ) -> None:
        super().__init__(moment, call.model, _captures_of(plain))
        self._turn, self._call, self._plain, self._batch = session.turn, call, plain, batch

    def run_plain(self) -> None:
        with self._turn:
            self._call.keep(self._call.run_plain(self._plain, self._batch))

    def run_captured(self, requests: Sequence[Request], reducer: type[Reducer]) -> Unread:
        with self._turn:
            return super().run_captured(requests, reducer)

    @cached_property
    def batch(self) -> dict[str, Any]:
        return to_numpy(batch_fields(self._batch))

    @cached_property
    def rows(self) -> int:
        arrays = tensors_in(batch_fields(self._batch)["x"])
        return next((x.shape[0] or 0 for x in arrays if len(getattr(x, "shape", ()))), 0)

    def let_go(self) -> None:
        self.rows  # noqa: B018
        del self._call, self._batch

    def targets(self) -> tuple[dict[str, np.ndarray], object]:
        fields = batch_fields(self._batch)
        named = named_tensors(kinds.OUTPUT.name, fields.get("y_true"))
        return to_numpy(named), to_numpy(fields.get("sample_weight"))

    def build_model(self) -> None:
        # On TensorFlow, Keras leaves building to the first step. If this cannot be done ahead,
        # as for a model with no `call`, the late layers are picked up after the step.
        if not is_built(self.model):
            with contextlib.suppress(Exception):
                self._call.build(batch_fields(self._batch)["x"])

    def model_in_use(self) -> contextlib.AbstractContextManager[None]:
        return self._call.model_in_use()

    def save_state(self) -> Restore:
        variables = self._call.save_variables(optimizers_of(self.model))
        rest = current.native.save_state(self.model)

        def restore() -> None:
            variables()
            rest()

        return restore

    def stop(self) -> None:
        setattr(self.model, STOP_FLAGS[self._call.mode], True)

    def _function(self) -> StepFunction:
        model, mode = self.model, self._call.mode
        function = current.SecondFunction.undecorated(model, f"{mode}_step")
        is_compiled = bool(model.jit_compile) and not model.run_eagerly
        compile, optimizers = self._call.compile, optimizers_of(model)
        return StepFunction(model, mode, function, compile, is_compiled, optimizers, True)

    def _arguments(self) -> tuple[Sequence[object], Mapping[str, object]]:
        return self._call.arguments(self._batch), {}

    def _keep(self, result: object) -> None:
        self._call.keep(result)


def _captures_of(plain: Function) -> Captures:
    """Kept on Keras' own function, so that both end at a recompile or with the model."""
    owner = getattr(plain, "__func__", plain)
    return getattr(owner, "__dict__", {}).setdefault("_keras_activations_captures", {})
