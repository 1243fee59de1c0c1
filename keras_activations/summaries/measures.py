"""The totals that statistics are made of. Each function is one part that can be asked for."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from keras_activations.summaries.array_ops import Arithmetic, ArrayOps

FLOAT16_ROUNDS_TO_ZERO = 2.0**-25
FLOAT16_ROUNDS_TO_INFINITY = 65520.0
# Beyond these magnitudes, a kernel's float32 differences or scales would leave float32's range.
SMALLEST, LARGEST = 2.0**-90, 2.0**100
ROW_PARTS = frozenset({"moments", "row_max", "row_norm", "row_kurtosis"})
_ORDINARY_EXPONENT = 16  # the fourth powers of such values need no scaling
_EXACT_IN_FLOAT32 = 1 << 24


class Total(NamedTuple):
    """A sum in units of `Rows.scale` to the given power, which the host scales back in float64."""

    value: Any
    power: int = 0


class RowMoments(NamedTuple):
    """For each row. Its values are brought near 1 first, or a small row's powers would vanish."""

    origin: Any  # a point in the row's range, in units of `Rows.scale`
    offset: Any  # from there to the mean, in the same units
    second: Any  # the sum of squared deviations, in the square of those units
    kurtosis: Any  # 0 where the row is constant
    varied: Any


class Rows(Arithmetic):
    """A `(rows, units)` tensor, and what several measures need to know about it."""

    def __init__(self, ops: ArrayOps, x: Any, kept_rows: Any, all_usable: bool) -> None:
        """`all_usable`: no row is masked and no value is NaN or infinite."""
        super().__init__(ops, ops.dtype(x))
        self.x = ops.cast(x, self.dtype)
        self.kept_rows, self._all_usable = kept_rows, all_usable
        self.can_ask = all_usable and ops.is_eager  # about values, to leave out a pass

    @cached_property
    def usable(self) -> Any:
        return None if self._all_usable else self.kept(self.xp.isfinite(self.x))

    def kept(self, flags: Any) -> Any:
        return flags if self.kept_rows is None else flags & self.kept_rows[:, None]

    def only_usable(self, x: Any, otherwise: float = 0) -> Any:
        return x if self.usable is None else self.where(self.usable, x, otherwise)

    def total(self, values: Any, axis: int | None = None) -> Any:
        """The sum, or the count of flags. It may be put off: it is for a `Total` alone."""
        add = self.ops.count if self.ops.dtype(values) == "bool" else self.ops.sum
        return add(values, axis)

    def finished(self, totals: dict[str, Total]) -> dict[str, Total]:
        return totals

    def vector(self, numbers: Sequence[Any], dtype: str) -> Any:
        return self.ops.stack([self.ops.cast(number, dtype) for number in numbers])

    def count_usable(self, axis: int) -> Any:
        if self.usable is not None:
            return self.total(self.usable, axis=axis)
        shape = self.ops.shape(self.x)
        return self.ops.full(shape[1 - axis], shape[axis])

    def divisor(self, count: Any) -> Any:
        return self.as_float(self.xp.maximum(count, self.ops.constant(1, count)))

    def extremes(self, axis: int | None) -> tuple[Any, Any]:
        low = self.ops.min(self.only_usable(self.x, np.inf), axis)
        return low, self.ops.max(self.only_usable(self.x, -np.inf), axis)

    @cached_property
    def row_count(self) -> Any:
        return self.count_usable(1)

    @cached_property
    def finite(self) -> Any:
        return self.ops.sum(self.row_count)

    @cached_property
    def filled(self) -> Any:
        return self.row_count > 0

    @cached_property
    def filled_rows(self) -> Any:
        return self.total(self.filled)

    @cached_property
    def row_range(self) -> tuple[Any, Any]:
        return self.extremes(1)

    @cached_property
    def range(self) -> tuple[Any, Any]:
        """Zero where there is no value. From the rows' ranges, if those are known by now."""
        if "row_range" in vars(self):
            low, high = self.ops.min(self.row_range[0]), self.ops.max(self.row_range[1])
        else:
            low, high = self.extremes(None)
        return self.where(low <= high, low, 0), self.where(low <= high, high, 0)

    @cached_property
    def rows(self) -> Any:
        if self.kept_rows is None:
            return self.ops.constant(self.ops.shape(self.x)[0], self.finite)
        return self.total(self.kept_rows)

    @cached_property
    def exponent(self) -> Any:
        return self.floor_log2(self.xp.maximum(self.range[1], -self.range[0]))

    @cached_property
    def scale(self) -> Any:
        """Brings the values near 1, so that sums and squares neither overflow nor vanish."""
        return self.ops.power_of_two(-self.exponent)

    @cached_property
    def centre(self) -> Any:
        """Near the mean, in units of `scale`."""
        row = self.row_moments
        total = self.ops.sum(self.as_float(self.row_count) * (row.origin + row.offset))
        return total / self.divisor(self.finite)

    @cached_property
    def row_moments(self) -> RowMoments:
        ops, xp, (low, high) = self.ops, self.xp, self.row_range
        if not self.can_ask or 0 in self.x.shape:
            low, high = (self.where(low <= high, end, 0) for end in (low, high))
        size, length = xp.maximum(high, -low), self.divisor(self.row_count)
        # Taking this off before the mean is exact where an offset dwarfs the spread.
        origin = xp.minimum(xp.maximum(low, ops.constant(0, low)), high)
        exponent = self.floor_log2(size)
        if self.can_ask and self._is_ordinary(size, exponent, origin):
            offset, exponent = ops.sum(self.x, 1) / length, None
            work = self.x - offset[:, None]
        else:
            scale = ops.power_of_two(-exponent)
            work = self.x * scale[:, None]  # changed in place, where the framework allows
            work -= (origin * scale)[:, None]
            offset = ops.sum(self.only_usable(work), 1) / length
            work -= offset[:, None]
            work = self.only_usable(work)
        work *= work
        second = ops.sum(work, 1)
        work *= work
        return self.scaled_moments(exponent, origin, offset, second, ops.sum(work, 1))

    def _is_ordinary(self, size: Any, exponent: Any, origin: Any) -> bool:
        """Whether every row's range holds zero, and is neither tiny nor huge."""
        farthest = self.ops.max(self.xp.abs(exponent) * self.xp.sign(size))
        return bool(farthest <= _ORDINARY_EXPONENT and not origin.any())

    def scaled_moments(
        self, exponent: Any, origin: Any, offset: Any, second: Any, fourth: Any
    ) -> RowMoments:
        """From rows that were each divided by two to its `exponent`, if there is one."""
        varied = (self.row_range[1] > self.row_range[0]) & (second > 0)
        kurtosis = self.as_float(self.row_count) * fourth / (second * second)
        ratio = self.scale
        if exponent is not None:
            least = self.ops.constant(np.finfo(self.dtype).minexp, exponent)
            ratio = self.ops.power_of_two(self.xp.maximum(exponent - self.exponent, least))
        scaled = origin * self.scale, offset * ratio, second * ratio * ratio
        return RowMoments(*scaled, self.where(varied, kurtosis, 0), varied)


