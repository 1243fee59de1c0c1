"""What a backend knows about its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_activations.backends.protocol.array_ops import ArrayOps
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.team import Team
from keras_activations.summaries.words import Words

Tensor: TypeAlias = Any  # the frameworks' tensors have no type in common
Read = Callable[[Words], Any]  # takes the next result


class Reduced(NamedTuple):
    words: Tensor  # a vector of int32, still on the device
    read: Read


class Kernel(ABC):
    """Code for one kind of accelerator. It gives None for what it leaves to the general code."""

    @abstractmethod
    def summarize(
        self, x: Tensor, needs: Needs, axis: int, mask: Tensor | None
    ) -> Reduced | None: ...

    @abstractmethod
    def count_nonfinite(self, x: Tensor) -> Reduced | None: ...


class Tensors(ArrayOps, ABC):
    """A framework's tensors: `ArrayOps`, and the ways in and out."""

    # Whether `keras.layers.RNN` calls its cell once more before the loop, for the shapes.
    probes_rnn_cell = True
    can_change_in_place = False
    # Whether a step gets the weights as arguments, so that the model's own may be out of date.
    is_given_weights = False
    kernel: Kernel | None = None

    @abstractmethod
    def is_tensor(self, x: object) -> bool: ...

    @abstractmethod
    def is_float(self, x: Tensor) -> bool: ...

    @abstractmethod
    def values(self, x: Tensor) -> Tensor | None:
        """The tensor's values, dense and cut off from gradients; None for a sparse one."""

    @abstractmethod
    def frozen(self, x: Tensor) -> Tensor:
        """`x` as a dense tensor that nothing later in the step can change."""

    @abstractmethod
    def host_view(self, x: Tensor) -> np.ndarray | None:
        """`x` without a copy, if it is computed already and lies in host memory."""

    @abstractmethod
    def to_numpy(self, x: Tensor) -> np.ndarray:
        """A copy of this process's rows of a computed tensor."""

    def snapshot(self, x: Tensor) -> Tensor | np.ndarray:
        """A copy of a computed tensor, without waiting for a device that runs ahead."""
        return self.to_numpy(x)

    def is_complex(self, x: Tensor) -> bool:
        return "complex" in self.dtype(x)

    def device(self, x: Tensor) -> Hashable:
        """Equal for tensors that can be joined into one."""
        return None

    def team(self) -> Team | None:
        """The framework's threads, if they keep the cores occupied between eager operations."""
        return None

    def version(self, x: Tensor) -> int:
        """Changes when the tensor is changed in place."""
        return 0

    def over_all_examples(self, function: Callable[..., Tensor], *arrays: Tensor) -> Tensor:
        """Inside a vectorized map: one call on the examples' arrays, joined on their first axis."""
        return function(*arrays)

    def both(self, mask: Tensor, other: Tensor) -> Tensor:
        """True where two masks of one rank are. `other` counts only if it has the same shape."""
        return mask & other if mask.shape == other.shape else mask
