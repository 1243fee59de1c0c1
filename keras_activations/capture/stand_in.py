"""What takes the place of Keras' step function for one call, when a batch is due."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import keras

from keras_activations import backlog
from keras_activations.backends import current
from keras_activations.backends.protocol import StepCall
from keras_activations.capture.clock import clock_of
from keras_activations.capture.instrumented import Reading, instrumented_step
from keras_activations.capture.interval import Moment
from keras_activations.capture.request import Captured, Request
from keras_activations.sinks import writer

_DRIVERS = {"fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"}
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


@dataclass
class Step:
    """One due batch, as its subscribers see it."""

    moment: Moment
    call: StepCall
    batch: Any
    wall_time: float = 0.0
    # A string says why nothing could be captured.
    captured: Captured | str = "the step has not run"

    def stop(self) -> None:
        setattr(self.call.model, _STOP_FLAGS[self.call.mode], True)


class Subscriber(Protocol):
    on_host: bool

    def moment(self, index: int) -> Moment: ...

    def is_due(self, moment: Moment) -> bool: ...

    def before(self, step: Step) -> Request: ...

    def meanwhile(self, step: Step) -> None:
        """The step has been started."""

    @property
    def can_wait(self) -> bool:
        """Whether `after` may be called later, on another thread."""

    def expect(self, job: backlog.Job) -> None:
        """`after` will be called by this job."""

    def after(self, step: Step) -> None: ...


def subscribe(model: keras.Model, mode: str, index: int, subscriber: Subscriber) -> None:
    """Have the coming call of the step function, which begins at batch `index`, observed."""
    stand_in = getattr(model, f"{mode}_function")
    driver = next(_drivers(), None)
    if not (isinstance(stand_in, StandIn) and stand_in.is_for(driver, index)):
        clear_away(model, mode)
        stand_in = StandIn(model, mode, index, driver)
        vars(model)[f"{mode}_function"] = stand_in
    if subscriber not in stand_in.subscribers:
        stand_in.subscribers.append(subscriber)


def clear_away(model: keras.Model, mode: str) -> None:
    """Remove a stand-in whose call of `fit`, `evaluate` or `predict` is over or is the caller."""
    stand_in = getattr(model, f"{mode}_function", None)
    if isinstance(stand_in, StandIn) and stand_in.driver not in list(_drivers())[1:]:
        stand_in.step_aside()


def _drivers() -> Iterator[FrameType]:
    """The running calls of Keras' loops, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        in_keras = frame.f_code.co_name in _DRIVERS and frame.f_globals.get("__name__", "")
        if in_keras and in_keras.startswith("keras."):
            yield frame
        frame = frame.f_back


class StandIn:
    """It serves only the loop that it was put in place for.

    Another callback may run `evaluate` or `train_on_batch` before that loop gets to it, or may
    raise, which leaves it to be found by a later `fit`. Those get Keras' own function.
    """

    def __init__(self, model: keras.Model, mode: str, index: int, driver: FrameType | None) -> None:
        self.subscribers: list[Subscriber] = []
        self.driver = driver
        self._model, self._mode, self._index = model, mode, index
        self._replaced = getattr(model, f"{mode}_function")

    def is_for(self, driver: FrameType | None, index: int) -> bool:
        return driver is self.driver and index == self._index

    def step_aside(self) -> None:
        if getattr(self._model, f"{self._mode}_function") is self:
            vars(self._model)[f"{self._mode}_function"] = self._replaced

    def _plain(self) -> Callable[..., Any]:
        if self._replaced is None:  # a hand-written loop, before its first `train_on_batch`
            getattr(self._model, f"make_{self._mode}_function")()
            return getattr(self._model, f"{self._mode}_function")
        replaced = self._replaced
        return replaced._plain() if isinstance(replaced, StandIn) else replaced

    def __call__(self, *args: Any) -> Any:
        if self.driver is not None and next(_drivers(), None) is not self.driver:
            if self.driver not in _drivers():
                self.step_aside()
            return self._plain()(*args)
        self.step_aside()
        self.driver = None
        plain = self._plain()
        call = current.StepCall(self._model, self._mode, args)
        try:
            return self._run_group(call, plain)
        except StopIteration:  # the data ran out, as it may in any epoch
            raise
        except BaseException:
            call.abandon()
            writer.catch_up()
            raise

    def _run_group(self, call: StepCall, plain: Callable[..., Any]) -> Any:
        clock = clock_of(self._model)
        indices = range(self._index, self._index + self._model.steps_per_execution)
        moments = {index: self.subscribers[0].moment(index) for index in indices}
        due = {i: [s for s in self.subscribers if s.is_due(moments[i])] for i in indices}
        # With nothing due we are here to count: a group can be short, and no hook says so.
        if not any(due.values()) and (whole := call.run_whole(plain)) is not None:
            clock.reach(moments[self._index].step + whole[1])
            return whole[0]
        for index, batch in zip(indices, call.batches(), strict=False):
            step = Step(moments[index], call, batch)
            reading = None
            if requests := frozenset(subscriber.before(step) for subscriber in due[index]):
                instrumented = instrumented_step(call, plain, requests, due[index][0].on_host)
                reading = instrumented.run(call, plain, batch)
            else:
                call.run_plain(plain, batch)
            if self._mode == "train":
                clock.reach(step.moment.step + 1)
            if reading is not None:
                _hand_over(step, reading, due[index])
            if getattr(self._model, _STOP_FLAGS[self._mode], False):
                break
        return call.result()


def _hand_over(step: Step, reading: Reading, subscribers: list[Subscriber]) -> None:
    def read_and_deliver() -> None:
        step.captured, step.wall_time = reading.read(), time.time()
        _deliver(step, subscribers)

    for subscriber in subscribers:
        subscriber.meanwhile(step)
    if reading.can_wait and all(subscriber.can_wait for subscriber in subscribers):
        job = backlog.Job(read_and_deliver)
        for subscriber in subscribers:
            subscriber.expect(job)
    else:
        read_and_deliver()


def _deliver(step: Step, subscribers: list[Subscriber]) -> None:
    """The step is done, so one subscriber that raises must not keep it from the others."""
    for at, subscriber in enumerate(subscribers):
        try:
            subscriber.after(step)
        except BaseException:
            _deliver(step, subscribers[at + 1 :])
            raise
