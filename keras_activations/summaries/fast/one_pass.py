"""The usual parts of a summary, block by block, so that a tensor is read from memory once."""

import math

import numpy as np
from numba import float32, float64, int64, types
from numba.extending import register_jitable

from keras_activations.summaries import grid as grids
from keras_activations.summaries.fast import rows as row_sums
from keras_activations.summaries.fast.buckets import add_bucket_counts
from keras_activations.summaries.fast.compiling import CACHED_VALUES, VALUES, Array, kernel
from keras_activations.summaries.fast.kernels import add_nonzero, by_unit, new_tile, value_range
from keras_activations.summaries.fast.lanes import ROWS

# Beyond these magnitudes, float32 differences or scales would leave float32's range.
SMALLEST, LARGEST = 2.0**-90, 2.0**100

register_jitable(grids.bucket_of)
register_jitable(grids.exponent_for)


@register_jitable
def _refold(counts: Array, first: int, shift: int, new_first: int) -> None:
    old = counts.copy()
    for at in range(len(old)):
        counts[at] = 0
    for at in range(len(old)):
        if old[at]:
            counts[((first + at) >> min(max(shift, 0), 62)) - new_first] += old[at]


@kernel(VALUES, int64, int64, types.boolean, types.boolean, types.boolean)
def one_pass(
    x: Array, units: int, bins: int, by_planes: bool, of_rows: bool, of_units: bool
) -> tuple[float, float, tuple[int, int, Array], tuple[float, ...], Array]:
    """The range, the grid, `rows.totals`, and each unit's nonzero values.

    It gives up, with NaN for a range, at a value that is not finite or too large.
    """
    low, high, exponent, first = math.inf, -math.inf, 0, 0
    counts = np.zeros(max(bins, 2), np.int64)
    sums, tile = np.zeros(row_sums.SUMS), new_tile(units if of_units else 1)
    rows, rows_at_once = len(x) // units, max(CACHED_VALUES // units // ROWS, 1) * ROWS
    for row in range(0, rows, rows_at_once):
        block = x[row * units : (row + rows_at_once) * units]
        least, most = value_range(block)
        if not (least >= -LARGEST and most <= LARGEST):
            low = high = math.nan
            break
        low, high = min(low, float64(least)), max(high, float64(most))
        if bins:  # the grid only grows coarser, once it holds more than zeros
            new_exponent = max(grids.exponent_for(low, high, bins), -126)
            new_first = grids.bucket_of(low, new_exponent)
            _refold(counts, first, new_exponent - exponent, new_first)
            exponent, first = new_exponent, new_first
            used = counts[: grids.bucket_of(high, exponent) - first + 1]
            add_bucket_counts(block, float32(2.0**-exponent), float32(first), by_planes, used)
        if of_rows:
            magnitude = max(-float64(least), float64(most), SMALLEST)
            row_sums.add(x, units, row, row + len(block) // units, magnitude, sums)
        if of_units:
            add_nonzero(block, tile)
    nonzero = by_unit(tile, units if of_units else 1)
    return low, high, (exponent, first, counts), row_sums.totals(x, units, sums), nonzero
