"""A tensor's values counted into cells with array operations, and those counts read back."""

from typing import Any, NamedTuple

import numpy as np

from keras_activations.summaries import cells, grid, thinning
from keras_activations.summaries.array_ops import ArrayOps
from keras_activations.summaries.fused import FusedRows
from keras_activations.summaries.grid import Grid
from keras_activations.summaries.measures import Rows
from keras_activations.summaries.span import Span


class Layout(NamedTuple):
    """How the counts travel."""

    table: cells.Table
    kept_edges: int  # 0: the whole table is sent

    def words(self, wide: bool) -> int:
        """That the counts take. `wide`: those of a whole table have 64 bits."""
        if self.kept_edges:
            return thinning.words_for(self.table, self.kept_edges)
        return self.table.length * (1 + wide)


def layout_for(dtype: str, bins: int, thinned: bool) -> Layout:
    return Layout(cells.table_for(dtype, bins), thinning.edges_for(bins) if thinned else 0)


def count(t: Rows, layout: Layout) -> tuple[Span, Any]:
    """The cells in use, and the whole table."""
    if isinstance(t, FusedRows):
        span = Span(t.ops, layout.table, *t.end_keys)
        return span, _count_fused(t, span)
    span = Span(t.ops, layout.table, *(_keys(t, _bits(t, end)) for end in t.range))
    return span, _count(t, span, layout)


def pack(t: Rows, layout: Layout) -> list[Any]:
    """As vectors of words."""
    ops, (span, counts) = t.ops, count(t, layout)
    header = ops.words(t.vector([span.shift, span.first, span.last], layout.table.key))
    if layout.kept_edges:
        return [header, *thinning.thin(span, counts, t.finite, layout.kept_edges)]
    return [header, ops.words(ops.cast(counts, "int64" if ops.wide else "int32"))]


def pack_tables(ops: ArrayOps, layout: Layout, tables: Any, numbers: Any) -> Any:
    """A row of words for each of several float32 tensors, as `pack` would give them.

    Each has a table, and a row of `numbers`: the keys of its range, and its count of finite values.
    """
    low, high = (ops.cast(numbers[:, at : at + 1], "int32") for at in (0, 1))
    span = Span(ops, layout.table, low, high)
    if layout.kept_edges:
        counts = thinning.thin(span, tables, numbers[:, 2:], layout.kept_edges)
    else:
        counts = [ops.reshape(ops.words(tables), (tables.shape[0], -1))]
    return ops.xp.concatenate([span.shift, span.first, span.last, *counts], 1)


def _count(t: Rows, span: Span, layout: Layout) -> Any:
    ops, length, bits = t.ops, layout.table.length, _bits(t, t.x)
    # Bits may pass for keys: -0.0 then falls outside the range, and is counted as zero.
    if t.can_ask and t.range[0] >= 0:
        index = ops.shift(bits, span.shift)
    else:
        keys = ops.if_any_is_negative(t.range[0], lambda bits: _keys(t, bits), bits)
        index = ops.shift_in_place(keys, span.shift)
    if t.usable is not None or layout.kept_edges:
        index = span.within(index)
    index &= length - 1
    index = t.only_usable(ops.cast(index, ops.integer), length)
    return ops.bincount(index, length + 1)[:length]  # the last takes the values that are left out


def _count_fused(t: FusedRows, span: Span) -> Any:
    """Without the zeros, which are often half of the values. They are what remains."""

    def index_of(x: Any) -> tuple[Any, Any]:
        keys = t.keys_of(x)
        index = span.within(t.ops.shift(keys, span.shift)) & (span.table.length - 1)
        return t.ops.cast(index, "int32"), t.is_finite(keys) & t.xp.not_equal(keys, 0)

    return t.compiler.tally(index_of, t.given, t.kept_rows, span.table.length)


def _bits(t: Rows, x: Any) -> Any:
    bits = t.ops.bitcast(x, t.key)
    return t.ops.cast(bits, t.ops.integer) if t.key == "int32" else bits


def _keys(t: Rows, bits: Any) -> Any:
    keys = bits & (2**31 - 1 if t.key == "int32" else 2**63 - 1)
    keys *= t.xp.sign(bits)
    return keys


def grids_of_thinned(words: np.ndarray, layout: Layout, spans: np.ndarray) -> list[Grid]:
    """Each tensor has a row of the words that `thin` gave, and one of `grid_of`'s four numbers."""
    shift, first, last, finite = spans.T[:, :, None]
    inner, below = thinning.read(words, layout.table, first, layout.kept_edges, finite)
    edges = np.concatenate((first, np.minimum(np.maximum(inner, first), last + 1), last + 1), 1)
    counts = np.diff(below, prepend=0, append=finite)
    ends, used = cells.values(edges << shift, layout.table), counts != 0
    return grid.split(ends[:, :-1][used], ends[:, 1:][used], counts[used], used.sum(1))


def grid_of(
    counted: np.ndarray, table: cells.Table, shift: int, first: int, last: int, finite: int
) -> Grid:
    """From a whole table, whose cells from `first` to `last` are in use."""
    at, length = first % table.length, last - first + 1
    counts = np.concatenate(
        (counted[at : at + length], counted[: max(at + length - table.length, 0)])
    )
    # What is missing is zeros, or subnormals that the hardware took for zero.
    at = min(max(0, first), last) - first
    counts[at] = int(counts[at]) + finite - int(counts.sum(dtype=counts.dtype))
    used = (counts != 0).nonzero()[0]
    ends = cells.values(np.concatenate((used + first, used + (first + 1))) << shift, table)
    return Grid(ends[: len(used)], ends[len(used) :], counts[used].astype(np.int64))
