"""The kernels' words, read back on the host."""

import functools
from typing import Any, NamedTuple

import numpy as np

from keras_activations.backends.torch.kernel import tiles
from keras_activations.summaries import cells, counting
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.summary import Summary

# Each part's single numbers: their name, type and place.
_TOTALS: dict[str, list[tuple[str, type, Any]]] = {
    "row_max": [("row_max", float, tiles.ROW_MAX), ("filled_rows", int, tiles.FILLED_ROWS)],
    "row_norm": [("row_norm", float, tiles.ROW_NORM), ("filled_rows", int, tiles.FILLED_ROWS)],
    "row_kurtosis": [
        ("row_kurtosis", float, tiles.ROW_KURTOSIS),
        ("varied_rows", int, tiles.VARIED_ROWS),
    ],
    "float16_range": [
        ("float16_underflow", int, tiles.UNDERFLOW),
        ("float16_overflow", int, tiles.OVERFLOW),
    ],
}
# Where each part's words for a unit end.
_UNIT_WORDS = {
    "unit_activity": tiles.UNIT_FINITE.value,
    "unit_magnitude": tiles.UNIT_RANGE.value,
    "unit_range": tiles.UNIT_WORDS.value,
}
PARTS = frozenset({"moments", *_TOTALS, *_UNIT_WORDS})


class Layout(NamedTuple):
    needs: Needs
    units: int
    unit_words: int
    table: cells.Table | None
    words: int

    def read(self, words: np.ndarray, start: int) -> tuple[Summary, int]:
        units_at = start + tiles.TOTAL_WORDS.value
        table_at = units_at + self.unit_words * self.units
        numbers = words[start:units_at].view(np.float64).tolist()
        finite, rows, low, high, shift = (
            int(numbers[at.value])
            for at in (tiles.FINITE, tiles.KEPT_ROWS, tiles.LOW, tiles.HIGH, tiles.SHIFT)
        )
        summary = Summary(rows * self.units, finite)
        summary.low, summary.high = _values(np.array([low, high])).tolist()
        if "moments" in self.needs.parts:
            summary.mean = numbers[tiles.MEAN.value]
            summary.squared_deviations = numbers[tiles.SQUARED_DEVIATIONS.value]
        for part in self.needs.parts:
            for name, kind, at in _TOTALS.get(part, ()):
                summary.totals[name] = kind(numbers[at.value])
        if self.needs.saturation:
            summary.totals["saturated"] = int(numbers[tiles.SATURATED.value])
        summary.totals |= self._of_units(words[units_at:table_at].reshape(-1, self.units))
        if self.table and finite:
            table = words[table_at : table_at + self.table.length].view(np.uint32)
            ends = low >> shift, high >> shift
            summary.grid = counting.grid_of(table, self.table, shift, *ends, finite)
        return summary, start + self.words

    def _of_units(self, words: np.ndarray) -> dict[str, Any]:
        """Copies, so that the step's pinned memory can be used again."""
        totals: dict[str, Any] = {}
        if "unit_activity" in self.needs.parts:
            totals["unit_nonzero"] = nonzero = words[tiles.UNIT_NONZERO.value].astype(np.int64)
            totals["nonzero"] = int(nonzero.sum())
        if "unit_magnitude" in self.needs.parts:
            magnitude = words[tiles.UNIT_MAGNITUDE.value : tiles.UNIT_RANGE.value]
            totals["unit_magnitude"] = magnitude.flatten().view(np.float64)
            totals["unit_finite"] = words[tiles.UNIT_FINITE.value].astype(np.int64)
        if "unit_range" in self.needs.parts:
            high, negated_low = words[tiles.UNIT_RANGE.value :].astype(np.int64)
            totals["unit_low"], totals["unit_high"] = _values(-negated_low), _values(high)
        return totals


@functools.lru_cache(4096)
def layout_for(needs: Needs, units: int) -> Layout:
    unit_words = max((_UNIT_WORDS.get(part, 0) for part in needs.parts), default=0)
    table = cells.table_for("float32", needs.bins) if needs.bins else None
    words = tiles.TOTAL_WORDS.value + unit_words * units + (table.length if table else 0)
    return Layout(needs, units, unit_words, table, words + words % 2)  # float64 comes after them


def read_count(programs: int, words: np.ndarray, start: int) -> tuple[int, int]:
    return int(words[start : start + programs].view(np.uint32).sum()), start + programs


def _values(keys: np.ndarray) -> np.ndarray:
    is_infinite = np.abs(keys) == tiles.INFINITY.value
    return np.where(is_infinite, np.copysign(np.inf, keys), cells.float32_values(keys))
