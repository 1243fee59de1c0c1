"""What each backend provides. The base classes hold what the three have in common."""

import contextlib
import enum
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_activations.patching import patched
from keras_activations.summaries.array_ops import ArrayOps
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.reduce import Packing, reduce

# A label, and the arrays that were sent with it; None when they did not fit on their way out.
Parcel = tuple[Any, list[np.ndarray] | None]

ANY_NUMBER = 1 << 60

_LOOP_FUNCTIONS = {"scan", "while_loop", "fori_loop", "map", "map_fn", "vectorized_map"}
_FRAMEWORKS = ("keras.", "jax.", "tensorflow.")


class Place(enum.Enum):
    """Where the running code stands in relation to the step."""

    TOP = enum.auto()  # runs exactly once
    NESTED = enum.auto()  # traced once inside a loop, branch or remat; may run any number of times
    VECTORIZED = enum.auto()  # sees one example, and is run on all of them at once
    UNREACHABLE = enum.auto()  # nothing can leave from here


class Cargo(enum.Enum):
    """What is being sent to the host."""

    SUMMARY = enum.auto()  # a few numbers about the whole batch
    TENSOR = enum.auto()  # values that the host will summarize
    OWN_ROWS = enum.auto()  # values for the user; each process gets those of its own rows


class Surroundings(NamedTuple):
    """What the call stack says about a layer's call."""

    loop: object = None  # identifies the outermost framework loop around it
    replay: bool = False  # remat is repeating the forward pass
    discarded: bool = False  # the framework only wants the result's shape


class Tensors(ArrayOps, ABC):
    """A framework's tensors: `ArrayOps`, and the ways in and out."""

    # Whether `keras.layers.RNN` calls its cell once more before the loop, for the shapes.
    probes_rnn_cell = True

    @abstractmethod
    def is_tensor(self, x: Any) -> bool: ...

    @abstractmethod
    def is_float(self, x: Any) -> bool: ...

    @abstractmethod
    def values(self, x: Any) -> Any:
        """The tensor's values, dense and cut off from gradients; None for a sparse one."""

    @abstractmethod
    def frozen(self, x: Any) -> Any:
        """`x` as a dense tensor that nothing later in the step can change."""

    @abstractmethod
    def host_view(self, x: Any) -> np.ndarray | None:
        """`x` without a copy, if it is computed already and lies in host memory."""

    @abstractmethod
    def to_numpy(self, x: Any) -> np.ndarray:
        """A copy of this process's rows of a computed tensor."""

    @abstractmethod
    def tap(self, x: Any, receive: Callable[[Any], None]) -> Any:
        """What to use in place of `x` so that the backward pass shows `receive` its gradient."""

    @abstractmethod
    def on_cpu(self) -> bool:
        """Whether whole tensors can be read from the host for free."""

    def version(self, x: Any) -> int:
        """Changes when the tensor is changed in place."""
        return 0

    def reduce(self, x: Any, kept_rows: Any, needs: Needs) -> tuple[Any, Packing]:
        return reduce(self, x, kept_rows, needs)

    def count_nonfinite(self, x: Any) -> Any:
        return self.count(~self.xp.isfinite(x))

    def why_no_gradient(self, x: Any) -> str | None:
        """The reason to give if no gradient arrives at `x`, where it is not the obvious one."""
        return None

    def global_output_gradient(self, gradient: Any) -> Any:
        """As it would be for the loss over every process's rows."""
        return gradient

    def global_weight_gradient(self, gradient: Any) -> Any:
        """Summed over all replicas for the first of them; None for the others."""
        return gradient


class Channel(ABC):
    """Carries arrays to the host from anywhere in compiled code, as often as that code runs."""

    @abstractmethod
    def send(self, label: Any, arrays: Sequence[Any], cargo: Cargo, repeats: int | None) -> None:
        """`repeats`: how often this is expected to run between two drains."""

    @abstractmethod
    def expect(self, sends: int) -> None:
        """Forget what was sent, and keep at most this many more from each replica; at first 0."""

    @abstractmethod
    def drain(self) -> list[list[Parcel]]:
        """For each replica, what was sent since the last drain, in order."""


class Port(ABC):
    """The way out of one trace, or one eager run, of the step on one replica."""

    # Whether the step's Python is compiled too, so that it may do no more than take notes.
    needs_journal = False

    def __init__(self) -> None:
        self.step_frame: FrameType | None = None

    @abstractmethod
    def place(self) -> Place: ...

    @abstractmethod
    def send(self, label: Any, arrays: Sequence[Any], cargo: Cargo, repeats: int | None) -> None:
        """As `Channel.send`, but by a cheaper way wherever there is one."""

    def surroundings(self) -> Surroundings:
        loops = [frame for frame in self.framework_frames() if _is_loop(frame)]
        return Surroundings(loop=loops[-1] if loops else None)

    def framework_frames(self) -> Iterator[FrameType]:
        """From the caller out to the step. Eager code has no other sign of being in a loop."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.step_frame:
            if frame.f_globals.get("__name__", "").startswith(_FRAMEWORKS):
                yield frame
            frame = frame.f_back


def _is_loop(frame: FrameType) -> bool:
    return frame.f_code.co_name in _LOOP_FUNCTIONS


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


# (port, the step with its arguments bound, its data) -> (the step's result, the manifest)
Recording = Callable[[Port, Callable[[], Any], Any], tuple[Any, Any]]


class SecondStep(ABC):
    """A second step function for a model, made by Keras around a recorded step."""

    def __init__(self, call: StepCall, record: Recording, taps_gradients: bool) -> None:
        self.model, self.mode, self.record = call.model, call.mode, record
        self.taps_gradients = taps_gradients
        self.original = self.undecorated(self.model, f"{self.mode}_step")
        # Set once the user's code has been traced: a later failure may be ours.
        self.traced = False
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
    def run(self, call: Any, batch: Any) -> Callable[[], list[Shipment]]:
        """Run one batch and leave its result in `call`. Returns the way to fetch the exports."""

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


class Processes:
    """The processes that train one model together. This base is the single process."""

    def __init__(self, model: keras.Model) -> None:
        self.index = 0

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def gather(self, value: Any) -> list[Any]:
        """`value` from each process that sees rows of its own. All must call this together."""
        return [value]
