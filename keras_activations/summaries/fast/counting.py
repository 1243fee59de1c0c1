"""Values counted into a `cells.Table`, which is followed by counters for zeros."""

import numpy as np
from numba import int32, uint64
from numba.extending import register_jitable

from keras_activations.summaries import cells
from keras_activations.summaries.fast import lanes, places
from keras_activations.summaries.fast.compiling import Array, aligned, loop
from keras_activations.summaries.fast.places import WIDTH

for function in (cells.key, cells.shift_for, cells.float32_values):
    register_jitable(function)

# Half of a ReLU's values would wait their turn at one counter.
ZERO_COUNTERS = WIDTH
_AHEAD = 4 * WIDTH  # how far finding places runs ahead of counting


@loop
def add(x: Array, shift: int, table: Array, ahead: int) -> None:
    """Meanwhile, it fetches the values that lie `ahead` places further on."""
    length, whole = len(table) - ZERO_COUNTERS, len(x) - len(x) % WIDTH
    ring = aligned(2 * _AHEAD, np.uint32)
    values, found, counters = x.ctypes.data, ring.ctypes.data, table.ctypes.data
    for at in range(0, whole + _AHEAD, WIDTH):
        if at < whole:
            lanes.prefetch(values, at + ahead)
            places.find(values, at, int32(shift), int32(length), found, at & (2 * _AHEAD - 1))
        if at >= _AHEAD:
            places.count(found, (at - _AHEAD) & (2 * _AHEAD - 1), counters)
    ring[0] = 0  # Numba frees an array after its last use, and knows nothing of its address
    for at in range(whole, len(x)):
        table[uint64(cells.key(x[at]) >> shift & (length - 1))] += 1
    for at in range(length, len(table)):
        table[0] += table[at]
        table[at] = 0


@loop
def move(table: Array, low: int, high: int, shift: int, target: Array, wider_shift: int) -> None:
    """The counts of the keys from `low` to `high` go to `target`, which may be the same table."""
    wrap, first = len(table) - ZERO_COUNTERS - 1, low >> shift
    counts = np.empty((high >> shift) - first + 1, np.uint32)
    for at in range(len(counts)):
        place = uint64((first + at) & wrap)
        counts[at], table[place] = table[place], 0
    for at in range(len(counts)):
        target[uint64((first + at) >> (wider_shift - shift) & wrap)] += counts[at]


@loop
def add_table(table: Array, target: Array) -> None:
    for at in range(len(table)):
        target[at] += table[at]


@loop
def to_grid(table: Array, first: int, last: int, shift: int) -> tuple[Array, Array, Array]:
    """Of the cells from `first` to `last`."""
    wrap = len(table) - ZERO_COUNTERS - 1
    found, used = np.empty(last - first + 1, np.int64), 0
    pairs = table.view(np.uint64)
    for start in range(first & -8, last + 1, 8):  # most lie between zero and the smallest value
        at = (start & wrap) >> 1
        if (
            pairs[uint64(at)]
            | pairs[uint64(at + 1)]
            | pairs[uint64(at + 2)]
            | pairs[uint64(at + 3)]
        ):
            for cell in range(max(start, first), min(start + 8, last + 1)):
                if table[uint64(cell & wrap)]:
                    found[used] = cell
                    used += 1
    keys, counts = np.empty(2 * used, np.int64), np.empty(used, np.int64)
    for at in range(used):
        keys[at], keys[used + at] = found[at] << shift, (found[at] + 1) << shift
        counts[at] = table[uint64(found[at] & wrap)]
    values = cells.float32_values(keys)
    return values[:used], values[used:], counts
