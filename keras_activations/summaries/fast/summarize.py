"""Summaries from the compiled kernels, equal to those that `reduce` gives."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_activations.summaries import cells, measures, reduce
from keras_activations.summaries.fast import kernels
from keras_activations.summaries.fast.one_pass import TAKE_SHARES
from keras_activations.summaries.fast.several import several
from keras_activations.summaries.grid import Grid
from keras_activations.summaries.host import Task
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.summary import Summary
from keras_activations.summaries.team import Team

Shape = tuple[int, ...]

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


def start(rows: np.ndarray, needs: Needs, team: Team) -> Callable[[], Summary] | None:
    """Reads the values, and leaves the rest to the function that it returns."""
    if not reduce.suits_a_kernel(rows, needs):
        return None
    shape = rows.shape
    plan = _plan(shape, needs.parts, needs.bins)
    returned = several(TAKE_SHARES, *_threads(rows, team), rows.ravel(), plan)
    if math.isnan(returned[0].item(0)):
        return None
    rare = _rare_totals(rows, needs) if _has_rare_parts(needs) else {}

    def finish() -> Summary:
        [summary] = _read([(shape, needs)], returned)
        summary.totals |= rare
        return summary

    return finish


def _in_one_call(tasks: Sequence[Task], team: Team) -> Iterator[Summary | None]:
    first, shapes = tasks[0][0], [(rows.shape, needs) for rows, needs in tasks]
    values = first.ravel() if len(tasks) == 1 else np.concatenate([x for x, _ in tasks], None)
    plans = np.concatenate([_plan(shape, n.parts, n.bins) for shape, n in shapes])
    returned = several(TAKE_SHARES, *_threads(first, team), values, plans)
    for (rows, needs), summary in zip(tasks, _read(shapes, returned), strict=True):
        is_done = not math.isnan(summary.low)
        if is_done and _has_rare_parts(needs):
            summary.totals |= _rare_totals(rows, needs)
        yield summary if is_done else None


def _threads(rows: np.ndarray, team: Team) -> tuple[int, int]:
    shares = min(team.size, rows.size // _VALUES_FOR_A_SHARE, len(rows) // _ROWS_FOR_A_SHARE)
    return (team.entry, shares) if shares > 1 else (0, 1)


@functools.lru_cache(maxsize=1024)
def _plan(shape: Shape, parts: frozenset[str], bins: int) -> np.ndarray:
    table = cells.table_for("float32", bins)
    counting = (table.length, table.widest_shift, table.enough) if bins else (0, 0, 0)
    wanted = not parts.isdisjoint(measures.ROW_PARTS), "unit_activity" in parts
    return np.array([[math.prod(shape), shape[1], *counting, *wanted]], np.int64)


def _read(shapes: Sequence[tuple[Shape, Needs]], returned: Sequence[np.ndarray]) -> list[Summary]:
    numbers, ends, tallies = returned
    found = []
    cell = tally = 0  # where the next tensor's stretches begin
    for ((rows, units), needs), own in zip(shapes, numbers.tolist(), strict=True):
        low, high, nonzero, used, mean, deviations, highs, norms, kurtoses, varied = own
        totals: dict[str, Any] = {}
        summary = Summary(rows * units, rows * units, low, high, 0.0, 0.0, totals)
        if needs.bins:
            middle, stop, after = cell + int(used), cell + 2 * int(used), tally + int(used)
            summary.grid = Grid(ends[cell:middle], ends[middle:stop], tallies[tally:after])
            cell, tally = stop, after
        if not needs.parts.isdisjoint(measures.ROW_PARTS):
            summary.mean, summary.squared_deviations = mean, deviations
            totals["row_max"], totals["row_norm"], totals["row_kurtosis"] = highs, norms, kurtoses
            totals["varied_rows"], totals["filled_rows"] = varied, rows
        if "unit_activity" in needs.parts:
            after = tally + units
            totals["unit_nonzero"], totals["nonzero"] = tallies[tally:after], int(nonzero)
            tally = after
        found.append(summary)
    return found


def _has_rare_parts(needs: Needs) -> bool:
    return needs.saturation is not None or not needs.parts.isdisjoint(_RARE_PARTS)


def _rare_totals(rows: np.ndarray, needs: Needs) -> dict[str, Any]:
    x, units = rows.ravel(), rows.shape[1]
    totals: dict[str, Any] = {}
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
    return totals
