"""The summary of a tensor, and how several become one."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keras_activations.records import Histogram
from keras_activations.summaries import buckets, fast
from keras_activations.summaries import grid as grids
from keras_activations.summaries.grid import Grid
from keras_activations.summaries.needs import RowFunction

_EXTREMES: dict[str, Callable[[Any, Any], Any]] = {"unit_low": np.minimum, "unit_high": np.maximum}


@dataclass(slots=True)
class Summary:
    """Describes the unmasked rows of one tensor, or of several pooled."""

    size: int = 0
    finite: int = 0
    low: float = math.inf
    high: float = -math.inf
    # Kept as a mean and deviations from it: sums of squares lose every digit under an offset.
    mean: float = 0.0
    squared_deviations: float = 0.0
    # Numbers, or one number for each unit. They merge by adding, except the units' extremes.
    totals: dict[str, Any] = field(default_factory=dict)
    grid: Grid | None = None
    # The histogram for some number of bins, where the kernel has chosen its buckets already.
    chosen: tuple[int, Histogram] | None = field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the histogram: what is sent to another process is merged there."""
        numbers = self.size, self.finite, self.low, self.high, self.mean, self.squared_deviations
        return Summary, (*numbers, self.totals, self.grid)

    def for_functions(self, functions: Sequence[RowFunction]) -> "Summary":
        """With the totals of one callback's functions under their shared keys."""
        found = {f.shared_total: self.totals[f.total] for f in functions if f.total in self.totals}
        return replace(self, totals=self.totals | found) if found else self

    def histogram(self, bins: int) -> Histogram | None:
        if self.grid is None:
            return None
        if self.chosen is not None and self.chosen[0] == bins:
            return self.chosen[1]
        if bins == 1 or self.low == self.high:
            return Histogram(np.array([self.low, self.high]), self.grid.counts.sum(keepdims=True))
        return Histogram(*_chooser()(*self.grid, self.low, self.high, bins))


def _chooser() -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    kernels = fast.loader().kernels()
    # Differences of the largest float64 values overflow.
    return kernels.choose if kernels else np.errstate(all="ignore")(buckets.choose)


def merge(summaries: Sequence[Summary], bins: int) -> Summary:
    """The summary of all the values together, with a grid unless `bins` is 0."""
    parts = [summary for summary in summaries if summary.size]
    if len(parts) <= 1:
        return parts[0] if parts else Summary()
    merged = Summary(
        size=sum(part.size for part in parts),
        finite=sum(part.finite for part in parts),
        low=min(part.low for part in parts),
        high=max(part.high for part in parts),
    )
    if merged.finite:
        merged.mean = sum(part.mean * (part.finite / merged.finite) for part in parts)
        for part in parts:
            offset = part.mean - merged.mean
            merged.squared_deviations += part.squared_deviations + part.finite * offset * offset
    for name in parts[0].totals:
        values = [part.totals.get(name) for part in parts]
        # Units cannot be told apart when their number changes from batch to batch.
        if all(value is not None for value in values) and len(set(map(_length, values))) == 1:
            merged.totals[name] = functools.reduce(_EXTREMES.get(name, operator.add), values)
    counted = [part for part in parts if part.finite]
    found = [part.grid for part in counted if part.grid is not None]
    if bins and found and len(found) == len(counted):
        merged.grid = grids.merge(found)
    return merged


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, np.ndarray) else None
