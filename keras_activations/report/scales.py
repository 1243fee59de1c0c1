"""Axis and colour limits that a few outlying steps cannot stretch."""

import math
from typing import NamedTuple

import numpy as np

OUTLIER_SHARE = 0.05  # of the steps; scales.js does the same for the page's axes
LOGARITHMIC_FROM_DECADES = 1.0
SHARES = ("zero_fraction", "dead_fraction", "dormant_fraction", "saturated_fraction")


class ColorScale(NamedTuple):
    kind: str  # "linear", "log" or "diverging"
    low: float
    high: float


def typical_range(values: np.ndarray) -> tuple[float, float] | None:
    """Limits for `(rows, steps)` values, or None if none is finite.

    The most extreme steps are set aside, and taken back if they lie within one span of the rest.
    """
    finite = np.where(np.isfinite(values), values, np.nan).astype(np.float64)
    finite = finite[:, ~np.isnan(finite).all(axis=0)]
    steps = finite.shape[1]
    if not steps:
        return None
    lows, highs = np.sort(np.nanmin(finite, axis=0)), np.sort(np.nanmax(finite, axis=0))
    aside = max(1, int(steps * OUTLIER_SHARE)) if steps >= 3 else 0
    low, high = float(lows[aside]), float(highs[-1 - aside])
    span = high - low
    if span <= 0:  # the rest is flat already
        return float(lows[0]), float(highs[-1])
    return float(lows[lows >= low - span][0]), float(highs[highs <= high + span][-1])


def color_scale(stat: str, phases: list[np.ndarray]) -> ColorScale:
    """One scale for a statistic's `(layers, steps)` values in each phase."""
    if stat in SHARES:
        return ColorScale("linear", 0.0, 1.0)
    low, high = joint_range(phases) or (0.0, 1.0)
    if low < 0 < high:
        reach = max(-low, high)
        return ColorScale("diverging", -reach, reach)
    if low >= 0:
        decades = joint_range([np.log10(np.where(v > 0, v, np.nan)) for v in phases])
        if decades and decades[1] - decades[0] >= LOGARITHMIC_FROM_DECADES:
            return ColorScale("log", math.pow(10, decades[0]), math.pow(10, decades[1]))
    if low == high:
        low, high = min(low, 0.0), max(high, 0.0) if high else 1.0
    return ColorScale("linear", low, high)


def joint_range(phases: list[np.ndarray]) -> tuple[float, float] | None:
    """Covers each phase's typical range. One or two steps cannot say what is typical."""
    telling = [values for values in phases if np.isfinite(values).any(axis=0).sum() >= 3]
    ranges = [found for values in telling or phases if (found := typical_range(values))]
    if not ranges:
        return None
    return min(low for low, _ in ranges), max(high for _, high in ranges)
