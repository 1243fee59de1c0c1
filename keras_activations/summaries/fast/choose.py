"""`buckets.choose`, compiled: in NumPy its many small steps outlast counting the values."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import float64, int64, uint64
from numba.extending import overload

from keras_activations.records import Histogram
from keras_activations.summaries import buckets
from keras_activations.summaries.fast.compiling import Array, end_to_end, kernel
from keras_activations.summaries.grid import Spread


def count_up_to(values: Array, limits: Array) -> Array:
    found, count = np.empty(len(limits), np.int64), 0
    for at in range(len(limits)):
        while count < len(values) and values[uint64(count)] <= limits[at]:
            count += 1
        found[at] = count
    return found


def joined(some: Array, others: Array) -> Array:
    both, one, other, count = np.empty(len(some) + len(others)), 0, 0, 0
    while one + other < len(both):
        if other == len(others) or (one < len(some) and some[one] <= others[other]):
            both[count], one = some[one], one + 1
        else:
            both[count], other = others[other], other + 1
        count += count == 0 or both[count] > both[count - 1]
    return both[:count]


def running_total(counts: Array) -> Array:
    totals = np.zeros(len(counts) + 1, np.int64)
    for at in range(len(counts)):
        totals[at + 1] = totals[at] + counts[at]
    return totals


def take(values: Array, at: Array) -> Array:
    found = np.empty(len(at), values.dtype)
    for place in range(len(at)):
        found[place] = values[uint64(at[place])]
    return found


def largest_size(values: Array) -> float:
    bits, largest = values.view(np.int64), 0  # sizes order as their bits do, with NaN on top
    for at in range(len(bits)):
        largest = max(largest, bits[at] & 0x7FFFFFFFFFFFFFFF)
    return np.int64(largest).view(np.float64)


def listed(values: Array) -> Array:
    return values


def kept(values: Array, flags: Array) -> Array:
    found, count = np.empty(len(values), values.dtype), 0
    for at in range(len(values)):
        found[uint64(count)] = values[at]
        count += flags[at]
    return found[:count]


def spread_evenly(ranks: Array, at: Array, lows: Array, highs: Array, below: Array) -> Array:
    found, above = np.empty(len(at)), below[1:]
    for place in range(len(at)):
        cell = uint64(at[place])
        share = (ranks[place] - below[cell]) / (above[cell] - below[cell])
        found[place] = lows[cell] + (highs[cell] - lows[cell]) * share
    return found


# Numba's own sorting and searching take ten seconds to compile, and its indexing is slow.
_LOOPS = (count_up_to, joined, running_total, take, largest_size, listed, kept, spread_evenly)
_AS_LOOPS = {function.__name__: function for function in _LOOPS}
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def _compile_as(function: Any, body: Any) -> None:
    overload(function, jit_options=_OPTIONS, strict=False)(lambda *_: body)


for name, function in inspect.getmembers(buckets, inspect.isfunction):
    _compile_as(function, _AS_LOOPS.get(name, function))


def choose(spreads: Sequence[Spread], bins: int) -> list[Histogram]:
    grids, lows, highs = zip(*spreads, strict=True)
    sizes = np.array([len(grid.counts) for grid in grids], np.int64)
    cells = map(np.concatenate, zip(*grids, strict=True))
    edges, counts, starts = _choose(*cells, sizes, np.array([lows, highs], np.float64), bins)
    stretches = enumerate(itertools.pairwise(starts.tolist()))
    return [  # copies, or a sink that keeps one histogram would keep them all
        Histogram(edges[a + at : b + at + 1].copy(), counts[a:b].copy()) for at, (a, b) in stretches
    ]


@kernel(float64[::1], float64[::1], int64[::1], int64[::1], float64[:, ::1], int64)
def _choose(
    lows: Array, highs: Array, counts: Array, sizes: Array, ranges: Array, bins: int
) -> tuple[Array, Array, Array]:
    """Of grids that lie end to end: edges and counts likewise, and where the counts begin."""
    all_edges, all_counts = [np.empty(0)], [np.empty(0, np.int64)]
    starts, stop = np.zeros(len(sizes) + 1, np.int64), 0
    for at in range(len(sizes)):
        own, stop = slice(stop, stop + sizes[at]), stop + sizes[at]
        low, high = ranges[0, at], ranges[1, at]
        edges, found = buckets.choose(lows[own], highs[own], counts[own], low, high, bins)
        all_edges.append(edges)
        all_counts.append(found)
        starts[at + 1] = starts[at] + len(found)
    return end_to_end(all_edges), end_to_end(all_counts), starts
