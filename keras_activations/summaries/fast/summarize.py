"""Summaries from the compiled kernels, equal to those that `reduce` gives."""

import functools
import math
from collections.abc import Iterator, Sequence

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
    calls: list[list[int]] = [[]]  # the first is for all small tensors
    for at, (rows, needs) in enumerate(tasks):
        if reduce.suits_a_kernel(rows, needs):
            if rows.size < _VALUES_FOR_A_CALL:
                calls[0].append(at)
            else:
                calls.append([at])
    for call in filter(None, calls):
        for at, summary in zip(call, _in_one_call([tasks[at] for at in call], team), strict=True):
            found[at] = summary
    return found


@functools.cache
def _plan(parts: frozenset[str], bins: int) -> tuple[int, ...]:
    table = cells.table_for("float32", bins)
    counting = (table.length, table.widest_shift, table.enough) if bins else (0, 0, 0)
    return *counting, not parts.isdisjoint(measures.ROW_PARTS), "unit_activity" in parts


class _Reader:
    def __init__(self, vector: np.ndarray) -> None:
        self._vector, self._stop = vector, 0

    def next(self, count: float) -> np.ndarray:
        start, self._stop = self._stop, self._stop + int(count)
        return self._vector[start : self._stop]


def _in_one_call(tasks: Sequence[Task], team: Team) -> Iterator[Summary | None]:
    plans = [(x.size, n.bins, x.shape[1], *_plan(n.parts, n.bins)) for x, n in tasks]
    first = tasks[0][0]
    shares = min(team.size, first.size // _VALUES_FOR_A_SHARE, len(first) // _ROWS_FOR_A_SHARE)
    threads = (team.entry, shares) if shares > 1 else (0, 1)
    values = first.ravel() if len(tasks) == 1 else np.concatenate([x for x, _ in tasks], None)
    numbers, *vectors = several(TAKE_SHARES, *threads, values, np.array(plans, np.int64))
    ends, tallies, edges, counts = map(_Reader, vectors)
    for (rows, needs), plan, own in zip(tasks, plans, numbers.tolist(), strict=True):
        low, high, nonzero, used, buckets, mean, deviations, highs, norms, kurtoses, varied = own
        size, bins, units, _, _, _, of_rows, of_units = plan
        summary = Summary(size, size, low, high)
        if bins:
            summary.grid = Grid(ends.next(used), ends.next(used), tallies.next(used))
        if buckets:
            summary.chosen = bins, Histogram(edges.next(buckets + 1), counts.next(buckets))
        if of_rows:
            summary.mean, summary.squared_deviations = mean, deviations
            summary.totals = {
                "row_max": highs,
                "row_norm": norms,
                "row_kurtosis": kurtoses,
                "varied_rows": varied,
                "filled_rows": len(rows),
            }
        if of_units:
            summary.totals["unit_nonzero"] = tallies.next(units)
            summary.totals["nonzero"] = int(nonzero)
        if math.isnan(low) or 0 < max(-low, high) < measures.SMALLEST:
            yield None
            continue
        if needs.saturation or not needs.parts.isdisjoint(_RARE_PARTS):
            _add_rare_parts(rows, needs, summary)
        yield summary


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
