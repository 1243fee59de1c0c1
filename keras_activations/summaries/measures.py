"""The totals that statistics are made of. Each function is one part that can be asked for."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from keras_activations.summaries.array_ops import ArrayOps

FLOAT16_ROUNDS_TO_ZERO = 2.0**-25
FLOAT16_ROUNDS_TO_INFINITY = 65520.0


class Total(NamedTuple):
    """A sum over `Rows.scaled` to the given power, which the host scales back in float64."""

    value: Any
    power: int = 0


class Rows:
    """A `(rows, units)` tensor, and what several measures need to know about it."""

    def __init__(self, ops: ArrayOps, x: Any, kept_rows: Any) -> None:
        self.ops, self.xp, self.x, self._kept_rows = ops, ops.xp, x, kept_rows
        self.max_exponent = int(np.finfo(ops.dtype(x)).maxexp) - 2
        self.usable = self.kept(self.xp.isfinite(x))
        self.row_count = ops.count(self.usable, 1)
        self.row_high = ops.max(self.only_usable(x, -np.inf), 1)
        self.row_low = ops.min(self.only_usable(x, np.inf), 1)
        self.finite = ops.sum(self.row_count)
        self.high = self.where(self.finite > 0, ops.max(self.row_high), 0)
        self.low = self.where(self.finite > 0, ops.min(self.row_low), 0)

    def where(self, condition: Any, x: Any, otherwise: float) -> Any:
        return self.xp.where(condition, x, self.ops.constant(otherwise, x))

    def clip(self, x: Any, low: float, high: float) -> Any:
        low, high = self.ops.constant(low, x), self.ops.constant(high, x)
        return self.xp.minimum(self.xp.maximum(x, low), high)

    def kept(self, flags: Any) -> Any:
        return flags if self._kept_rows is None else flags & self._kept_rows[:, None]

    def only_usable(self, x: Any, otherwise: float = 0) -> Any:
        return self.where(self.usable, x, otherwise)

    def divisor(self, count: Any) -> Any:
        return self.ops.cast(self.where(count > 0, count, 1), self.ops.dtype(self.x))

    def floor_log2(self, x: Any) -> Any:
        """Never above the true value, and only for nearly whole logarithms one below it."""
        exponent = self.xp.floor(self.xp.log2(x) - 0.01)
        return self.clip(exponent, -self.max_exponent, self.max_exponent)

    @cached_property
    def rows(self) -> Any:
        if self._kept_rows is None:
            return self.ops.constant(self.ops.shape(self.x)[0], self.finite)
        return self.ops.count(self._kept_rows)

    @cached_property
    def exponent(self) -> Any:
        return self.floor_log2(self.xp.maximum(self.high, -self.low))

    @cached_property
    def scale(self) -> Any:
        return self.ops.power_of_two(-self.exponent)

    @cached_property
    def scaled(self) -> Any:
        """The usable values brought near 1, so that squares neither overflow nor vanish."""
        return self.only_usable(self.x) * self.scale


def moments(t: Rows) -> dict[str, Total]:
    centre = t.ops.sum(t.ops.sum(t.scaled, 1)) / t.divisor(t.finite)
    deviation = t.only_usable(t.scaled - centre)
    return {
        "centre": Total(centre, 1),
        "deviations": Total(t.ops.sum(t.ops.sum(deviation, 1)), 1),
        "squared_deviations": Total(t.ops.sum(t.ops.sum(deviation * deviation, 1)), 2),
    }


def row_max(t: Rows) -> dict[str, Total]:
    filled = t.row_count > 0
    return {
        "row_max": Total(t.ops.sum(t.where(filled, t.row_high, 0) * t.scale), 1),
        "filled_rows": Total(t.ops.count(filled)),
    }


def row_norm(t: Rows) -> dict[str, Total]:
    return {
        "row_norm": Total(t.ops.sum(t.xp.sqrt(t.ops.sum(t.scaled * t.scaled, 1))), 1),
        "filled_rows": Total(t.ops.count(t.row_count > 0)),
    }


def row_kurtosis(t: Rows) -> dict[str, Total]:
    varied = t.row_high > t.row_low
    high, low = t.where(varied, t.row_high, 1), t.where(varied, t.row_low, 0)
    # Each row is brought near 1 on its own, or a small row's fourth powers would vanish.
    # Taking the maximum off before the mean is exact where an offset dwarfs the spread.
    scale = t.ops.power_of_two(-t.floor_log2(t.xp.maximum(high, -low)))[:, None]
    shifted = t.only_usable(t.x * scale - high[:, None] * scale)
    length = t.divisor(t.row_count)
    deviation = t.only_usable(shifted - (t.ops.sum(shifted, 1) / length)[:, None])
    square = deviation * deviation
    second = t.ops.sum(square, 1)
    varied = varied & (second > 0)
    kurtosis = length * t.ops.sum(square * square, 1) / t.where(varied, second * second, 1)
    return {
        "row_kurtosis": Total(t.ops.sum(t.where(varied, kurtosis, 0))),
        "varied_rows": Total(t.ops.count(varied)),
    }


def unit_activity(t: Rows) -> dict[str, Total]:
    nonzero = t.ops.count(t.kept(~(t.xp.abs(t.x) <= 0)), 0)  # NaN is not zero
    return {"unit_nonzero": Total(nonzero), "nonzero": Total(t.ops.sum(nonzero))}


def unit_magnitude(t: Rows) -> dict[str, Total]:
    return {
        "unit_magnitude": Total(t.ops.sum(t.xp.abs(t.scaled), 0), 1),
        "unit_finite": Total(t.ops.count(t.usable, 0)),
    }


def float16_range(t: Rows) -> dict[str, Total]:
    size = t.only_usable(t.xp.abs(t.x))
    return {
        "float16_underflow": Total(t.ops.count((size > 0) & (size <= FLOAT16_ROUNDS_TO_ZERO))),
        "float16_overflow": Total(t.ops.count(size >= FLOAT16_ROUNDS_TO_INFINITY)),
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
        float16_range,
    )
}
