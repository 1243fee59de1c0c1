"""Summaries from the compiled kernels, equal to those that `reduce` gives."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from keras_activations.records import Histogram
from keras_activations.summaries import cells, measures, reduce
from keras_activations.summaries.fast import kernels
from keras_activations.summaries.fast.one_pass import TAKE_SHARES
from keras_activations.summaries.fast.several import several
from keras_activations.summaries.grid import Grid
from keras_activations.summaries.host import Task
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.summary import Summary
from keras_activations.summaries.team import Team

_VALUES_FOR_A_SHARE = 1 << 14
_ROWS_FOR_A_SHARE = 8  # each share keeps a count for every unit
_VALUES_FOR_A_CALL = 1 << 14  # a smaller tensor is quicker to copy than to call the kernel for
_RARE_PARTS = frozenset({"unit_magnitude", "unit_range", "float16_range"})
_ABOVE_FLOAT16_ZERO = float(
    np.nextafter(np.float32(measures.FLOAT16_ROUNDS_TO_ZERO), np.float32(1))
)


def summarize(tasks: Sequence[Task], team: Team) -> list[Summary | None]:
    """None for the rare tensor or need that the kernels leave to the general code."""
    found: list[Summary | None] = [None] * len(tasks)
    small = []
    for at, (rows, needs) in enumerate(tasks):
        if reduce.suits_a_kernel(rows, needs):
            if rows.size < _VALUES_FOR_A_CALL and len(tasks) > 1:
                small.append(at)
            else:
                found[at] = _alone(rows, needs, team)
    if small:
        for at, summary in zip(small, _together([tasks[at] for at in small]), strict=True):
            found[at] = summary
    return found


def _alone(rows: np.ndarray, needs: Needs, team: Team) -> Summary | None:
    shares = min(team.size, rows.size // _VALUES_FOR_A_SHARE, len(rows) // _ROWS_FOR_A_SHARE)
    entry, shares = (team.entry, shares) if shares > 1 else (0, 1)
    plan = _plan(rows.shape, needs.parts, needs.bins)
    return _read([(rows, needs)], several(TAKE_SHARES, entry, shares, rows.ravel(), plan))[0]


def _together(tasks: Sequence[Task]) -> list[Summary | None]:
    values = np.concatenate([rows for rows, _ in tasks], None)
    plans = np.concatenate([_plan(rows.shape, needs.parts, needs.bins) for rows, needs in tasks])
    return _read(tasks, several(TAKE_SHARES, 0, 1, values, plans))


@functools.lru_cache(maxsize=1024)
def _plan(shape: tuple[int, int], parts: frozenset[str], bins: int) -> np.ndarray:
    table = cells.table_for("float32", bins)
    counting = (table.length, table.widest_shift, table.enough) if bins else (0, 0, 0)
    wanted = not parts.isdisjoint(measures.ROW_PARTS), "unit_activity" in parts
    return np.array([[math.prod(shape), bins, shape[1], *counting, *wanted]], np.int64)


def _read(tasks: Sequence[Task], returned: Sequence[np.ndarray]) -> list[Summary | None]:
    numbers, ends, tallies, edges, counts = returned
    found: list[Summary | None] = []
    cell = tally = edge = bucket = 0  # where the next tensor's stretches begin
    for (rows, needs), own in zip(tasks, numbers.tolist(), strict=True):
        low, high, nonzero, used, buckets, mean, deviations, highs, norms, kurtoses, varied = own
        summary = Summary(rows.size, rows.size, low, high, 0.0, 0.0, totals := {})
        if needs.bins:
            middle, stop, after = cell + int(used), cell + 2 * int(used), tally + int(used)
            summary.grid = Grid(ends[cell:middle], ends[middle:stop], tallies[tally:after])
            cell, tally = stop, after
        if buckets:
            stop, after = edge + int(buckets) + 1, bucket + int(buckets)
            summary.chosen = needs.bins, Histogram(edges[edge:stop], counts[bucket:after])
            edge, bucket = stop, after
        if not needs.parts.isdisjoint(measures.ROW_PARTS):
            summary.mean, summary.squared_deviations = mean, deviations
            totals["row_max"], totals["row_norm"], totals["row_kurtosis"] = highs, norms, kurtoses
            totals["varied_rows"], totals["filled_rows"] = varied, len(rows)
        if "unit_activity" in needs.parts:
            after = tally + rows.shape[1]
            totals["unit_nonzero"], totals["nonzero"] = tallies[tally:after], int(nonzero)
            tally = after
        is_good = not (math.isnan(low) or 0 < max(-low, high) < measures.SMALLEST)
        if is_good and (needs.saturation or not needs.parts.isdisjoint(_RARE_PARTS)):
            _add_rare_parts(rows, needs, summary)
        found.append(summary if is_good else None)
    return found


def _add_rare_parts(rows: np.ndarray, needs: Needs, summary: Summary) -> None:
    x, units, totals = rows.ravel(), rows.shape[1], summary.totals
    if "unit_magnitude" in needs.parts or "unit_range" in needs.parts:
        totals["unit_magnitude"], totals["unit_low"], totals["unit_high"] = kernels.by_unit(
            x, units
        )
        totals["unit_finite"] = np.full(units, len(rows))
    if "float16_range" in needs.parts:
        surviving = kernels.count_beyond(x, -_ABOVE_FLOAT16_ZERO, _ABOVE_FLOAT16_ZERO)
        totals["float16_underflow"] = int(np.count_nonzero(x != 0)) - surviving
        limit = measures.FLOAT16_ROUNDS_TO_INFINITY
        totals["float16_overflow"] = kernels.count_beyond(x, -limit, limit)
    if needs.saturation:
        totals["saturated"] = kernels.count_beyond(x, *needs.saturation)