def moments(t: Rows) -> dict[str, Total]:
    row, length = t.row_moments, t.as_float(t.row_count)
    shift = (row.origin - t.centre) + row.offset
    return {
        "centre": Total(t.centre, 1),
        "deviations": Total(t.total(length * shift), 1),
        "squared_deviations": Total(t.total(row.second + length * shift * shift), 2),
    }


def row_max(t: Rows) -> dict[str, Total]:
    return {
        "row_max": Total(t.total(t.where(t.filled, t.row_range[1], 0) * t.scale), 1),
        "filled_rows": Total(t.filled_rows),
    }


def row_norm(t: Rows) -> dict[str, Total]:
    row = t.row_moments
    mean = row.origin + row.offset
    norm = t.xp.sqrt(t.xp.abs(row.second + t.as_float(t.row_count) * mean * mean))
    return {"row_norm": Total(t.total(norm), 1), "filled_rows": Total(t.filled_rows)}


def row_kurtosis(t: Rows) -> dict[str, Total]:
    return {
        "row_kurtosis": Total(t.total(t.row_moments.kurtosis)),
        "varied_rows": Total(t.total(t.row_moments.varied)),
    }


def unit_activity(t: Rows) -> dict[str, Total]:
    if t.can_ask and len(t.x) <= _EXACT_IN_FLOAT32:  # PyTorch is slow to make and to add flags
        ones = t.xp.sign(t.x)
        if t.range[0] < 0:
            ones *= ones
        return {"unit_nonzero": Total(t.ops.cast(ones.sum(0), t.ops.integer))}
    nonzero = t.kept(t.xp.not_equal(t.x, t.ops.constant(0, t.x)))  # NaN is not zero
    return {"unit_nonzero": Total(t.total(nonzero, axis=0))}


def unit_magnitude(t: Rows) -> dict[str, Total]:
    sizes = t.xp.abs(t.only_usable(t.x))
    sizes *= t.scale
    return {
        "unit_magnitude": Total(t.total(sizes, axis=0), 1),
        "unit_finite": Total(t.count_usable(0)),
    }


def unit_range(t: Rows) -> dict[str, Total]:
    """Infinite, with the low end above the high one, for a unit that has no finite value."""
    low, high = t.extremes(0)
    return {"unit_low": Total(low), "unit_high": Total(high)}


def float16_range(t: Rows) -> dict[str, Total]:
    size = t.only_usable(t.xp.abs(t.x))
    return {
        "float16_underflow": Total(t.total((size > 0) & (size <= FLOAT16_ROUNDS_TO_ZERO))),
        "float16_overflow": Total(t.total(size >= FLOAT16_ROUNDS_TO_INFINITY)),
    }


PARTS: dict[str, Callable[[Rows], dict[str, Total]]] = {
    part.__name__: part
    for part in (
        moments,
        row_max,
        row_norm,
        row_kurtosis,
        unit_activity,
        unit_magnitude,
        unit_range,
        float16_range,
    )
}
