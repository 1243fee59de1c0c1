"""What all of our callbacks share: knowing the phase and the step."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from keras_activations import errors
from keras_activations.backends import keras_private
from keras_activations.capture.clock import Clock, clock_of
from keras_activations.capture.interval import Moment

_MODES = ("train", "test", "predict")


@dataclass(eq=False)
class Run:
    """One call of `fit`, `evaluate` or `predict`, or one validation pass inside `fit`."""

    mode: str  # which of Keras' step functions runs
    phase: str
    clock: Clock
    params: object  # Keras makes one dict for each call, and gives it to every callback
    epoch: int | None = None
    subscription: Any = None
    is_off: bool = False  # another process lacks this callback, or set it up otherwise
    has_called_roll: bool = False
    state: Any = None  # the callback's own

    def moment(self, index: int) -> Moment:
        step = self.clock.epoch_start + index if self.phase == "train" else self.clock.completed
        return Moment(self.phase, self.epoch, step, index)


class PhasedCallback(keras.callbacks.Callback):
    """Subclasses implement `_begin`, `_before_batch`, `_after_batch` and `_end`.

    Keras' own hooks stay free for users' subclasses, which rarely call `super()` in them.
    """

    def __init__(self, initial_step: int | None) -> None:
        super().__init__()
        if initial_step is not None:
            fix = "Leave it out to go on from the model's own count."
            initial_step = errors.whole_number("initial_step", initial_step, 0, fix)
        self._initial_step = initial_step
        self._started_on: set[object] = set()
        self._runs: dict[str, Run] = {}
        self._has_new_params = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, (ours, arguments) in _HOOKS.items():
            setattr(cls, name, _with_ours_first(getattr(cls, name), name, ours, arguments))

    @property
    def _model(self) -> Any:
        """Held weakly, so that a callback in a notebook does not keep a model alive."""
        return self._model_reference and self._model_reference()

    @_model.setter
    def _model(self, model: Any) -> None:
        self._model_reference = None if model is None else weakref.ref(model)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts afresh: what belongs to a running `fit` cannot be pickled."""
        return {**vars(self), "_model_reference": None, "_runs": {}}

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        # Keras does this for every call, except the `evaluate` inside `fit`.
        self._has_new_params = True

    def _begin(self, run: Run) -> None: ...

    def _before_batch(self, run: Run, index: int) -> None: ...

    def _after_batch(self, run: Run) -> None:
        """On JAX and PyTorch this may run late and on another thread."""

    def _end(self, run: Run) -> None: ...

    def _end_epoch(self, run: Run) -> None:
        """The epoch's training batches are over. Called again after a validation pass."""

    def _on_begin(self, mode: str) -> None:
        training = self._runs.get("train")
        is_new_call, self._has_new_params = self._has_new_params, False
        if mode == "test" and training is not None and not is_new_call:
            keras_private.await_batch_end_hooks()  # they count the steps
            self._end_epoch(training)
            run = Run(mode, "validation", training.clock, training.params, training.epoch)
        else:
            run = Run(mode, mode, clock_of(self._model), self.params)
        self._runs[mode] = run
        if run.phase in ("test", "predict"):
            self._set_clock(run)
        self._begin(run)

    def _set_clock(self, run: Run) -> None:
        run.clock.catch_up(self._model)
        if self._initial_step is not None and run.clock.model_token not in self._started_on:
            run.clock.set(self._model, self._initial_step, run.params)
            self._started_on.add(run.clock.model_token)

    def _on_epoch_begin(self, epoch: int) -> None:
        if (run := self._runs.get("train")) is not None:
            if run.epoch is None:  # not earlier: `BackupAndRestore` loads in `on_train_begin`
                self._set_clock(run)
            run.epoch, run.clock.epoch_start = epoch, run.clock.completed

    def _on_epoch_end(self, epoch: int) -> None:
        if (run := self._runs.get("train")) is not None:
            self._end_epoch(run)

    def _on_batch_begin(self, mode: str, index: int) -> None:
        if (run := self._runs.get(mode)) is not None:
            self._before_batch(run, index)

    def _on_batch_end(self, mode: str, index: int) -> None:
        if (run := self._runs.get(mode)) is not None:
            if mode == "train" and self._model.steps_per_execution == 1:
                run.clock.reach(run.clock.epoch_start + index + 1)
            self._after_batch(run)

    def _on_end(self, mode: str) -> None:
        if (run := self._runs.pop(mode, None)) is not None:
            self._end(run)


# Keras' hook -> our method, and the arguments that it gets ahead of the epoch or batch number.
_HOOKS: dict[str, tuple[str, tuple[str, ...]]] = {
    "on_epoch_begin": ("_on_epoch_begin", ()),
    "on_epoch_end": ("_on_epoch_end", ()),
    **{
        f"on_{mode}_{event}": (f"_on_{event}", (mode,))
        for mode in _MODES
        for event in ("begin", "end", "batch_begin", "batch_end")
    },
}


def _with_ours_first(
    hook: Callable[..., Any], name: str, ours: str, arguments: tuple[str, ...]
) -> Callable[..., Any]:
    hook = getattr(hook, "without_ours", hook)
    number = "epoch" if "epoch" in name else "batch" if "batch" in name else None

    # This also copies Keras' mark of a hook left as it was, which keeps dispatch asynchronous.
    @functools.wraps(hook)
    def combined(self: PhasedCallback, *args: Any, **kwargs: Any) -> Any:
        if getattr(type(self), name) is combined:  # and not again for `super()`
            given = () if number is None else args[:1] or (kwargs[number],)
            getattr(self, ours)(*arguments, *given)
        return hook(self, *args, **kwargs)

    combined.without_ours = hook  # type: ignore[attr-defined]
    return combined
