"""The kernels' words, read back on the host."""

import operator
from typing import Any

import numpy as np

from keras_activations.backends.torch.kernel import tiles
from keras_activations.summaries import cells, counting
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.summary import Summary
from keras_activations.summaries.words import FLOAT64, INT32, UINT32, Words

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
_OF_EVERY_TENSOR = operator.itemgetter(
    *(at.value for at in (tiles.FINITE, tiles.KEPT_ROWS, tiles.LOW, tiles.HIGH, tiles.SHIFT))
)
_MOMENTS = operator.itemgetter(tiles.MEAN.value, tiles.SQUARED_DEVIATIONS.value)
_NUMBERS = tiles.TOTAL_WORDS.value // 2


class Layout:
    """Of the words that the kernels give for these needs and so many units."""

    def __init__(self, needs: Needs, units: int) -> None:
        self._parts, self._units = needs.parts, units
        self._counts = counting.layout_for("float32", needs.bins, False) if needs.bins else None
        self.table = self._counts and self._counts.table
        self.unit_words = max((_UNIT_WORDS.get(part, 0) for part in needs.parts), default=0)
        used = tiles.TOTAL_WORDS.value + self.unit_words * units
        used += self.table.length if self.table else 0
        self._padding = used % 2  # float64 comes after them
        self.words = used + self._padding
        totals = [total for part in needs.parts for total in _TOTALS.get(part, ())]
        totals += [("saturated", int, tiles.SATURATED)] * bool(needs.saturation)
        self._totals = list({name: (name, kind, at.value) for name, kind, at in totals}.values())

    def read(self, words: Words) -> Summary:
        numbers = words.take(_NUMBERS, FLOAT64).tolist()
        finite, rows, low, high, shift = map(int, _OF_EVERY_TENSOR(numbers))
        ends = cells.float32_value(low), cells.float32_value(high)
        summary = Summary(rows * self._units, finite, *ends)
        if "moments" in self._parts:
            summary.mean, summary.squared_deviations = _MOMENTS(numbers)
        for name, kind, at in self._totals:
            summary.totals[name] = kind(numbers[at])
        if self.unit_words:
            of_units = words.take(self.unit_words * self._units, INT32)
            self._add_units(of_units.reshape(-1, self._units), summary.totals)
        if self._counts:
            words.take_grid(summary, self._counts, False, shift, low >> shift, high >> shift)
        words.at += self._padding
        return summary

    def _add_units(self, words: np.ndarray, totals: dict[str, Any]) -> None:
        """Copies, so that the step's pinned memory can be used again."""
        if "unit_activity" in self._parts:
            totals["unit_nonzero"] = nonzero = words[tiles.UNIT_NONZERO.value].astype(np.int64)
            totals["nonzero"] = int(nonzero.sum())
        if "unit_magnitude" in self._parts:
            magnitude = words[tiles.UNIT_MAGNITUDE.value : tiles.UNIT_RANGE.value]
            totals["unit_magnitude"] = magnitude.flatten().view(np.float64)
            totals["unit_finite"] = words[tiles.UNIT_FINITE.value].astype(np.int64)
        if "unit_range" in self._parts:
            high, negated_low = words[tiles.UNIT_RANGE.value :].astype(np.int64)
            totals["unit_low"], totals["unit_high"] = _values(-negated_low), _values(high)


def read_count(programs: int, words: Words) -> int:
    return int(words.take(programs, UINT32).sum())


def _values(keys: np.ndarray) -> np.ndarray:
    is_infinite = np.abs(keys) == tiles.INFINITY.value
    return np.where(is_infinite, np.copysign(np.inf, keys), cells.float32_values(keys))
