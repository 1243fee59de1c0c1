"""`counting.grid_of`, compiled, for all the tables that a step has sent."""

import numpy as np
from numba import int64, types, uint32, uint64

from keras_activations.summaries import grid
from keras_activations.summaries.fast import counting
from keras_activations.summaries.fast.compiling import Array, end_to_end, kernel


def grids(words: Array, spans: Array, length: int) -> list[grid.Grid]:
    """For each table of this length, `spans` has where it begins, and `grid_of`'s four numbers."""
    return grid.split(*_grids(np.ascontiguousarray(words).view(np.uint32), spans, length))


@kernel(types.Array(uint32, 1, "C", readonly=True), int64[:, ::1], int64)
def _grids(words: Array, spans: Array, length: int) -> tuple[Array, ...]:
    table, sizes = np.zeros(length + counting.ZERO_COUNTERS, np.uint32), np.empty(len(spans), int64)
    all_lows, all_highs, all_counts = [np.empty(0)], [np.empty(0)], [np.empty(0, np.int64)]
    for at in range(len(spans)):
        start, shift, first, last, finite = spans[at]
        last = min(last, first + length - 1)  # a device on trial may have sent anything
        sent = words[start : start + length]
        for place in range(len(sent)):
            table[place] = sent[place]
        lows, highs, counts = counting.to_grid(table, first, last, shift)
        missing = finite - counts.sum()
        if missing:
            table[uint64(min(max(0, first), last) & (length - 1))] += missing
            lows, highs, counts = counting.to_grid(table, first, last, shift)
        sizes[at] = len(counts)
        all_lows.append(lows)
        all_highs.append(highs)
        all_counts.append(counts)
    return end_to_end(all_lows), end_to_end(all_highs), end_to_end(all_counts), sizes
