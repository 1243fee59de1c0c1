"""The operations that summaries are written in, in PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from keras_activations.backends import protocol


class ArrayOps(protocol.ArrayOps):
    xp = torch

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

    def arange(self, length: int, like: Any) -> Any:
        return torch.arange(length, dtype=like.dtype, device=like.device)

    def take(self, x: Any, indices: Any) -> Any:
        return x.index_select(0, indices)

    def largest(self, x: Any, count: int) -> Any:
        return x.topk(count, sorted=False).indices

    def words(self, x: Any) -> Any:
        return x.reshape(-1).view(torch.int32)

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

    def on_cpu(self) -> bool:
        return bool(keras.ops.zeros(()).is_cpu)


def _extreme(reduce: Any, x: Any, axis: int | None, of_nothing: float) -> Any:
    if x.numel() == 0:
        return x.sum(axis) + of_nothing
    return reduce(x, () if axis is None else axis)
