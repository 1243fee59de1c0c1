"""Single passes that the compiler vectorizes by itself."""

import numba
import numpy as np
from numba import float32, int64

from keras_activations.summaries.fast.compiling import VALUES, Array, kernel, loop


@loop
def value_range(x: Array) -> tuple[float, float]:
    """One end is not finite if any value is not. Floats order as their bits do, sign aside."""
    bits = x.view(np.int32)
    low, high = np.int32(0x7FFFFFFF), np.int32(-0x80000000)
    for at in range(len(bits)):
        key = np.int32(bits[at] ^ ((bits[at] >> 31) & 0x7FFFFFFF))
        low, high = min(low, key), max(high, key)
    ends = np.array([low, high], np.int32)
    for at in range(2):
        ends[at] ^= (ends[at] >> 31) & 0x7FFFFFFF
    return ends.view(np.float32)[0], ends.view(np.float32)[1]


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
def unit_magnitude(x: Array, units: int) -> Array:
    tile = np.zeros(_tile_length(units))
    for start in range(0, len(x), len(tile)):
        part = x[start : start + len(tile)]
        for at in range(len(part)):
            tile[at] += abs(part[at])
    sums = np.zeros(units)
    for at in range(len(tile)):
        sums[at % units] += tile[at]
    return sums


@kernel(VALUES, float32, float32)
def count_beyond(x: Array, below: float, above: float) -> int:
    count = 0
    for at in range(len(x)):
        count += (x[at] <= below) | (x[at] >= above)
    return count
