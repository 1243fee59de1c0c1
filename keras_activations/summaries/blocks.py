"""Summaries of ordinary tensors in NumPy, for where there is no compiled kernel.

NumPy makes a pass for each operation, so it gets blocks that stay in the cache. Nothing here calls
BLAS, whose threads would spin beside the framework's.
"""

import math
from typing import Any

import numpy as np

from keras_activations.summaries import cells, counting, measures, reduce
from keras_activations.summaries.grid import Grid
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.summary import Summary, merge

_VALUES_IN_A_BLOCK = 1 << 18
_SHORT_ROW = 128  # NumPy takes longer to begin a shorter row than to transpose it
_LONG_ROW = 1024  # a longer one is added in pairs, or its sum would drift
_ORDINARY_EXPONENT = 8  # the fourth powers of such values need no scaling
_FAINT_ROW = 2.0**-50  # squared deviations whose own squares are about to vanish
_SWAMPED_ROW = 2.0**-6  # of the squared mean: with less variance, float32 has too few digits


def summarize(rows: np.ndarray, needs: Needs) -> Summary | None:
    """None for the rare tensor or need that is left to the general code."""
    if not reduce.suits_a_kernel(rows, needs):
        return None
    low, high = float(rows.min()), float(rows.max())
    size = max(-low, high)
    if not (size == 0 or measures.SMALLEST <= size <= measures.LARGEST):  # or NaN
        return None
    count = -(-rows.size // _VALUES_IN_A_BLOCK)
    step = -(-len(rows) // count)
    blocks = [rows[start : start + step] for start in range(0, len(rows), step)]
    with np.errstate(all="ignore"):
        summary = merge([_of_block(block, needs, low, high) for block in blocks], 0)
    if needs.bins:
        summary.grid = _grid(blocks, cells.table_for("float32", needs.bins), low, high)
    return summary


def _of_block(x: np.ndarray, needs: Needs, low: float, high: float) -> Summary:
    """`low` and `high` are the whole tensor's."""
    summary = Summary(x.size, x.size, low, high)
    totals, parts = summary.totals, needs.parts
    if x.shape[1] < _SHORT_ROW and parts:
        x = np.asfortranarray(x)
    if not parts.isdisjoint(measures.ROW_PARTS):
        (_add_rows if x.shape[1] > 1 else _add_column)(x, summary)
        totals["filled_rows"] = len(x)
    if "unit_activity" in parts:
        narrowest = np.min_scalar_type(len(x))
        totals["unit_nonzero"] = (x != 0).view(np.uint8).sum(0, narrowest).astype(np.int64)
        totals["nonzero"] = int(totals["unit_nonzero"].sum())
    if "unit_magnitude" in parts:
        totals["unit_magnitude"] = np.abs(x).sum(0).astype(float)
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


def _add_rows(x: np.ndarray, summary: Summary) -> None:
    units, highs, exponent = x.shape[1], x.max(1), math.frexp(max(-summary.low, summary.high))[1]
    scale = 1.0 if abs(exponent) <= _ORDINARY_EXPONENT else 2.0**-exponent
    means, second, fourth = _powers(x if scale == 1 else x * np.float32(scale))
    is_doubtful = second < np.maximum(means * means * (units * _SWAMPED_ROW), _FAINT_ROW)
    means, second, fourth = means / scale, second / scale**2, fourth / scale**4
    origin = float(x[0, 0])
    shifts = means - origin
    if len(at := np.flatnonzero(is_doubtful)):
        exact = x[at].astype(float)
        offsets, second[at], fourth[at] = _powers(exact - exact[:, :1])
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


def _powers(x: np.ndarray) -> list[np.ndarray]:
    """Each row's mean, and its sums of deviations to the second and the fourth power."""
    means = _row_sums(x) / x.dtype.type(x.shape[1])
    work = x - means[:, None]
    work *= work
    second = _row_sums(work)
    work *= work
    return [each.astype(float) for each in (means, second, _row_sums(work))]


def _row_sums(x: np.ndarray) -> Any:
    return np.einsum("ru->r", x) if x.shape[1] <= _LONG_ROW else x.sum(1)


def _grid(blocks: list[np.ndarray], table: cells.Table, low: float, high: float) -> Grid:
    first, last = cells.key(low), cells.key(high)
    shift = cells.shift_for(first, last, table.widest_shift, table.enough)
    counts = np.zeros(table.length, np.int64)
    for block in blocks:
        bits = block.view(np.int32).ravel()
        if low < 0:
            signs, keys = bits >> 31, bits & 0x7FFFFFFF
            keys ^= signs
            keys -= signs
            keys >>= shift
        else:  # bits may pass for keys: -0.0 then falls outside the range, and is counted as zero
            keys = bits >> shift
        keys &= table.length - 1
        counts += np.bincount(keys, minlength=table.length)
    finite = sum(block.size for block in blocks)
    return counting.grid_of(counts, table, shift, first >> shift, last >> shift, finite)
