"""A framework's own modules and optimizers, where Keras can work with them."""

import contextlib
from collections.abc import Callable, Sequence

import keras

from keras_activations.backends.protocol.tensors import Tensor

Restore = Callable[[], None]
Values = Callable[[], Sequence[Tensor]]  # of the weights that are being updated
# (the weights, their values, the learning rate) -> what to call with their values afterwards
OnUpdate = Callable[[Sequence[object], Values, Callable[[], Tensor]], Callable[[Values], None]]


class Native:
    """This base is a framework that has none."""

    module_types: tuple[type, ...] = ()

    def children(self, layer: object) -> list[tuple[str, object]]:
        """The named modules inside a module, or inside the layer that wraps one."""
        return []

    def parameters(self, module: object, recurse: bool) -> dict[str, Tensor]:
        return {}

    def is_built_in(self, layer: object) -> bool:
        """Whether it is, or wraps, one of the framework's ready-made computations."""
        return False

    def is_framework_code(self, method: object) -> bool:
        return False

    def compile_only_within_callers(self, function: Callable[..., object]) -> None:
        """A graph that began with this wrapper could take in what the plain step runs eagerly."""

    def only_holds(self, layer: object) -> bool:
        """Whether it is a list or dict of modules, which is never called itself."""
        return False

    def unit_axis(self, layer: object) -> int | None:
        """1 for channels first, -1 for the last axis, None where the module does not say."""
        return None

    def activation(self, layer: object) -> str | None:
        return None

    def save_state(self, model: keras.Model) -> Restore:
        """Copies what a step changes besides Keras' variables: buffers and random generators."""
        return lambda: None

    def is_optimizer(self, value: object) -> bool:
        return False

    def watching(
        self,
        optimizers: Sequence[object],
        on_gradients: Callable[[Sequence[Tensor], Sequence[Tensor], bool], None],
        on_scale: Callable[[Tensor], None],
        on_update: OnUpdate,
    ) -> contextlib.AbstractContextManager[object]:
        """Inside, tell of gradients (with their weights, and whether scaled), scales "
        "and updates."""
        return contextlib.nullcontext()
