"""The usual parts of a summary, block by block, so that a tensor is read from memory once."""

import math
from typing import Any

import numpy as np
from numba import boolean, float64, int64, types, uint32

from keras_activations.summaries import cells
from keras_activations.summaries.fast import counting, openmp
from keras_activations.summaries.fast import rows as row_sums
from keras_activations.summaries.fast.compiling import (
    CACHED_VALUES,
    VALUES,
    Array,
    loop,
    thread_work,
)
from keras_activations.summaries.fast.kernels import add_by_unit, add_nonzero, new_tile, value_range
from keras_activations.summaries.fast.lanes import ROWS
from keras_activations.summaries.measures import LARGEST, SMALLEST

# The arguments, a counter of the shares taken, and each share's range, counts, sums and nonzeros.
_ARGUMENTS = (VALUES, int64, types.UniTuple(int64, 3), boolean, boolean)
_FOUND = (float64[:, ::1], uint32[:, ::1], float64[:, ::1], int64[:, ::1])
_run, _receive = openmp.runner(types.Tuple((*_ARGUMENTS, int64[::1], *_FOUND)))


@thread_work
def _take_shares(data: Any) -> None:
    task = _receive(data)
    x, units, table, of_rows, of_units, taken, ranges, counts, sums, nonzero = task
    length, widest_shift, enough = table
    rows, rows_at_once = len(x) // units, max(CACHED_VALUES // units // ROWS, 1) * ROWS
    rows_each = -(-rows // (len(ranges) * ROWS)) * ROWS
    while True:
        share = openmp.take_number(taken)
        if share >= len(ranges):
            return
        low, high, tile = math.inf, -math.inf, new_tile(nonzero.shape[1])
        first = last = shift = 0
        stop = min((share + 1) * rows_each, rows)
        for row in range(share * rows_each, stop, rows_at_once):
            block = x[row * units : min(row + rows_at_once, stop) * units]
            ahead = min(len(block), (stop - row) * units - len(block))  # within the share
            least, most = value_range(block)
            if not (least >= -LARGEST and most <= LARGEST):
                return
            low, high = min(low, float64(least)), max(high, float64(most))
            if length:
                before = first, last, shift
                first, last = cells.key(low), cells.key(high)
                shift = cells.shift_for(first, last, widest_shift, enough)
                if shift != before[2]:
                    counting.move(counts[share], *before, counts[share], shift)
                counting.add(block, shift, counts[share], ahead)
            if of_rows:
                magnitude = max(-float64(least), float64(most), SMALLEST)
                row_sums.add(x, units, row, row + len(block) // units, magnitude, sums[share])
            if of_units:
                add_nonzero(block, tile)
        if of_units:
            add_by_unit(tile, nonzero[share])
        ranges[share, 0], ranges[share, 1] = low, high


TAKE_SHARES = _take_shares.address


@loop
def one_pass(
    take_shares: int,
    entry: int,
    shares: int,
    x: Array,
    units: int,
    table: tuple[int, int, int],
    of_rows: bool,
    of_units: bool,
) -> tuple[float, float, tuple[Array, Array, Array], tuple[float, ...], Array]:
    """The range, the grid, `rows.totals`, and the nonzero values of each unit, if asked for.

    It gives up, with NaN for a range, at a value that is not finite or too large, or if all are too
    small. `take_shares` is `TAKE_SHARES`: cached code can hold no address. `table` is the length,
    `widest_shift` and `enough` of a `cells.Table`, or zeros.
    """
    ranges, sums = np.zeros((shares, 2)), np.zeros((shares, row_sums.SUMS))
    length, widest_shift, enough = table
    counts = np.zeros((shares, length + counting.ZERO_COUNTERS), np.uint32)
    nonzero = np.zeros((shares, units if of_units else 1), np.int64)
    for share in range(shares):
        ranges[share, 0] = math.nan  # until the share is done
    taken = np.zeros(1, np.int64)
    task = (x, units, table, of_rows, of_units, taken, ranges, counts, sums, nonzero)
    _run(entry, take_shares, task)

    low, high, gave_up = math.inf, -math.inf, False
    all_sums, by_unit = np.zeros(row_sums.SUMS), np.zeros(nonzero.shape[1], np.int64)
    for share in range(shares):
        gave_up |= math.isnan(ranges[share, 0])
        low, high = min(low, ranges[share, 0]), max(high, ranges[share, 1])
        for at in range(len(all_sums)):
            all_sums[at] += sums[share, at]
        for at in range(len(by_unit)):
            by_unit[at] += nonzero[share, at]
    gave_up |= 0 < max(-low, high) < SMALLEST
    grid = np.empty(0), np.empty(0), np.empty(0, np.int64)
    if length and not gave_up:
        first, last = cells.key(low), cells.key(high)
        shift = cells.shift_for(first, last, widest_shift, enough)
        for share in range(shares if shares > 1 else 0):
            if ranges[share, 0] <= ranges[share, 1]:
                start, stop = cells.key(ranges[share, 0]), cells.key(ranges[share, 1])
                own_shift = cells.shift_for(start, stop, widest_shift, enough)
                if own_shift != shift:
                    counting.move(counts[share], start, stop, own_shift, counts[0], shift)
                elif share:
                    counting.add_table(counts[share], counts[0])
        grid = counting.to_grid(counts[0], first >> shift, last >> shift, shift)
    row_totals = row_sums.totals(x, units, all_sums)
    low = math.nan if gave_up else low
    return low, high, grid, row_totals, by_unit[: units * of_units]
