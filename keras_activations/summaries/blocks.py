"""Summaries of ordinary tensors in NumPy, for where there is no compiled kernel.

Each operation is a pass of its own, so `Passes` gets a block in parts that stay in the cache.
"""

import math

import numpy as np

from keras_activations.summaries import cells, counting, measures, reduce
from keras_activations.summaries.grid import Grid
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.passes import IN_NUMPY, Passes
from keras_activations.summaries.summary import Summary, merge

_VALUES_IN_A_BLOCK = 1 << 21
_ROWS_IN_A_BLOCK = 1 << 16  # each takes some ten numbers in float64
_VALUES_IN_A_PART = 1 << 18
_ORDINARY_EXPONENT = 8  # the fourth powers of such values need no scaling
_FAINT_ROW = 2.0**-50  # squared deviations whose own squares are about to vanish
_SWAMPED_ROW = 2.0**-6  # of the squared mean: with less variance, float32 has too few digits


def summarize(rows: np.ndarray, needs: Needs, passes: Passes = IN_NUMPY) -> Summary | None:
    """None for the rare tensor or need that is left to the general code."""
    if not reduce.suits_a_kernel(rows, needs):
        return None
    low, high = passes.range(rows)
    size = max(-low, high)
    if not (size == 0 or measures.SMALLEST <= size <= measures.LARGEST):  # or NaN
        return None
    with np.errstate(all="ignore"):
        blocks = _cut(rows, min(_VALUES_IN_A_BLOCK, _ROWS_IN_A_BLOCK * rows.shape[1]))
        summary = merge([_of_block(block, needs, low, high, passes) for block in blocks], 0)
    if needs.bins:
        summary.grid = _grid(rows, cells.table_for("float32", needs.bins), low, high, passes)
    return summary


def _cut(rows: np.ndarray, values: int) -> list[np.ndarray]:
    """Into equal runs of whole rows, with about so many values at most."""
    count = -(-rows.size // values)
    step = -(-len(rows) // count)
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _of_block(x: np.ndarray, needs: Needs, low: float, high: float, passes: Passes) -> Summary:
    """`low` and `high` are the whole tensor's."""
    summary = Summary(x.size, x.size, low, high)
    totals, parts = summary.totals, needs.parts
    if "unit_activity" in parts:
        totals["unit_nonzero"] = passes.nonzero_by_unit(x)
        totals["nonzero"] = int(totals["unit_nonzero"].sum())
    if not parts.isdisjoint(measures.ROW_PARTS):
        if x.shape[1] > 1:
            _add_rows(x, summary, passes)
        else:
            _add_column(x, summary)
        totals["filled_rows"] = len(x)
    if "unit_magnitude" in parts:
        totals["unit_magnitude"] = np.abs(x).sum(0, float)  # float32 drifts down a column
        totals["unit_finite"] = np.full(x.shape[1], len(x))
    if "unit_range" in parts:
        totals["unit_low"], totals["unit_high"] = x.min(0).astype(float), x.max(0).astype(float)
    if "float16_range" in parts:
        size = np.abs(x)
        vanishing = np.count_nonzero(size <= measures.FLOAT16_ROUNDS_TO_ZERO)
        totals["float16_underflow"] = vanishing - np.count_nonzero(size == 0)
        totals["float16_overflow"] = np.count_nonzero(size >= measures.FLOAT16_ROUNDS_TO_INFINITY)
    if needs.saturation:
        below, above = needs.saturation
        totals["saturated"] = np.count_nonzero((x <= below) | (x >= above))
    return summary


def _add_column(x: np.ndarray, summary: Summary) -> None:
    work, sizes = x.astype(float), float(np.abs(x).sum())
    total = float(work.sum())
    summary.mean = total / len(x)
    work -= summary.mean
    work *= work
    summary.squared_deviations = float(work.sum())
    summary.totals.update(row_max=total, row_norm=sizes, row_kurtosis=0.0, varied_rows=0)


def _add_rows(x: np.ndarray, summary: Summary, passes: Passes) -> None:
    units, exponent = x.shape[1], math.frexp(max(-summary.low, summary.high))[1]
    scale = 1.0 if abs(exponent) <= _ORDINARY_EXPONENT else 2.0**-exponent
    parts = _cut(x, _VALUES_IN_A_PART)
    found = [passes.of_rows(part if scale == 1 else part * np.float32(scale)) for part in parts]
    columns = zip(*found, strict=True)
    highs, means, second, fourth = (np.concatenate(each, dtype=float) for each in columns)
    is_doubtful = second < np.maximum(means * means * (units * _SWAMPED_ROW), _FAINT_ROW)
    if scale != 1:
        highs, means = x.max(1), means / scale  # a tiny maximum may have vanished
        second, fourth = second / scale**2, fourth / scale**4
    origin = float(x[0, 0])
    shifts = means - origin
    doubtful = np.flatnonzero(is_doubtful)
    for at in _cut(doubtful, max(_VALUES_IN_A_PART // units, 1)) if len(doubtful) else ():
        exact = x[at].astype(float)
        _, offsets, second[at], fourth[at] = IN_NUMPY.of_rows(exact - exact[:, :1])
        means[at], shifts[at] = exact[:, 0] + offsets, exact[:, 0] - origin + offsets
    shift, is_varied = shifts.mean(), second > 0
    summary.mean = float(origin + shift)
    summary.squared_deviations = float(second.sum() + units * np.square(shifts - shift).sum())
    summary.totals.update(
        row_max=float(highs.sum(dtype=float)),
        row_norm=float(np.sqrt(second + units * means * means).sum()),
        row_kurtosis=units * float((fourth / (second * second + ~is_varied)).sum()),
        varied_rows=np.count_nonzero(is_varied),
    )


def _grid(rows: np.ndarray, table: cells.Table, low: float, high: float, passes: Passes) -> Grid:
    first, last = cells.key(low), cells.key(high)
    shift = cells.shift_for(first, last, table.widest_shift, table.enough)
    # Bits are quicker than keys. -0.0 then falls outside the range, and is counted as zero.
    counts = passes.count_bits(_cut(rows, _VALUES_IN_A_PART), shift, table.length, low < 0)
    if low < 0:  # their bits grow with their size; a narrow range lies on one side of zero
        negative = counts[table.length // 2 * (shift == table.widest_shift) :]
        negative[:] = negative[::-1]
    return counting.grid_of(counts, table, shift, first >> shift, last >> shift, rows.size)
