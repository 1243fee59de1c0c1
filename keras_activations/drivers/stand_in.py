"""What takes the place of Keras' step function for one call, when a batch is due."""

import threading
from types import FrameType

import keras

from keras_activations import patching
from keras_activations.backends import current, keras_loops
from keras_activations.backends.protocol import Function, KerasCall
from keras_activations.drivers.hooks import Pass
from keras_activations.drivers.keras_step import STOP_FLAGS, KerasStep
from keras_activations.sinks.outlet import catch_up


def put_in_place(model: keras.Model, running: Pass, index: int) -> None:
    """Have the coming call of the step function, which begins at batch `index`, observed."""
    mode, loop = running.mode, next(keras_loops.running(), None)
    with patching.LOCK:
        known = (each for each in _chain(model, mode) if each.loop is loop and each.index == index)
        if (stand_in := next(known, None)) is None:
            clear_away(model, mode)
            vars(model)[f"{mode}_function"] = stand_in = StandIn(model, mode, index, loop)
    if running not in stand_in.passes:
        stand_in.passes.append(running)


def clear_away(model: keras.Model, mode: str) -> None:
    """Remove stand-ins whose call of `fit`, `evaluate` or `predict` is over or is the caller."""
    for each in _chain(model, mode):
        if not each.is_awaited() or each.loop is next(keras_loops.running(), None):
            each.step_aside()


def _chain(model: keras.Model, mode: str) -> list["StandIn"]:
    """Each stands in for the next. Loops on several threads have one each."""
    chain, function = [], getattr(model, f"{mode}_function", None)
    while isinstance(function, StandIn):
        chain.append(function)
        function = function.replaced
    return chain


class StandIn:
    """It serves only the loop that it was put in place for.

    Another callback may run `evaluate` or `train_on_batch` before that loop gets to it, or may
    raise, which leaves it to be found by a later `fit`. Those get Keras' own function.
    """

    def __init__(self, model: keras.Model, mode: str, index: int, loop: FrameType | None) -> None:
        self.passes: list[Pass] = []
        self.loop, self.index = loop, index
        self.replaced = getattr(model, f"{mode}_function")
        self._model, self._mode = model, mode
        self._thread = None if loop is None else threading.get_ident()

    def is_awaited(self) -> bool:
        loops = keras_loops.running(self._thread if self._is_elsewhere() else None)
        return any(loop is self.loop for loop in loops)

    def _is_elsewhere(self) -> bool:
        return self._thread not in (None, threading.get_ident())

    def step_aside(self) -> None:
        with patching.LOCK:
            chain = _chain(self._model, self._mode)
            if chain[:1] == [self]:
                vars(self._model)[f"{self._mode}_function"] = self.replaced
            elif self in chain:
                chain[chain.index(self) - 1].replaced = self.replaced

    def plain(self) -> Function:
        if self.replaced is None:  # a hand-written loop, before its first `train_on_batch`
            getattr(self._model, f"make_{self._mode}_function")()
            return getattr(self._model, f"{self._mode}_function")
        return self.replaced.plain() if isinstance(self.replaced, StandIn) else self.replaced

    def __call__(self, *args: object) -> object:
        if self._thread is not None and not self._is_called_by_its_loop():
            if not self.is_awaited():
                self.step_aside()
            # Another thread's own stand-in may be further down the chain.
            return (self.replaced if self._is_elsewhere() else self.plain())(*args)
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

    def _is_called_by_its_loop(self) -> bool:
        return self.loop is not None and next(keras_loops.running(), None) is self.loop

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
            first.session.take(KerasStep(first.session, moment, call, plain, batch), due_now)
            if getattr(self._model, STOP_FLAGS[self._mode], False):
                break
        return call.result()
