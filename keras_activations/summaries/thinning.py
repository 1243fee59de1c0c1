"""A table of cells cut down to a hundred counts, on a device that it would be costly to leave.

Each edge between two cells is the middle of one aligned stretch of up to two octaves. The edges
are kept whose stretch is widest, for the error that is allowed there, and holds most. So tensors
that are alike keep the same edges, and lose little when they merge.
"""

from typing import Any

import numpy as np

from keras_activations.summaries import buckets, cells
from keras_activations.summaries.span import Span

_CARRIES = 4  # an edge's tag is its place times this, plus what its count has beyond 32 bits
_HALF_WORD = 1 << 16
_WEIGHT_OF_OCTAVES = 5  # without these edges, a bucket can reach to zero or to an outlier
_ALWAYS = 1e6  # above any other edge's worth


def edges_for(bins: int) -> int:
    return 2 * max(bins * 23 // 32, 12)


def words_for(table: cells.Table, kept: int) -> int:
    return kept + (kept // 2 if _has_short_tags(table) else kept)


def _has_short_tags(table: cells.Table) -> bool:
    """Then two share a word."""
    return table.length * _CARRIES <= _HALF_WORD


def thin(t: Span, counts: Any, finite: Any, kept: int) -> list[Any]:
    """As words: the number of values below each kept edge, then the edges' tags.

    `counts` may have a row for each of several tensors. Their single numbers are columns then.
    """
    ops, table = t.ops, t.table
    place = ops.arange(table.length, t.first)
    cell = place + (t.first & -table.per_octave)
    counts = ops.take(counts, cell & (table.length - 1))
    running = ops.cumsum(counts)
    zeros = ops.cast(finite, ops.dtype(counts)) - running[..., -1:]  # they may be left uncounted
    below = running - counts + t.where(cell > 0, zeros, 0)
    places = ops.largest(_worth(t, below, finite, place, cell), kept)
    below, tags = ops.take(below, places), ops.cast(places, ops.integer) * _CARRIES
    if ops.dtype(below) == "int64":
        tags += ops.cast(below // 2**32, ops.integer)
    if _has_short_tags(table):
        tags = (tags[..., : kept // 2] - _HALF_WORD // 2) * _HALF_WORD + tags[..., kept // 2 :]
    return [ops.cast(below, "int32"), ops.cast(tags, "int32")]


def _worth(t: Span, below: Any, finite: Any, place: Any, cell: Any) -> Any:
    """Of the edge below each cell."""
    ops, xp, table, last = t.ops, t.xp, t.table, t.last
    reach = t.clip(place & -place, 0, table.per_octave)
    under = ops.take(below, place - reach)
    over = ops.take(below, t.clip(place + reach, 0, table.length - 1))

    keys_in_a_cell = ops.cast(ops.power_of_two(t.as_float(t.shift)), ops.dtype(cell))
    value = t.value(xp.minimum(cell, last) * keys_in_a_cell)
    size = xp.abs(value)

    def half_of_spread(tail: float) -> Any:
        ranks, total = t.as_float(below), t.as_float(finite)
        low, high = (ops.count(ranks[..., 1:] < end * total, -1) for end in (tail, 1 - tail))
        return ops.take(value, high[..., None]) / 2 - ops.take(value, low[..., None]) / 2

    near_zero = half_of_spread(0.25) * (2 * buckets.OF_SPREAD / buckets.OF_VALUE)
    relative = t.where(size < near_zero, size / near_zero, 1)
    width = t.as_float(
        t.where(reach < table.per_octave, reach, _WEIGHT_OF_OCTAVES * table.per_octave)
    )
    # The fourth root keeps edges in the thin tails, where another tensor may need them.
    worth = width * relative * xp.sqrt(xp.sqrt(t.as_float(over - under)))

    half_range = t.value(t.high) / 2 - t.value(t.low) / 2
    has_short_tails = half_of_spread(buckets.TAIL) >= half_range * (0.8 * buckets.BULK_OF_RANGE)
    steps = size * ops.power_of_two(-t.floor_log2(half_range * (3.97 / table.bins)))
    is_even = (steps >= 1) & (xp.floor(steps) >= steps) & (over > under) & has_short_tails
    # Zeros get a bucket of their own, and so can a maximum that many values share.
    is_needed = is_even | ((cell >= 0) & (cell <= 1)) | ((cell >= last - 1) & (cell < last))
    return t.where(cell <= last, t.where(~is_needed, worth, _ALWAYS), -1)


def read(
    words: np.ndarray, table: cells.Table, first: np.ndarray, kept: int, finite: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The cell above each kept edge, in order, and the number of values below it.

    Each tensor has a row of `words`, and its single numbers are columns.
    """
    if (most := int(finite.max())) >= _CARRIES << 32:
        raise OverflowError(f"a tensor of {most:,} values is too large for a histogram")
    tags = words[:, kept:].astype(np.int64)
    if _has_short_tags(table):
        tags = np.concatenate((tags // _HALF_WORD + _HALF_WORD // 2, tags % _HALF_WORD), 1)
    below = words[:, :kept].astype(np.uint32) + (tags % _CARRIES << 32)
    # Both grow together, so each is sorted by itself.
    return np.sort(tags // _CARRIES) + (first & -table.per_octave), np.sort(below)
