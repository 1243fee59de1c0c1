"""The cells that a tensor's range covers, worked out with array operations."""

from typing import Any

from keras_activations.summaries import cells
from keras_activations.summaries.array_ops import Arithmetic, ArrayOps


class Span(Arithmetic):
    """From the cell `first` to the cell `last`, at the `shift` that suits the range."""

    def __init__(self, ops: ArrayOps, table: cells.Table, low: Any, high: Any) -> None:
        """`low` and `high` are the keys of the range's ends."""
        super().__init__(ops, table.key.replace("int", "float"))
        self.table, self.low, self.high = table, low, high
        one = ops.constant(1, low)
        half = ops.shift(high, one) - ops.shift(low, one)  # the whole difference overflows
        exponent = self.floor_log2(self.as_float(half + one) * (4 / table.enough))
        self.shift = ops.cast(self.clip(exponent, 0, table.widest_shift), ops.dtype(low))
        self.first, self.last = ops.shift(low, self.shift), ops.shift(high, self.shift)

    def within(self, cell: Any) -> Any:
        # A compiler may work out the values twice, with other last digits than gave the range.
        return self.xp.minimum(self.xp.maximum(cell, self.first), self.last)

    def value(self, keys: Any) -> Any:
        size = self.ops.bitcast(self.ops.cast(self.xp.abs(keys), self.key), self.dtype)
        return size * self.as_float(self.xp.sign(keys))
