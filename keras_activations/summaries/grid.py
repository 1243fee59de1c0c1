"""Histogram buckets of width 2^k, aligned at zero.

`floor(x / 2^k)` is exact in floating point, so counts are exact for the edges, and the finer of
two grids folds into the coarser without loss.
"""

import math
from typing import NamedTuple

import numpy as np

from keras_activations.records import Histogram

# A width below the values' own precision would make edges that float64 cannot hold.
FINEST_RELATIVE_EXPONENT = -50


class Grid(NamedTuple):
    """`counts[i]` values lie in `[(first + i) * 2^exponent, (first + i + 1) * 2^exponent)`."""

    exponent: int
    first: int
    counts: np.ndarray


# Numba compiles these two as well, so they keep to plain arithmetic.
def bucket_of(value: float, exponent: int) -> int:
    # Scaling a tiny negative value can round it to zero, which lies in the next bucket.
    return math.floor(math.ldexp(value, -exponent)) or -(value < 0)


def exponent_for(low: float, high: float, bins: int) -> int:
    """The finest width at which `bins` buckets (two at the least) span `low` to `high`."""
    most = max(bins, 2)
    exponent = math.frexp(max(-low, high))[1] + FINEST_RELATIVE_EXPONENT
    half_width = (high / 2 - low / 2) / most
    if half_width > 0:
        exponent = max(exponent, math.frexp(half_width)[1])
    while bucket_of(high, exponent) - bucket_of(low, exponent) >= most:
        exponent += 1
    return exponent


def _fold(grid: Grid, exponent: int) -> Grid:
    shift = exponent - grid.exponent
    if shift <= 0:
        return grid
    # Indices have at most 53 bits, so any larger shift leaves the same 0 or -1.
    indices = np.arange(grid.first, grid.first + len(grid.counts)) >> min(shift, 62)
    counts = np.zeros(indices[-1] - indices[0] + 1, np.int64)
    np.add.at(counts, indices - indices[0], grid.counts)
    return Grid(exponent, int(indices[0]), counts)


def merge(grids: list[Grid], low: float, high: float, bins: int) -> Grid:
    """One grid for values that together run from `low` to `high`."""
    # Zeros fit bucket 0 at any width, so their grid must not make the others coarser.
    widths = [grid.exponent for grid in grids if grid.first or len(grid.counts) > 1]
    exponent = max([exponent_for(low, high, bins), *widths])
    first = bucket_of(low, exponent)
    counts = np.zeros(bucket_of(high, exponent) - first + 1, np.int64)
    for grid in grids:
        folded = _fold(grid, exponent)
        counts[folded.first - first :][: len(folded.counts)] += folded.counts
    return Grid(exponent, first, counts)


def to_histogram(grid: Grid, low: float, high: float, bins: int) -> Histogram:
    if bins == 1 or low == high:
        return Histogram(np.array([low, high]), grid.counts.sum(keepdims=True))
    if len(grid.counts) > bins:
        grid = _fold(grid, exponent_for(low, high, bins))
    counts = grid.counts
    edges = np.empty(len(counts) + 1)
    edges[1:-1] = np.ldexp(np.arange(grid.first + 1.0, grid.first + len(counts)), grid.exponent)
    edges[0], edges[-1] = low, high
    if edges[-2] == high:  # the maximum lies on an edge; the last bucket is closed and takes it
        edges, counts = edges[:-1], np.append(counts[:-2], counts[-2:].sum())
    return Histogram(edges, counts)
