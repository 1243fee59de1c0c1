"""Several tensors in one call, with their buckets.

A call costs as much as thousands of values do, and afterwards the thread must wait its turn for
the interpreter.
"""

import numpy as np
from numba import int64, uintp

from keras_activations.summaries.fast.choose import choose
from keras_activations.summaries.fast.compiling import VALUES, Array, kernel, loop
from keras_activations.summaries.fast.one_pass import one_pass


@loop
def _joined(arrays: list[Array]) -> Array:
    length = 0
    for array in arrays:
        length += len(array)
    joined, start = np.empty(length, arrays[0].dtype), 0
    for array in arrays:
        part, start = joined[start:], start + len(array)
        for at in range(len(array)):
            part[at] = array[at]
    return joined


@kernel(uintp, uintp, int64, VALUES, int64[:, ::1])
def several(take_shares: int, entry: int, shares: int, x: Array, plans: Array) -> tuple[Array, ...]:
    """For tensors that lie end to end in `x`. Each has a plan: its size, how many buckets to
    choose, and the arguments of `one_pass` from `units` on.

    Each gets a row of numbers: its range, how many nonzero values, cells and buckets it has, and
    `rows.totals`. Then come four vectors with a stretch for each: the cells' lows and highs, the
    counts of cells and units, the buckets' edges, and their counts. The buckets stand apart
    because a sink may keep them.
    """
    numbers, start = np.empty((len(plans), 11)), 0
    ends, tallies = [np.empty(0)], [np.empty(0, np.int64)]
    all_edges, all_buckets = [ends[0]], [tallies[0]]
    for at in range(len(plans)):
        size, bins, units, length, widest_shift, enough, of_rows, of_units = plans[at]
        table, values = (length, widest_shift, enough), x[start : start + size]
        low, high, (lows, highs, counts), totals, by_unit = one_pass(
            take_shares, entry, shares, values, units, table, of_rows > 0, of_units > 0
        )
        edges, buckets = ends[0], tallies[0]
        if bins > 1 and low < high:
            edges, buckets = choose(lows, highs, counts, low, high, bins)
        sizes = float(by_unit.sum()), float(len(counts)), float(len(buckets))
        for place, number in enumerate((low, high) + sizes + totals):  # noqa: RUF005  # for Numba
            numbers[at, place] = number
        ends.append(lows)
        ends.append(highs)
        tallies.append(counts)
        tallies.append(by_unit)
        all_edges.append(edges)
        all_buckets.append(buckets)
        start += size
    return numbers, _joined(ends), _joined(tallies), _joined(all_edges), _joined(all_buckets)
