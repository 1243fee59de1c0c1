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
from keras_activations.summaries.grid import Grid, Spread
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

    def for_functions(self, functions: Sequence[RowFunction]) -> "Summary":
        """With the totals of one callback's functions under their shared keys."""
        found = {f.shared_total: self.totals[f.total] for f in functions if f.total in self.totals}
        return replace(self, totals=self.totals | found) if found else self

    def histogram(self, bins: int) -> Histogram | None:
        return histograms([self], bins)[0]


def histograms(summaries: Sequence[Summary], bins: int) -> list[Histogram | None]:
    """The kernel takes them all in one call. None for a summary without a grid."""
    spread = {
        id(each): (each.grid, each.low, each.high)
        for each in summaries
        if each.grid is not None and each.low < each.high and bins > 1
    }
    chosen = (
        dict(zip(spread, _chooser()(list(spread.values()), bins), strict=True)) if spread else {}
    )
    return [chosen.get(id(each)) or _in_one_bucket(each) for each in summaries]


def _in_one_bucket(summary: Summary) -> Histogram | None:
    if summary.grid is None:
        return None
    return Histogram(np.array([summary.low, summary.high]), summary.grid.counts.sum(keepdims=True))


def _chooser() -> Callable[[Sequence[Spread], int], list[Histogram]]:
    kernels = fast.loader().kernels()
    return kernels.choose if kernels else _choose_in_numpy


@np.errstate(all="ignore")  # differences of the largest float64 values overflow
def _choose_in_numpy(spreads: Sequence[Spread], bins: int) -> list[Histogram]:
    return [Histogram(*buckets.choose(*grid, low, high, bins)) for grid, low, high in spreads]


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
