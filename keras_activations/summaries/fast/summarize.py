"""A summary from the compiled kernels, equal to the one that `reduce` gives."""

import math

import numpy as np

from keras_activations.summaries import grid as grids
from keras_activations.summaries import measures
from keras_activations.summaries.fast import bit_planes, kernels
from keras_activations.summaries.fast.one_pass import SMALLEST, one_pass
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.summary import Summary

BY_PLANES = bit_planes.pay_here()
_ROW_PARTS = frozenset({"moments", "row_max", "row_norm", "row_kurtosis"})
_PARTS = _ROW_PARTS | {"unit_activity", "unit_magnitude", "float16_range"}
_ABOVE_FLOAT16_ZERO = float(
    np.nextafter(np.float32(measures.FLOAT16_ROUNDS_TO_ZERO), np.float32(1))
)


def summarize(rows: np.ndarray, needs: Needs) -> Summary | None:
    """None for the rare tensor or need that the kernels leave to the general code."""
    if rows.dtype != np.float32 or not rows.size or needs.functions or not needs.parts <= _PARTS:
        return None
    x, units = rows.ravel(), rows.shape[1]
    of_rows, of_units = not needs.parts.isdisjoint(_ROW_PARTS), "unit_activity" in needs.parts
    low, high, (exponent, first, counts), row_totals, nonzero = one_pass(
        x, units, needs.bins, BY_PLANES, of_rows, of_units
    )
    if math.isnan(low) or 0 < max(-low, high) < SMALLEST:
        return None
    summary = Summary(x.size, x.size, low, high)
    totals = summary.totals
    if needs.bins:
        used = grids.bucket_of(high, exponent) - first + 1
        summary.grid = grids.Grid(exponent, first, counts[:used])
    if of_rows:
        summary.mean, summary.squared_deviations, *sums = row_totals
        totals.update(
            zip(("row_max", "row_norm", "row_kurtosis", "varied_rows"), sums, strict=True)
        )
        totals["filled_rows"] = len(rows)
    if of_units:
        totals["unit_nonzero"], totals["nonzero"] = nonzero, int(nonzero.sum())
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
