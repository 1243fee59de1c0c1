"""How a backend runs its step functions."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from keras_activations.backends.protocol.export import Parcel, Port
from keras_activations.patching import patched


class StepCall(ABC):
    """One call of a step function by Keras, taken apart into its batches."""

    def __init__(self, model: keras.Model, mode: str, args: tuple[Any, ...]) -> None:
        self.model, self.mode, self.args = model, mode, args
        self.results: list[Any] = []

    @abstractmethod
    def batches(self) -> Iterator[Any]: ...

    @abstractmethod
    def run_plain(self, function: Callable[..., Any], batch: Any) -> None:
        """Run one batch through Keras' own function, and keep the result."""

    @abstractmethod
    def run_whole(self, function: Callable[..., Any]) -> tuple[Any, int] | None:
        """Call Keras' function as Keras would: its result, and how many batches it ran.

        None, with nothing run, where that number could not be known.
        """

    def result(self) -> Any:
        """What Keras' own function would have returned."""
        if not self.results:
            raise StopIteration
        if self.mode != "predict" or len(self.results) == 1:
            return self.results[-1]
        return keras.tree.map_structure(_concatenate, *self.results)

    @staticmethod
    def forward_step(model: keras.Model, training: bool) -> Callable[..., Any]:
        """A `predict_step` that runs the model in the given mode and predicts nothing."""

        def step(data: Any) -> Any:
            model(keras.utils.unpack_x_y_sample_weight(data)[0], training=training)
            return keras.ops.zeros((1,))

        return step

    @staticmethod
    def random_state_kept() -> contextlib.AbstractContextManager[Any]:
        """Undoes draws from a global generator of the framework's that Keras layers use."""
        return contextlib.nullcontext()

    def model_in_use(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the model's variables can be read and assigned."""
        return contextlib.nullcontext()

    def build(self, x: Any) -> None:  # noqa: B027
        """Build the model for such inputs, where Keras has not tried to before the first step."""

    def abandon(self) -> None:  # noqa: B027
        """An exception is about to leave the step function."""

    def snapshot(self) -> Any:
        """A copy of everything that a step changes."""
        variables = [*self.model.variables, *self.model.metrics_variables]
        for optimizer in optimizers_of(self.model):
            variables += optimizer.variables
        return [(variable, self._copy(variable.value)) for variable in variables]

    def restore(self, snapshot: Any) -> None:
        for variable, value in snapshot:
            variable.assign(value)

    def _copy(self, value: Any) -> Any:
        return keras.ops.copy(keras.ops.stop_gradient(value))


def _concatenate(*parts: Any) -> Any:
    return None if parts[0] is None else keras.ops.concatenate(parts)


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """The compiled optimizer, and any that a custom `train_step` keeps as attributes."""
    found = {}
    for value in list(vars(model).values()):
        members = value.values() if isinstance(value, dict) else value
        for member in members if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(member, keras.Optimizer):
                found[id(member)] = member
    return list(found.values())


def scales_loss(model: keras.Model) -> bool:
    """Such a model's gradients overflow now and then by design, and the update is skipped."""
    return any(isinstance(o, keras.optimizers.LossScaleOptimizer) for o in optimizers_of(model))


class Shipment(NamedTuple):
    """What one replica exported in one step."""

    manifest: Any
    parcels: list[Parcel]


Fetch = Callable[[], list[Shipment]]
# (port, the step with its arguments bound, its data) -> (the step's result, the manifest)
Recording = Callable[[Port, Callable[[], Any], Any], tuple[Any, Any]]


class SecondStep(ABC):
    """A second step function for a model, made by Keras around a recorded step."""

    def __init__(self, call: StepCall, record: Recording, taps_gradients: bool) -> None:
        self.model, self.mode, self.record = call.model, call.mode, record
        self.taps_gradients = taps_gradients
        self.original = self.undecorated(self.model, f"{self.mode}_step")
        # How watched steps differ from Keras' own, in the rare case that they do.
        self.caveat: str | None = None
        self.step = self.make_step()
        with call.model_in_use():
            self.function = self._make_function()

    @staticmethod
    def undecorated(owner: Any, name: str) -> Any:
        """The method without any compiling that the user put on it."""
        return getattr(owner, name)

    @abstractmethod
    def make_step(self) -> Callable[..., Any]:
        """What stands in for the model's `train_step`, `test_step` or `predict_step`."""

    @abstractmethod
    def run(self, call: Any, batch: Any) -> Fetch:
        """Run one batch and leave its result in `call`. Returns the way to fetch the exports."""

    def set_aside(self, fetch: Fetch) -> int | None:
        """Make `fetch` of the latest run safe to call on another thread, during the next step.

        Returns the bytes that it holds until then, or None where this cannot be done.
        """
        return None

    def can_retry(self, call: Any, error: Exception) -> bool:
        """Whether the failed step left no mark, so that Keras' function may take the batch."""
        return False

    @property
    def compiled(self) -> bool:
        return bool(self.model.jit_compile) and not self.model.run_eagerly

    def step_in_place(self) -> contextlib.AbstractContextManager[None]:
        """Some of Keras' functions look the step up when they are traced, not when made."""
        return patched([(self.model, f"{self.mode}_step", self.step)])

    def _make_function(self) -> Callable[..., Any]:
        name = f"{self.mode}_function"
        temporary = [(self.model, name, None), (self.model, "steps_per_execution", 1)]
        with patched(temporary), self.step_in_place():
            getattr(self.model, f"make_{name}")(force=True)
            return getattr(self.model, name)
