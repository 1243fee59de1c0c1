"""`ka.watch`: our callbacks in a training loop of the user's own."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, Self, TypeVar

import keras
import numpy as np

from keras_activations import errors
from keras_activations.backends import current
from keras_activations.backends.protocol import Function, StepFunction
from keras_activations.capture.optimizers import is_optimizer, optimizers_of
from keras_activations.diagnosis.observation import WeightSample
from keras_activations.drivers.fit import ConsumerCallback
from keras_activations.errors import bad_argument
from keras_activations.records import PHASES
from keras_activations.session.interval import Moment
from keras_activations.session.session import session_of
from keras_activations.session.step import Captures, Step
from keras_activations.session.subscription import Subscription

Given = ParamSpec("Given")
Returned = TypeVar("Returned")

_compiling_steps: weakref.WeakSet[Function] = weakref.WeakSet()


def watch(
    model: keras.Model, *callbacks: keras.callbacks.Callback, optimizer: Any = None
) -> "Watch":
    """Use this to get what the callbacks give in `fit`, in a training loop of your own.

    Args:
        model: The model whose layers are watched.
        *callbacks: Any of `ActivationMonitor`, `ActivationHistogramCallback`, `NaNGuard` and
            `DataCallback`.
        optimizer: The Keras or `torch.optim` optimizer that gets the weights' gradients, or a
            list of them. None is the one that the model was compiled with, if any.

    Returns:
        A `Watch`, to be used in a `with` statement.

    Example:

    >>> with ka.watch(model, ka.ActivationMonitor(10)) as watch:
    ...     step = watch.step(lambda batch: model(batch, training=True))
    ...     for _ in range(20):
    ...         predictions = step(x)
    >>> list(ka.load("logs").histograms["train"]["hidden/output"])
    [0, 10]
    """
    if not isinstance(model, keras.Model):
        fix = "Put a lone layer into `keras.Sequential([layer])`, and watch each model apart."
        raise bad_argument("model", "a `keras.Model`", model, fix)
    for callback in callbacks or [None]:
        if not isinstance(callback, ConsumerCallback):
            expected = "ActivationMonitor, ActivationHistogramCallback, NaNGuard or DataCallback"
            fix = "Pass them one by one, as in `ka.watch(model, ka.ActivationMonitor())`."
            raise bad_argument("callbacks", f"one or more of {expected}", callback, fix)
    listed = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if optimizer is not None and not all(map(is_optimizer, listed)):
        expected = "a Keras or `torch.optim` optimizer, or a list of them"
        raise bad_argument("optimizer", expected, optimizer, "Only weights' gradients need it.")
    return Watch(model, callbacks, optimizers_of(model) if optimizer is None else listed)


@dataclass(eq=False)
class _Wrapped:
    """One of the user's step functions."""

    phase: str
    source: StepFunction
    plain: Function
    captures: Captures = field(default_factory=dict)
    was_called: bool = False
    was_due: bool = False


