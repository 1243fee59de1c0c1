"""A summary from the compiled kernels, equal to the one that `reduce` gives."""

import math

import numpy as np

from keras_activations.summaries import grid as grids
from keras_activations.summaries import measures
from keras_activations.summaries.fast import kernels
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.summary import Summary

_ROW_PARTS = frozenset({"moments", "row_max", "row_norm", "row_kurtosis"})
_PARTS = _ROW_PARTS | {"unit_activity", "unit_magnitude", "float16_range"}
# Beyond these magnitudes, float32 differences or scales would leave float32's range.
_SMALLEST, _LARGEST = 2.0**-90, 2.0**100
_ABOVE_FLOAT16_ZERO = float(
    np.nextafter(np.float32(measures.FLOAT16_ROUNDS_TO_ZERO), np.float32(1))
)


def summarize(rows: np.ndarray, needs: Needs) -> Summary | None:
    """None for the rare tensor or need that the kernels leave to the general code."""
    if rows.dtype != np.float32 or not rows.size or needs.functions or not needs.parts <= _PARTS:
        return None
    x, units = rows.ravel(), rows.shape[1]
    low, high = kernels.value_range(x)
    if not (low >= -_LARGEST and high <= _LARGEST) or 0 < max(-low, high) < _SMALLEST:
        return None
    summary = Summary(x.size, x.size, low, high)
    totals = summary.totals
    if needs.bins:
        exponent = max(grids.exponent_for(low, high, needs.bins), -126)
        first = grids.bucket_of(low, exponent)
        buckets = grids.bucket_of(high, exponent) - first + 1
        counts = kernels.bucket_counts(x, math.ldexp(1, -exponent), first, buckets)
        summary.grid = grids.Grid(exponent, first, counts)
    if needs.parts & _ROW_PARTS:
        summary.mean, summary.squared_deviations, *sums = kernels.row_totals(
            x, units, max(-low, high)
        )
        totals.update(
            zip(("row_max", "row_norm", "row_kurtosis", "varied_rows"), sums, strict=True)
        )
        totals["filled_rows"] = len(rows)
    if "unit_activity" in needs.parts:
        totals["unit_nonzero"] = kernels.unit_nonzero(x, units)
        totals["nonzero"] = int(totals["unit_nonzero"].sum())
    if "unit_magnitude" in needs.parts:
        totals["unit_magnitude"] = kernels.unit_magnitude(x, units)
        totals["unit_finite"] = np.full(units, len(rows))
    if "float16_range" in needs.parts:
        surviving = kernels.count_beyond(x, -_ABOVE_FLOAT16_ZERO, _ABOVE_FLOAT16_ZERO)
        totals["float16_underflow"] = int(np.count_nonzero(x != 0)) - surviving
        limit = measures.FLOAT16_ROUNDS_TO_INFINITY
        totals["float16_overflow"] = kernels.count_beyond(x, -limit, limit)
    if needs.saturation:
        totals["saturated"] = kernels.count_beyond(x, *needs.saturation)
    return summary
