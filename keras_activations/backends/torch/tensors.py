"""PyTorch's tensors."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
import torch

from keras_activations.backends import protocol
from keras_activations.backends.torch import private
from keras_activations.backends.torch.array_ops import ArrayOps
from keras_activations.backends.torch.kernel.devices import KERNEL
from keras_activations.backends.torch.passes import Passes
from keras_activations.summaries.team import ALONE, Team, openmp_entry

_OPENMP = openmp_entry(private.library()) if torch.backends.openmp.is_available() else 0
_PASSES = Passes()


class Tensors(ArrayOps, protocol.Tensors):
    can_change_in_place = True
    kernel = KERNEL

    def is_tensor(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor)

    def is_float(self, x: Any) -> bool:
        return bool(x.is_floating_point())

    def values(self, x: Any) -> Any:
        if x.layout != torch.strided:
            return None
        return x.detach().full_tensor() if hasattr(x, "full_tensor") else x.detach()

    def frozen(self, x: Any) -> Any:
        values = self.values(x)
        return x.detach().to_dense() if values is None else values.clone()

    def device(self, x: Any) -> Any:
        return x.device

    def team(self) -> Team:
        return _team(torch.get_num_threads())

    def version(self, x: Any) -> int:
        return private.version(x)

    def host_view(self, x: Any) -> np.ndarray | None:
        return view(x) if x.is_cpu else None

    def to_numpy(self, x: Any) -> np.ndarray:
        return view(self.frozen(x))

    def snapshot(self, x: Any) -> Any:
        return self.frozen(x)


@functools.cache
def _team(threads: int) -> Team:
    return Team(_OPENMP, threads if _OPENMP else 1, _PASSES) if threads > 1 else ALONE


def view(x: Any) -> np.ndarray:
    x = x if x.is_cpu else x.cpu()
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return x.numpy()
