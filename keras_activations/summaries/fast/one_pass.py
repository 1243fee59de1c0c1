"""The usual parts of a summary, block by block, so that a tensor is read from memory once."""

import math
from typing import Any

import numpy as np
from numba import boolean, float32, float64, int64, types, uintp
from numba.extending import register_jitable

from keras_activations.summaries import grid as grids
from keras_activations.summaries.fast import openmp
from keras_activations.summaries.fast import rows as row_sums
from keras_activations.summaries.fast.buckets import add_bucket_counts
from keras_activations.summaries.fast.compiling import (
    CACHED_VALUES,
    VALUES,
    Array,
    kernel,
    thread_work,
)
from keras_activations.summaries.fast.kernels import add_by_unit, add_nonzero, new_tile, value_range
from keras_activations.summaries.fast.lanes import ROWS

# Beyond these magnitudes, float32 differences or scales would leave float32's range.
SMALLEST, LARGEST = 2.0**-90, 2.0**100

register_jitable(grids.bucket_of)
register_jitable(grids.exponent_for)

# The arguments, a counter of the shares taken, and each share's range, counts, sums and nonzeros.
_ARGUMENTS = (VALUES, int64, int64, boolean, boolean, boolean)
_FOUND = (float64[:, ::1], int64[:, ::1], float64[:, ::1], int64[:, ::1])
_run, _receive = openmp.runner(types.Tuple((*_ARGUMENTS, int64[::1], *_FOUND)))


@register_jitable
def _grid_for(low: float, high: float, bins: int) -> tuple[int, int]:
    """It only grows coarser with the range, once that holds more than zeros."""
    exponent = max(grids.exponent_for(low, high, bins), -126)
    return exponent, grids.bucket_of(low, exponent)


@register_jitable
def _move_counts(old: Array, old_grid: tuple[int, int], new: Array, grid: tuple[int, int]) -> None:
    shift = min(max(grid[0] - old_grid[0], 0), 62)
    for at in range(len(old)):
        if old[at]:
            new[((old_grid[1] + at) >> shift) - grid[1]] += old[at]


@thread_work
def _take_shares(data: Any) -> None:
    task = _receive(data)
    x, units, bins, by_planes, of_rows, of_units, taken, ranges, counts, sums, nonzero = task
    rows, rows_at_once = len(x) // units, max(CACHED_VALUES // units // ROWS, 1) * ROWS
    rows_each = -(-rows // (len(ranges) * ROWS)) * ROWS
    while True:
        share = openmp.take_number(taken)
        if share >= len(ranges):
            return
        low, high, grid = math.inf, -math.inf, (0, 0)
        own_counts, tile = np.zeros(counts.shape[1], np.int64), new_tile(nonzero.shape[1])
        stop = min((share + 1) * rows_each, rows)
        for row in range(share * rows_each, stop, rows_at_once):
            block = x[row * units : min(row + rows_at_once, stop) * units]
            least, most = value_range(block)
            if not (least >= -LARGEST and most <= LARGEST):
                return
            low, high = min(low, float64(least)), max(high, float64(most))
            if bins:
                old_grid, grid = grid, _grid_for(low, high, bins)
                if grid != old_grid:
                    old_counts, own_counts = own_counts, np.zeros(len(own_counts), np.int64)
                    _move_counts(old_counts, old_grid, own_counts, grid)
                used = own_counts[: grids.bucket_of(high, grid[0]) - grid[1] + 1]
                add_bucket_counts(
                    block, float32(2.0 ** -grid[0]), float32(grid[1]), by_planes, used
                )
            if of_rows:
                magnitude = max(-float64(least), float64(most), SMALLEST)
                row_sums.add(x, units, row, row + len(block) // units, magnitude, sums[share])
            if of_units:
                add_nonzero(block, tile)
        _move_counts(own_counts, grid, counts[share], grid)
        if of_units:
            add_by_unit(tile, nonzero[share])
        ranges[share, 0], ranges[share, 1] = low, high


TAKE_SHARES = _take_shares.address


@kernel(uintp, uintp, int64, *_ARGUMENTS)
def one_pass(
    take_shares: int,
    entry: int,
    shares: int,
    x: Array,
    units: int,
    bins: int,
    by_planes: bool,
    of_rows: bool,
    of_units: bool,
) -> tuple[float, float, tuple[int, int, Array], tuple[float, ...], Array, int]:
    """The range, the grid, `rows.totals`, and the nonzero values of each unit and of all.

    It gives up, with NaN for a range, at a value that is not finite or too large. `take_shares` is
    `TAKE_SHARES`: cached code can hold no address.
    """
    ranges, sums = np.zeros((shares, 2)), np.zeros((shares, row_sums.SUMS))
    counts = np.zeros((shares, max(bins, 2)), np.int64)
    nonzero = np.zeros((shares, units if of_units else 1), np.int64)
    for share in range(shares):
        ranges[share, 0] = math.nan  # until the share is done
    taken = np.zeros(1, np.int64)
    task = (x, units, bins, by_planes, of_rows, of_units, taken, ranges, counts, sums, nonzero)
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
    grid, total = (0, 0), np.zeros(0, np.int64)
    if bins and not gave_up:
        grid = _grid_for(low, high, bins)
        total = np.zeros(grids.bucket_of(high, grid[0]) - grid[1] + 1, np.int64)
        for share in range(shares):
            if ranges[share, 0] <= ranges[share, 1]:
                own_grid = _grid_for(ranges[share, 0], ranges[share, 1], bins)
                _move_counts(counts[share], own_grid, total, grid)
    row_totals = row_sums.totals(x, units, all_sums)
    low = math.nan if gave_up else low
    return low, high, (grid[0], grid[1], total), row_totals, by_unit, by_unit.sum()
