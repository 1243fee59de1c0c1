"""The fine cells that values are counted in. A histogram's buckets are made of them afterwards.

A float's key is its bits without the sign, negated if the float is negative. Keys order as the
floats do, and a value's cell is its key without the lowest `shift` bits. So a cell's width grows
with its magnitude, no outlier can widen it, and its ends are exact.
"""

import math
from typing import NamedTuple

import numpy as np

_FEWEST_BITS, _MOST_BITS = 2, 11


class Table(NamedTuple):
    """Room to count every cell of a dtype. A cell's place is its number modulo `length`."""

    bins: int
    key: str  # the dtype of keys
    length: int
    widest_shift: int
    per_octave: int  # cells from one power of two to the next, at the widest shift

    @property
    def enough(self) -> int:
        """A range with fewer cells than this is narrow, and takes a smaller shift."""
        return 16 * self.per_octave


def table_for(dtype: str, bins: int) -> Table:
    """Its cells are no wider than even buckets from zero would be: 3.1% at most, for 64 bins."""
    size, mantissa = (32, 23) if dtype == "float32" else (64, 52)
    bits = min(max((bins - 1).bit_length() - 1, _FEWEST_BITS), _MOST_BITS)
    return Table(bins, f"int{size}", 1 << (size - mantissa + bits), mantissa - bits, 1 << bits)


# Numba compiles the next three as well.
def key(value: float) -> int:
    """Of a float32."""
    bits = int(np.int64(np.float32(value).view(np.int32)))
    return -(bits & 0x7FFFFFFF) if bits < 0 else bits


def shift_for(low: int, high: int, widest_shift: int, enough: int) -> int:
    """For the keys of a range's ends. It only grows with the range."""
    shift = widest_shift
    while shift and (high - low) >> (shift - 1) < enough:
        shift -= 1
    return shift


def float32_values(keys: np.ndarray) -> np.ndarray:
    """In float64, and not by a cast, which some threads are set to flush to zero."""
    size = np.abs(keys)
    normal = ((size << 29) + ((1023 - 127) << 52)).view(np.float64)
    return np.where(size < 1 << 23, size * 2.0**-149, normal) * np.sign(keys)


def float32_value(key: int) -> float:
    exponent, fraction = divmod(abs(key), 1 << 23)
    size = math.ldexp(fraction + (bool(exponent) << 23), max(exponent, 1) - 150)
    return math.copysign(math.inf if exponent == 255 else size, key)


def values(keys: np.ndarray, table: Table) -> np.ndarray:
    if table.key == "int32":
        return float32_values(keys)
    return np.abs(keys).view(np.float64) * np.sign(keys)
