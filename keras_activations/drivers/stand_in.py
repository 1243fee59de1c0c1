"""What takes the place of Keras' step function for one call, when a batch is due."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from types import FrameType
from typing import Any

import keras
import numpy as np

from keras_activations import kinds
from keras_activations.backends import current
from keras_activations.backends.protocol import Function, KerasCall, Restore, StepFunction
from keras_activations.capture.layer_tree import is_built
from keras_activations.capture.optimizers import optimizers_of
from keras_activations.capture.structure import batch_fields, named_tensors, tensors_in
from keras_activations.capture.values import to_numpy
from keras_activations.drivers.hooks import Pass
from keras_activations.session.interval import Moment
from keras_activations.session.step import Captures, Step
from keras_activations.sinks.outlet import catch_up

_LOOPS = {"fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"}
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


def put_in_place(model: keras.Model, running: Pass, index: int) -> None:
    """Have the coming call of the step function, which begins at batch `index`, observed."""
    stand_in = getattr(model, f"{running.mode}_function")
    loop = next(_keras_loops(), None)
    if not (isinstance(stand_in, StandIn) and stand_in.loop is loop and stand_in.index == index):
        clear_away(model, running.mode)
        stand_in = StandIn(model, running.mode, index, loop)
        vars(model)[f"{running.mode}_function"] = stand_in
    if running not in stand_in.passes:
        stand_in.passes.append(running)


def clear_away(model: keras.Model, mode: str) -> None:
    """Remove a stand-in whose call of `fit`, `evaluate` or `predict` is over or is the caller."""
    stand_in = getattr(model, f"{mode}_function", None)
    if isinstance(stand_in, StandIn) and stand_in.loop not in list(_keras_loops())[1:]:
        stand_in.step_aside()


def _keras_loops() -> Iterator[FrameType]:
    """The running calls of Keras' public loops, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_code.co_name in _LOOPS and frame.f_globals.get("__name__", "")
        if module and module.startswith("keras."):
            yield frame
        frame = frame.f_back


class StandIn:
    """It serves only the loop that it was put in place for.

    Another callback may run `evaluate` or `train_on_batch` before that loop gets to it, or may
    raise, which leaves it to be found by a later `fit`. Those get Keras' own function.
    """

    def __init__(self, model: keras.Model, mode: str, index: int, loop: FrameType | None) -> None:
        self.passes: list[Pass] = []
        self.loop, self.index = loop, index
        self._model, self._mode = model, mode
        self._replaced = getattr(model, f"{mode}_function")

    def step_aside(self) -> None:
        if getattr(self._model, f"{self._mode}_function") is self:
            vars(self._model)[f"{self._mode}_function"] = self._replaced

    def plain(self) -> Function:
        if self._replaced is None:  # a hand-written loop, before its first `train_on_batch`
            getattr(self._model, f"make_{self._mode}_function")()
            return getattr(self._model, f"{self._mode}_function")
        return self._replaced.plain() if isinstance(self._replaced, StandIn) else self._replaced

    def __call__(self, *args: object) -> object:
        if self.loop is not None and next(_keras_loops(), None) is not self.loop:
            if self.loop not in _keras_loops():
                self.step_aside()
            return self.plain()(*args)
        self.step_aside()
        self.loop = None
        plain, call = self.plain(), current.KerasCall(self._model, self._mode, args)
        try:
            return self._run_group(call, plain)
        except StopIteration:  # the data ran out, as it may in any epoch
            raise
        except BaseException:
            call.abandon()
            catch_up()
            raise

    def _run_group(self, call: KerasCall, plain: Function) -> object:
        first = self.passes[0]
        for running in self.passes:
            running.awaits_step = False
        subscriptions = [each.subscription for each in self.passes if each.subscription]
        moments = [first.moment(self.index + at) for at in range(self._model.steps_per_execution)]
        due = [[each for each in subscriptions if each.is_due(moment)] for moment in moments]
        # With nothing due we are here to count: a group can be short, and no hook says so.
        if not any(due) and (whole := call.run_whole(plain)) is not None:
            first.session.clock.reach(moments[0].step + whole[1])
            return whole[0]
        for moment, due_now, batch in zip(moments, due, call.batches(), strict=False):
            first.session.take(_KerasStep(moment, call, plain, batch), due_now)
            if getattr(self._model, _STOP_FLAGS[self._mode], False):
                break
        return call.result()


class _KerasStep(Step):
    def __init__(self, moment: Moment, call: KerasCall, plain: Function, batch: object) -> None:
        super().__init__(moment, call.model, _captures_of(plain))
        self._call, self._plain, self._batch = call, plain, batch

    def run_plain(self) -> None:
        self._call.keep(self._call.run_plain(self._plain, self._batch))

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
        setattr(self.model, _STOP_FLAGS[self._call.mode], True)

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
