"""The few array operations that summaries are written in.

This class runs them in NumPy. Each backend subclasses it, so that one piece of code makes the
same summary on the host and inside a compiled step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class ArrayOps:
    # With NumPy's abs, concatenate, floor, isfinite, maximum, minimum, not_equal, sign, sqrt, stack
    # and where.
    xp: Any = np
    # Whether counts have 64 bits. If not, a large tensor is taken in pieces.
    wide = False
    # Whether each operation runs as it is called.
    is_eager = True

    @property
    def integer(self) -> str:
        """The dtype for tensors of flags and indices."""
        return "int32"

    def dtype(self, x: Any) -> str:
        return "float32" if x.dtype == np.float32 else str(x.dtype)  # str() takes microseconds

    def shape(self, x: Any) -> Sequence[Any]:
        return x.shape

    def cast(self, x: Any, dtype: str) -> Any:
        return self.xp.asarray(x).astype(dtype, copy=False)

    def constant(self, value: Any, like: Any) -> Any:
        """`value` with the dtype, and on the device, of `like`."""
        return self.xp.asarray(value, like.dtype)

    def full(self, length: Any, count: Any) -> Any:
        """A vector of integers."""
        return self.xp.full((length,), count, self.integer)

    def knowing_if_finite(self, x: Any, function: Callable[[bool], Any]) -> Any:
        """`function(True)` if every value is finite and finding that out pays, else with False.

        It pays where each operation is a pass over memory, and asking stalls no device.
        """
        return function(bool(np.isfinite(x.sum())))

    def if_any_is_negative(self, low: Any, function: Callable[[Any], Any], x: Any) -> Any:
        """`function(x)`, which may be left out where `low` is not negative and asking pays."""
        return function(x)

    def reshape(self, x: Any, shape: Sequence[Any]) -> Any:
        return x.reshape(shape)

    def move_to_end(self, x: Any, axis: int) -> Any:
        return self.xp.moveaxis(x, axis, -1)

    def with_fixed_sizes(self, x: Any, mask: Any) -> tuple[Any, Any]:
        """Where the compiler needs it, `x` with padding on its leading axes, which is masked."""
        return x, mask

    def row_mask(self, mask: Any, x: Any) -> Any:
        """A mask over the leading axes of `x`, as one boolean for each row of `x`."""
        mask = self.reshape(mask, (*mask.shape, *[1] * (x.ndim - 1 - mask.ndim)))
        return self.reshape(self.xp.broadcast_to(mask, x.shape[:-1]), (-1,))

    def sum(self, x: Any, axis: int | None = None) -> Any:
        # NumPy adds down a column one by one, which drifts in float32.
        wide = axis == 0 and x.dtype == np.float32 and self.xp is np
        return x.sum(axis, dtype="float64").astype(x.dtype) if wide else x.sum(axis)

    def max(self, x: Any, axis: int | None = None) -> Any:
        return x.max(axis, initial=-np.inf)

    def min(self, x: Any, axis: int | None = None) -> Any:
        return x.min(axis, initial=np.inf)

    def count(self, flags: Any, axis: int | None = None) -> Any:
        return self.sum(self.cast(flags, self.integer), axis)

    def shift(self, x: Any, bits: Any) -> Any:
        return x >> bits

    def shift_in_place(self, x: Any, bits: Any) -> Any:
        """`x >> bits`. May overwrite `x`: an eager pass costs most where it needs new memory."""
        x >>= bits
        return x

    def power_of_two(self, exponent: Any) -> Any:
        """Exactly `2 ** exponent`, for whole floats that give a normal number."""
        dtype = self.dtype(exponent)
        key, bias, shift = ("int32", 127, 23) if dtype == "float32" else ("int64", 1023, 52)
        whole = self.cast(exponent, self.integer if key == "int32" else key)
        return self.bitcast(self.cast((whole + bias) * (1 << shift), key), dtype)

    def bincount(self, indices: Any, length: int) -> Any:
        """How often each of `range(length)` occurs; no index lies outside it."""
        return np.bincount(indices.ravel(), minlength=length)

    def bitcast(self, x: Any, dtype: str) -> Any:
        return self.xp.asarray(x).view(dtype)

    def words(self, x: Any) -> Any:
        """The bits of `x` as a vector of int32."""
        return self.reshape(self.bitcast(self.reshape(x, (-1,)), "int32"), (-1,))

    def arange(self, length: int, like: Any) -> Any:
        return self.xp.arange(length, dtype=like.dtype)

    def cumsum(self, x: Any) -> Any:
        """Along the last axis, like the next two. Only under XLA can `x` have another."""
        return self.xp.cumsum(x, -1, dtype=x.dtype)

    def take(self, x: Any, indices: Any) -> Any:
        """A matrix of indices has a row for each of `x`."""
        return x[..., indices] if indices.ndim < 2 else self.xp.take_along_axis(x, indices, -1)

    def largest(self, x: Any, count: int) -> Any:
        """The indices of that many of the largest values, in any order."""
        return np.argpartition(-x, count)[:count]

    def stack(self, numbers: Sequence[Any]) -> Any:
        return self.xp.stack(numbers)

    def concatenate(self, vectors: Sequence[Any]) -> Any:
        return self.xp.concatenate(vectors)

    def call(self, function: Callable[[Any], Any], x: Any) -> Any:
        """Apply a user's `keras.ops` function."""
        import keras  # only a Keras callback can bring such a function

        return keras.ops.convert_to_numpy(function(keras.ops.convert_to_tensor(x)))


class Arithmetic:
    """Small formulas, in the precision that a tensor of some dtype is summarized in."""

    def __init__(self, ops: ArrayOps, dtype: str) -> None:
        self.ops, self.xp = ops, ops.xp
        self.dtype, self.key = ("float64", "int64") if dtype == "float64" else ("float32", "int32")

    def where(self, condition: Any, x: Any, otherwise: float) -> Any:
        return self.xp.where(condition, x, self.ops.constant(otherwise, x))

    def clip(self, x: Any, low: float, high: float) -> Any:
        low, high = self.ops.constant(low, x), self.ops.constant(high, x)
        return self.xp.minimum(self.xp.maximum(x, low), high)

    def as_float(self, count: Any) -> Any:
        return self.ops.cast(count, self.dtype)

    def floor_log2(self, x: Any) -> Any:
        """Of a size, as a float. Kept to where the power of two and its inverse are normal."""
        kind, ops = np.finfo(self.dtype), self.ops
        bits = ops.cast(ops.bitcast(x, self.key), ops.integer if kind.bits == 32 else self.key)
        exponent = self.as_float(ops.shift(bits, ops.constant(kind.nmant, bits))) - (
            kind.maxexp - 1
        )
        return self.clip(exponent, kind.minexp, -kind.minexp)
