"""PyTorch's tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist

from keras_activations.backends import protocol
from keras_activations.backends.torch.processes import data_parallel_size
from keras_activations.summaries.team import ALONE, Team, openmp_entry

_OPENMP = openmp_entry(torch._C.__file__) if torch.backends.openmp.is_available() else 0


class Tensors(protocol.Tensors):
    xp = torch
    can_change_in_place = True

    def dtype(self, x: Any) -> str:
        return str(x.dtype).removeprefix("torch.")

    def cast(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(torch, dtype))

    def constant(self, value: Any, like: Any) -> Any:
        return torch.full((), value, dtype=like.dtype, device=like.device)

    def sum(self, x: Any, axis: int | None = None) -> Any:
        return x.sum(axis, dtype=x.dtype)

    def max(self, x: Any, axis: int | None = None) -> Any:
        return _extreme(torch.amax, x, axis, -math.inf)

    def min(self, x: Any, axis: int | None = None) -> Any:
        return _extreme(torch.amin, x, axis, math.inf)

    def floor_in_place(self, x: Any) -> Any:
        return x.floor_()

    def bincount(self, indices: Any, length: int) -> Any:
        flat = indices.reshape(-1)
        if flat.is_cpu:
            return torch.bincount(flat, minlength=length)
        # On an accelerator `bincount` waits for the device, to learn the largest index.
        counts = torch.zeros(length, dtype=flat.dtype, device=flat.device)
        return counts.index_add_(0, flat, torch.ones_like(flat))

    def bitcast(self, x: Any, dtype: str) -> Any:
        return x.contiguous().view(getattr(torch, dtype))

    def concatenate(self, vectors: Sequence[Any]) -> Any:
        return torch.cat(list(vectors))

    def call(self, function: Callable[[Any], Any], x: Any) -> Any:
        return function(x)

    def full(self, length: Any, count: Any) -> Any:
        return torch.full((length,), count, dtype=torch.int32, device="cpu")

    def knowing_if_finite(self, x: Any, function: Callable[[bool], Any]) -> Any:
        return function(x.is_cpu and math.isfinite(x.sum().item()))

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

    def team(self) -> Team:
        return Team(_OPENMP, torch.get_num_threads()) if _OPENMP else ALONE

    def version(self, x: Any) -> int:
        return 0 if x.is_inference() else int(x._version)

    def host_view(self, x: Any) -> np.ndarray | None:
        return view(x) if x.is_cpu else None

    def to_numpy(self, x: Any) -> np.ndarray:
        return view(self.frozen(x))

    def tap(self, x: Any, mask: Any, receive: Callable[[Any, Any], None]) -> Any:
        # A hook on a leaf, such as a weight handed on unchanged, would outlive the step.
        if x.requires_grad and not x.is_leaf:
            x.register_hook(lambda gradient: None if gradient is None else receive(gradient, mask))
        return x

    def on_cpu(self) -> bool:
        return bool(keras.ops.zeros(()).is_cpu)

    def global_output_gradient(self, gradient: Any) -> Any:
        # Each process differentiates the mean over its own rows only.
        size = data_parallel_size()
        return gradient if size == 1 else gradient / size

    def is_first_replica(self) -> bool:
        return data_parallel_size() == 1 or dist.get_rank() == 0


def view(x: Any) -> np.ndarray:
    x = x.cpu()
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return x.numpy()


def _extreme(reduce: Any, x: Any, axis: int | None, of_nothing: float) -> Any:
    if x.numel() == 0:
        return x.sum(axis) + of_nothing
    return reduce(x, () if axis is None else axis)
