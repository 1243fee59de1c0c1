"""What XLA offers beyond `ArrayOps`, and how best to use it on each kind of device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from keras_activations.summaries.array_ops import ArrayOps

# values -> for each, its counter and whether to count it
Index = Callable[[Any], tuple[Any, Any]]
Fact = TypeVar("Fact", bound=Hashable)  # what tracing a function tells, beside its arrays
Traceable = Callable[..., tuple[list[Any], Fact]]

_ROWS_IN_A_GROUP = 32  # few enough for a CPU to unroll, and to work on many units at once
_LONGEST_SUM, _TERMS_IN_A_GROUP = 4096, 1024
_VALUES_IN_A_BLOCK = 1 << 15
_SPARE_COUNTERS = 16
_MOST_COPIES, _VALUES_FOR_A_COUNTER = 32, 8


@dataclass(frozen=True)
class Compiler(ABC):
    ops: ArrayOps
    on_cpu: bool

    @abstractmethod
    def reduce(self, arrays: Sequence[Any], hows: Sequence[str], axis: int) -> Sequence[Any]:
        """One operation for all the arrays. Each has its own of "sum", "min" and "max"."""

    @abstractmethod
    def barrier(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """The same arrays, of whose past the compiler then knows nothing."""

    @abstractmethod
    def part(self, vector: Any, start: Any, count: Any) -> Any:
        """`vector[start : start + count]`, where `start` is not known while compiling."""

    @abstractmethod
    def repeat(self, times: Any, function: Callable[[Any, Any], Any], x: Any) -> Any:
        """A compiled loop of `x = function(turn, x)`."""

    @abstractmethod
    def add_ones(self, counts: Any, index: Any) -> Any:
        """An index past the end is left out."""

    @abstractmethod
    def for_each(self, function: Callable[..., list[Any]], stacks: Sequence[Any]) -> list[Any]:
        """`function` of each slice along the first axis, compiled once. Its results are stacked."""

    @abstractmethod
    def traced_once(
        self, function: Traceable[Fact], arrays: Sequence[Sequence[Any]], *settings: Hashable
    ) -> tuple[list[Any], Fact]:
        """`function(self, arrays, *settings)`, without tracing it again for the same shapes."""

    def apart(self, *arrays: Any) -> Sequence[Any]:
        """For a pass that is to share nothing with earlier code, and to wait for all the arrays.

        A GPU's compiler stores whatever two passes have in common, such as a float32 copy.
        """
        return arrays if self.on_cpu else self.barrier(arrays)

    def in_one_pass(self, arrays: Sequence[Any], hows: Sequence[str], axis: int) -> Sequence[Any]:
        """Reduces arrays of one shape in one pass, which works them out without storing them."""
        if self.on_cpu and len(arrays) == 1:  # alone, it would be stored for a library routine
            return [self.ops.xp.maximum(*self.in_one_pass([*arrays] * 2, [*hows] * 2, axis))]
        down_columns = axis == 0 and len(arrays[0].shape) == 2
        if down_columns and not self.on_cpu:  # as one, they would be stored; XLA joins what it can
            return [self.reduce([x], [how], 0)[0] for x, how in zip(arrays, hows, strict=True)]
        # A CPU adds one term after another: that is slow down a column, and drifts in a long sum.
        if down_columns:
            arrays = self._in_groups(arrays, hows, axis, _ROWS_IN_A_GROUP, 2 * _ROWS_IN_A_GROUP)
        if self.on_cpu:
            arrays = self._in_groups(arrays, hows, axis, _TERMS_IN_A_GROUP, _LONGEST_SUM)
        return self.reduce(arrays, hows, axis)

    def _in_groups(
        self, arrays: Sequence[Any], hows: Sequence[str], axis: int, size: int, beyond: int
    ) -> Sequence[Any]:
        ops, known = self.ops, arrays[0].shape[axis]
        if known is not None and known <= beyond:
            return arrays
        size = next((n for n in range(size, size // 4, -1) if known and not known % n), size)
        shape = list(ops.shape(arrays[0]))
        groups, before = shape[axis] // size, (slice(None),) * axis
        shape[axis : axis + 1] = groups, size
        whole = [ops.reshape(x[(*before, slice(groups * size))], shape) for x in arrays]
        totals = self.reduce(whole, hows, axis + 1)
        if known is not None and known == groups * size:
            return totals
        rest = self.reduce([x[(*before, slice(groups * size, None))] for x in arrays], hows, axis)
        shape[axis : axis + 2] = [1]
        pairs = zip(totals, rest, strict=True)
        return [ops.xp.concatenate([x, ops.reshape(last, shape)], axis) for x, last in pairs]

    def tally(self, index_of: Index, x: Any, kept_rows: Any, length: int) -> Any:
        """How often each of `range(length)` is the counter of a value that counts."""
        if self.on_cpu:
            return self._in_blocks(index_of, x, kept_rows, length)
        # Or all tensors would copy one table of zeros, long before they need it.
        x, zero = self.apart(x, self.ops.full(1, 0))
        index, counted = index_of(x)
        counted = counted if kept_rows is None else counted & kept_rows[:, None]
        return self.in_copies(index, counted, length, zero)

    def in_copies(self, index: Any, counted: Any, length: int, zero: Any) -> Any:
        """Neighbours count in different tables, as a GPU's threads queue up for one counter."""
        ops, (rows, units), copies = self.ops, self.ops.shape(index), _MOST_COPIES
        if None not in tuple(index.shape):
            room = rows * units // (length * _VALUES_FOR_A_COUNTER)
            copies = min(1 << max(room.bit_length() - 1, 0), copies)
        copy = (ops.arange(rows, index)[:, None] + ops.arange(units, index)) & (copies - 1)
        index = ops.xp.where(counted, index + copy * length, copies * length)
        counts = self.add_ones(ops.full(copies * length, 0) + zero, index)
        return ops.sum(ops.reshape(counts, (copies, length)), 0)

    def _in_blocks(self, index_of: Index, x: Any, kept_rows: Any, length: int) -> Any:
        """For a CPU, XLA stores all indices before it counts them. A block's stay in the cache."""
        ops, (rows, units) = self.ops, self.ops.shape(x)
        size = _VALUES_IN_A_BLOCK // (x.shape[1] or _VALUES_IN_A_BLOCK) or 1  # in rows
        if kept_rows is None:
            rows, units, size = rows * units, 1, _VALUES_IN_A_BLOCK
        turns = -(-rows // size)
        size = min(rows, size) if isinstance(rows, int) else ops.xp.minimum(rows, size)

        def add_block(turn: Any, counts: Any) -> Any:
            start = ops.xp.minimum(turn * size, rows - size)
            index, counted = index_of(self.part(ops.reshape(x, (-1,)), start * units, size * units))
            place = ops.arange(size * units, index)
            # The last block may overlap the one before it.
            counted &= place >= ops.cast((turn * size - start) * units, "int32")
            if kept_rows is not None:
                kept = self.part(kept_rows, start, size)[:, None]
                counted = ops.reshape(ops.reshape(counted, (size, units)) & kept, (-1,))
            # Skipping a value would be a branch that a CPU cannot predict, and one counter a queue.
            spare = length + (place & (_SPARE_COUNTERS - 1))
            return self.add_ones(counts, ops.xp.where(counted, index, spare))

        counts = ops.full(length + _SPARE_COUNTERS, 0)
        return self.repeat(turns, add_block, counts)[:length]


def neutral(how: str, dtype: str) -> Any:
    """What a reduction starts from."""
    largest = np.iinfo(dtype).max if "int" in dtype else np.inf
    return np.array({"sum": 0, "min": largest, "max": -largest}[how], dtype)