class Watch:
    """What `ka.watch` returns. Leaving its `with` block writes what is left, and prints findings.

    Attributes:
        interrupted_result: If a callback has raised after a step, what that step returned. With
            donated state on JAX, the weights are nowhere else.

    Example:

    >>> with ka.watch(model, ka.NaNGuard()) as watch:
    ...     isinstance(watch, ka.Watch)
    True
    """

    def __init__(
        self,
        model: keras.Model,
        callbacks: Sequence[ConsumerCallback],
        optimizers: Sequence[object],
    ) -> None:
        self.interrupted_result: Any = None
        self._model, self._optimizers, self._session = model, optimizers, session_of(model)
        self._subscriptions = self._subscribe(callbacks)
        self._wrapped: list[_Wrapped] = []
        self._batches: dict[str, int] = {}  # so far, in each pass that is under way
        self._first_step = self._session.clock.completed
        self._next_due = 0  # until then, training steps need no attention
        self._awaits_loss: tuple[Step, list[Subscription]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def step(
        self,
        function: Callable[Given, Returned],
        *,
        compile: Callable[[Function], Function] | None = None,
        phase: str = "train",
    ) -> Callable[Given, Returned]:
        """Returns a function to call in place of `function`. Each call is one step.

        Args:
            function: Your step function, not yet compiled. It calls the model, directly or
                through `stateless_call`, and may take and return anything.
            compile: `jax.jit`, `tf.function`, `torch.compile`, or a partial of one. Steps that
                are not due run `compile(function)` untouched.
            phase: "train", "validation", "test" or "predict". A pass in one of the last three
                lasts until the next training step.

        Example:

        >>> with ka.watch(model, ka.ActivationMonitor()) as watch:
        ...     predictions = watch.step(model, phase="validation")(x)
        >>> ka.load("logs").phases
        ['validation']
        """
        if not callable(function) or current.SecondFunction.is_compiled(function):
            fix = "Take the decorator off, and pass it as `compile=`."
            raise bad_argument("function", "a function that is not compiled yet", function, fix)
        if any(function is other for other in _compiling_steps):
            fix = "For one step on two models, watch a `keras.Model` that holds both."
            raise bad_argument("function", "no compiled step of another watch", function, fix)
        if compile is not None and not callable(compile):
            fix = "For example compile=jax.jit, without calling it."
            raise bad_argument("compile", "a function that compiles, or None", compile, fix)
        if phase not in PHASES:
            raise bad_argument("phase", f"one of {list(PHASES)}", phase, 'The default is "train".')
        mode, is_compiled = "test" if phase == "validation" else phase, compile is not None
        compile = compile or (lambda function: function)
        source = StepFunction(self._model, mode, function, compile, is_compiled, self._optimizers)
        self._wrapped.append(wrapped := _Wrapped(phase, source, compile(function)))
        plain, clock, is_training = wrapped.plain, self._session.clock, phase == "train"

        @functools.wraps(function, updated=())
        def step(*args: Given.args, **kwargs: Given.kwargs) -> Returned:
            if is_training and clock.completed < self._next_due and wrapped.was_called:
                result = plain(*args, **kwargs)
                clock.completed += 1
                return result
            return self._take(wrapped, args, kwargs)

        if is_compiled:
            _compiling_steps.add(step)
        return step

    def log(self, *, loss: Any) -> None:
        """Gives the latest step its loss, for the monitor to log and `NaNGuard` to check.

        Args:
            loss: A number or a tensor. It is read only on due steps.

        Example:

        >>> with ka.watch(model, guard := ka.NaNGuard()) as watch:
        ...     predictions = watch.step(model)(x)
        ...     watch.log(loss=keras.ops.mean(predictions))
        >>> print(guard.finding)
        None
        """
        latest, self._awaits_loss = self._awaits_loss, None
        if latest is not None:
            with contextlib.suppress(Exception):  # reading it will fail too, and say why
                loss = _snapshot(loss)
            self._session.give_loss(*latest, functools.cache(lambda: _to_numpy(loss)))

    def close(self) -> None:
        """Ends the watch, as leaving the `with` block does. Later steps run unwatched.

        Example:

        >>> watch = ka.watch(model, ka.ActivationMonitor())
        >>> predictions = watch.step(model)(x)
        >>> watch.close()
        """
        try:
            self.log(loss=None)
        finally:
            self._warn_of_unwatched_functions()
            subscriptions, self._subscriptions = self._subscriptions, []
            try:
                self._end_passes(subscriptions)
            finally:
                self._session.end(subscriptions, "train", ends_run=True)

    def _subscribe(self, callbacks: Sequence[ConsumerCallback]) -> list[Subscription]:
        if (refusal := current.refusal()) is not None:
            errors.warn(f"ka.watch: {refusal}")
            return []
        run = self._session.run(self._model, "train", object(), self._optimizers)
        run.is_own_loop, run.uses_compiled_loss, subscriptions = True, False, []
        for callback in callbacks:
            callback.set_model(self._model)
            subscriptions.append(subscription := callback.subscribe(self._model, run))
            for interval in filter(None, map(subscription.consumer.interval, PHASES)):
                if interval.in_epochs:
                    expected, fix = "in batches in `ka.watch`", "Only `fit` knows of epochs."
                    raise bad_argument("interval", expected, f"{interval.every}ep", fix)
            callback.start_clock(self._session.clock, next(iter(self._optimizers), None), run)
        return subscriptions

    def _take(self, wrapped: _Wrapped, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        if not wrapped.was_called and current.SecondFunction.is_compiling():
            raise ValueError(
                "Expected the result of `watch.step` to be called from plain Python. Received: a "
                "call while compiling. Pass the compiler as `watch.step(function, compile=...)`."
            )
        wrapped.was_called, self._next_due = True, 0
        self.log(loss=None)
        session, moment = self._session, self._begin_step(wrapped.phase)
        for subscription in self._subscriptions if moment.phase == "train" else ():
            session.call_roll(self._model, subscription, moment)
        session.issue_warnings()
        due = [subscription for subscription in self._subscriptions if subscription.is_due(moment)]
        wrapped.was_due |= bool(due)
        step = _OwnStep(moment, wrapped, args, kwargs)
        step.shows_whole_model = all(w.was_due for w in self._wrapped if w.phase == moment.phase)
        try:
            session.take(step, due)
        except BaseException:
            self.interrupted_result = step.hand_over()
            raise
        finally:
            self._awaits_loss = (step, due) if due else None
        consumers = [subscription.consumer for subscription in self._subscriptions]
        if moment.phase == "train" and not due:
            intervals = filter(None, (consumer.interval("train") for consumer in consumers))
            steps = (interval.next_step(moment.step + 1) for interval in intervals)
            self._next_due = min(steps, default=sys.maxsize)
        return step.hand_over()

    def _begin_step(self, phase: str) -> Moment:
        step = self._session.clock.completed
        if phase == "train":
            self._end_passes(self._subscriptions)
            return Moment(phase, None, step, step - self._first_step)
        index = self._batches[phase] = self._batches.get(phase, -1) + 1
        return Moment(phase, None, step, index)

    def _end_passes(self, subscriptions: Sequence[Subscription]) -> None:
        while self._batches:
            self._session.end(subscriptions, self._batches.popitem()[0], ends_run=False)

    def _warn_of_unwatched_functions(self) -> None:
        """Functions that take turns can keep step with the interval."""
        called = [w for w in self._wrapped if w.phase == "train" and w.was_called]
        missed = [getattr(w.source.function, "__name__", "?") for w in called if not w.was_due]
        for subscription in self._subscriptions if 0 < len(missed) < len(called) else ():
            subscription.troubles.say(
                "never due",
                f"no due step was a call of {', '.join(map(repr, missed))}, so nothing was "
                "captured there. Choose another `interval`, or give each model its own `ka.watch`.",
            )


class _OwnStep(Step):
    def __init__(
        self,
        moment: Moment,
        wrapped: _Wrapped,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        super().__init__(moment, wrapped.source.model, wrapped.captures)
        self._wrapped, self._args, self._kwargs = wrapped, args, kwargs
        self._result: object = None

    def run_plain(self) -> None:
        self._result = self._wrapped.plain(*self._args, **self._kwargs)

    def weight_samples(self, is_first: bool) -> dict[str, WeightSample]:
        if is_first or not current.tensors.is_given_weights:
            with contextlib.suppress(RuntimeError):  # an earlier step has donated them
                return super().weight_samples(is_first)
        return {}

    def hand_over(self) -> object:
        """The result. This object may live on, and must keep none of the user's tensors."""
        result, self._result, self._args, self._kwargs = self._result, None, (), {}
        return result

    def _function(self) -> StepFunction:
        return self._wrapped.source

    def _arguments(self) -> tuple[Sequence[object], Mapping[str, object]]:
        return self._args, self._kwargs

    def _keep(self, result: object) -> None:
        self._result = result


def _snapshot(loss: Any) -> Any:
    """The loss may be read several steps later, when the user has changed or donated it."""
    return current.tensors.snapshot(loss) if current.tensors.is_tensor(loss) else _to_numpy(loss)


def _to_numpy(loss: Any) -> np.ndarray | None:
    if loss is None:
        return None
    return np.array(
        current.tensors.to_numpy(loss) if current.tensors.is_tensor(loss) else loss, float
    )
