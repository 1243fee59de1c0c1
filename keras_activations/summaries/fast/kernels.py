"""Single passes that the compiler vectorizes by itself."""

import numba
import numpy as np
from numba import float32, int64

from keras_activations.summaries.fast.compiling import VALUES, Array, kernel, loop


@loop
def value_range(x: Array) -> tuple[np.float32, np.float32]:
    """One end is not finite if any value is not.

    Unsigned, the bits order positive floats by their size, and after them the negative ones.
    """
    bits = x.view(np.uint32)
    first = last = bits[0]
    positive = np.int32(-1)
    for at in range(len(bits)):
        first, last = min(first, bits[at]), max(last, bits[at])
        positive = max(positive, np.int32(bits[at]))
    low = last if np.int32(last) < 0 else first
    high = np.uint32(positive) if positive >= 0 else first
    return np.uint32(low).view(np.float32), np.uint32(high).view(np.float32)


@numba.njit(inline="always")
def _tile_length(units: int) -> int:
    """Short rows are taken several at a time, to give the vectorizer a long loop."""
    return units * max(1, 512 // units)


@loop
def new_tile(units: int) -> Array:
    return np.zeros(_tile_length(units), np.int32)


@loop
def add_nonzero(x: Array, tile: Array) -> None:
    for start in range(0, len(x), len(tile)):
        part = x[start : start + len(tile)]
        for at in range(len(part)):
            tile[at] += np.int32(part[at] != 0)


@loop
def add_by_unit(tile: Array, counts: Array) -> None:
    for start in range(0, len(tile), len(counts)):
        for at in range(len(counts)):
            counts[at] += tile[start + at]


@kernel(VALUES, int64)
def by_unit(x: Array, units: int) -> tuple[Array, Array, Array]:
    """Each unit's sum of magnitudes, minimum and maximum."""
    length = min(_tile_length(units), len(x))
    sums, lows, highs = np.zeros(length), x[:length].copy(), x[:length].copy()
    for start in range(0, len(x), length):
        part = x[start : start + length]
        for at in range(len(part)):
            sums[at] += abs(part[at])
            lows[at] = part[at] if part[at] < lows[at] else lows[at]
            highs[at] = part[at] if part[at] > highs[at] else highs[at]
    found = np.empty((3, units))
    for unit in range(units):
        total, low, high = 0.0, lows[unit], highs[unit]
        for at in range(unit, length, units):
            total, low, high = total + sums[at], min(low, lows[at]), max(high, highs[at])
        found[0, unit], found[1, unit], found[2, unit] = total, low, high
    return found[0], found[1], found[2]


@kernel(VALUES, float32, float32)
def count_beyond(x: Array, below: float, above: float) -> int:
    count = 0
    for at in range(len(x)):
        count += (x[at] <= below) | (x[at] >= above)
    return count
