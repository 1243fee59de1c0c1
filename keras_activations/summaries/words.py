"""A vector of 32-bit words that has come from a step, read from front to back."""

import collections

import numpy as np

from keras_activations.summaries import counting, fast
from keras_activations.summaries.counting import Layout
from keras_activations.summaries.grid import Grid
from keras_activations.summaries.summary import Summary

INT32, UINT32, FLOAT32, FLOAT64 = map(np.dtype, ("int32", "uint32", "float32", "float64"))


class Words:
    """Grids wait for `finish`, since a hundred at once take little longer than one.

    On an accelerator, the host's work for each tensor can outlast the device's.
    """

    def __init__(self, array: np.ndarray, start: int = 0) -> None:
        self.at, self._array = start, array
        self._waiting: dict[tuple[Layout, bool], list[tuple[Summary, tuple[int, ...]]]]
        self._waiting = collections.defaultdict(list)

    def take(self, count: int, dtype: np.dtype) -> np.ndarray:
        """A view, which would keep the whole vector in memory."""
        start, self.at = self.at, self.at + count * dtype.itemsize // 4
        return self._array[start : self.at].view(dtype)

    def take_grid(
        self, summary: Summary, layout: Layout, wide: bool, shift: int, first: int, last: int
    ) -> None:
        """The cells from `first` to `last` are in use."""
        if summary.finite:
            span = self.at, shift, first, last, summary.finite
            self._waiting[layout, wide].append((summary, span))
        self.at += layout.words(wide)

    def finish(self) -> None:
        while self._waiting:
            (layout, wide), waiting = self._waiting.popitem()
            summaries, spans = zip(*waiting, strict=True)
            grids = self._grids(layout, wide, np.array(spans, np.int64))
            for summary, grid in zip(summaries, grids, strict=True):
                summary.grid = grid

    def _grids(self, layout: Layout, wide: bool, spans: np.ndarray) -> list[Grid]:
        table, length = layout.table, layout.words(wide)
        if layout.kept_edges:
            words = self._array[spans[:, :1] + np.arange(length)]
            return counting.grids_of_thinned(words, layout, spans[:, 1:])
        if table.key == "int32" and not wide and (kernels := fast.loader().kernels()):
            return kernels.grids(self._array, spans, table.length)
        dtype = np.int64 if wide else np.uint32
        return [
            counting.grid_of(self._array[start : start + length].view(dtype), table, *span)
            for start, *span in spans.tolist()
        ]
