"""The totals under XLA, where each reduction is a kernel to compile and a pass over the tensor.

So all that can be is reduced together: twice along the rows, and once down the columns. For a
GPU, XLA itself chooses which reductions down the columns to join.
"""

import collections
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from keras_activations.summaries.compiler import Compiler
from keras_activations.summaries.measures import RowMoments, Rows, Total

_LONGEST_ROW = 2**31


class _Later(NamedTuple):
    """A reduction that waits for the others along its axis."""

    values: Any  # keys, for an extreme
    how: str
    axis: int | None


class _Survey(NamedTuple):
    """Of each row, or of the tensor."""

    first: Any  # the key of the lowest value: a CPU compares integers many at once, and floats not
    last: Any
    count: Any
    share: Any  # the sum, times a factor that keeps it from overflowing


class FusedRows(Rows):
    def __init__(self, compiler: Compiler, x: Any, kept_rows: Any) -> None:
        [x] = compiler.apart(x)  # from the model, which may hand over digits that it then drops
        super().__init__(compiler.ops, x, kept_rows, False)
        self.compiler, self.given = compiler, x
        self._factor = 1 / (2 * (x.shape[1] or _LONGEST_ROW))

    def keys_of(self, x: Any) -> Any:
        """As `cells` defines them."""
        return self._flipped(self.ops.bitcast(self.ops.cast(x, self.dtype), self.key))

    def is_finite(self, keys: Any) -> Any:
        return self.xp.abs(keys) < self._key_of_infinity

    @cached_property
    def keys(self) -> Any:
        return self.keys_of(self.x)

    @cached_property
    def usable(self) -> Any:
        # With any more work for each value, a GPU's compiler would store the results.
        on_cpu = self.compiler.on_cpu
        return self.kept(self.is_finite(self.keys) if on_cpu else self.xp.isfinite(self.x))

    @property
    def _key_of_infinity(self) -> int:
        return int(np.array(np.inf, self.dtype).view(self.key))

    def _flipped(self, bits: Any) -> Any:
        """Turns bits into keys, and keys into bits."""
        return self.xp.where(bits < 0, self.ops.constant(np.iinfo(self.key).min, bits) - bits, bits)

    def _value(self, key: Any) -> Any:
        return self.ops.bitcast(self._flipped(key), self.dtype)

    def _for_extremes(self) -> list[Any]:
        return [self.only_usable(self.keys, sign * self._key_of_infinity) for sign in (1, -1)]

    def _range_of(self, survey: _Survey) -> tuple[Any, Any]:
        low, high = self._value(survey.first), self._value(survey.last)
        return self.where(survey.count > 0, low, 0), self.where(survey.count > 0, high, 0)

    def _near_mean(self, total: Any, count: Any, ends: tuple[Any, Any]) -> Any:
        rough = total / self.divisor(count) * (1 / self._factor)
        return self.xp.minimum(self.xp.maximum(rough, ends[0]), ends[1])

    def _as_counts(self, x: Any) -> Any:
        return self.ops.cast(x, "int64" if self.ops.wide else "int32")

    @cached_property
    def _of_rows(self) -> _Survey:
        arrays = [
            *self._for_extremes(),
            self.ops.cast(self.usable, "int32"),
            self.only_usable(self.x) * self._factor,
        ]
        return _Survey(*self.compiler.in_one_pass(arrays, ("min", "max", "sum", "sum"), 1))

    @cached_property
    def _of_tensor(self) -> _Survey:
        first, last, count, share = self._of_rows
        arrays = [first, last, self._as_counts(count), share * (1 / self._all_rows)]
        return _Survey(*self.compiler.in_one_pass(arrays, ("min", "max", "sum", "sum"), 0))

    @cached_property
    def _all_rows(self) -> Any:
        rows = self.x.shape[0]
        return self.divisor(self.ops.shape(self.x)[0]) if rows is None else float(rows)

    @cached_property
    def row_count(self) -> Any:
        return self._of_rows.count

    @cached_property
    def finite(self) -> Any:
        return self._of_tensor.count

    @cached_property
    def row_range(self) -> tuple[Any, Any]:
        return self._range_of(self._of_rows)

    @cached_property
    def range(self) -> tuple[Any, Any]:
        return self._range_of(self._of_tensor)

    @cached_property
    def end_keys(self) -> tuple[Any, Any]:
        first, last, count, _ = self._of_tensor
        return self.where(count > 0, first, 0), self.where(count > 0, last, 0)

    @cached_property
    def centre(self) -> Any:
        rough = self._of_tensor.share * self.scale * self._all_rows
        low, high = self.range
        return self._near_mean(rough, self.finite, (low * self.scale, high * self.scale))

    @cached_property
    def row_moments(self) -> RowMoments:
        """From the powers of the distances to a rough mean, which then correct that mean."""
        (low, high), length = self.row_range, self.divisor(self.row_count)
        origin = self._near_mean(self._of_rows.share, self.row_count, self.row_range)
        exponent = self.floor_log2(self.xp.maximum(high, -low))
        powers = self._powers(origin, self.ops.power_of_two(-exponent))
        s1, s2, s3, s4 = self.compiler.in_one_pass(powers, ["sum"] * 4, 1)
        offset = s1 / length
        second = s2 - offset * s1
        fourth = s4 - offset * (4 * s3 - offset * (6 * s2 - 3 * offset * s1))
        return self.scaled_moments(exponent, origin, offset, second, fourth)

    def _powers(self, origin: Any, scale: Any) -> list[Any]:
        """The first four, of each value's scaled distance to its row's origin."""

        def distances(x: Any, scale: Any, start: Any) -> Any:
            return self.ops.cast(x, self.dtype) * scale[:, None] - start[:, None]

        if self.compiler.on_cpu:
            a = b = c = d = self.only_usable(distances(self.x, scale, origin * scale))
        else:  # each power works them out for itself, or they would be stored
            x, *of_rows = self.compiler.apart(self.given, *[scale, origin * scale] * 4)
            each = [distances(x, *of_rows[at : at + 2]) for at in range(0, 8, 2)]
            a, b, c, d = (self.where(self.kept(self.xp.isfinite(own)), own, 0) for own in each)
        return [a, b * b, c * c * c, (d * d) * (d * d)]

    def extremes(self, axis: int | None) -> tuple[Any, Any]:
        low, high = self._for_extremes()
        return _Later(low, "min", axis), _Later(high, "max", axis)

    def total(self, values: Any, axis: int | None = None) -> Any:
        is_flags = self.ops.dtype(values) == "bool"
        if is_flags and axis is None and len(values.shape) == 2:
            [values] = self.compiler.in_one_pass([self.ops.cast(values, "int32")], ["sum"], 1)
        return _Later(self._as_counts(values) if is_flags else values, "sum", axis)

    def finished(self, totals: dict[str, Total]) -> dict[str, Total]:
        waiting: dict[int | None, dict[str, _Later]] = collections.defaultdict(dict)
        for name, (value, _) in totals.items():
            if isinstance(value, _Later):
                waiting[value.axis][name] = value
        for group in waiting.values():
            arrays, hows, _ = zip(*group.values(), strict=True)
            for name, value in zip(group, self.compiler.in_one_pass(arrays, hows, 0), strict=True):
                value = value if group[name].how == "sum" else self._value(value)
                totals[name] = Total(value, totals[name].power)
        return totals

    def vector(self, numbers: Sequence[Any], dtype: str) -> Any:
        """Chosen by place, which is one kernel. Joined, each number would have its own."""
        vector, *others = (self.ops.cast(number, dtype) for number in numbers)
        places = self.ops.arange(len(numbers), self.row_count)
        for place, number in enumerate(others, 1):
            vector = self.xp.where(self.xp.not_equal(places, place), vector, number)
        return vector
