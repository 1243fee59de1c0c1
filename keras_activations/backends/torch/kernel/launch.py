"""Launching the kernels on the current device and stream. Nothing here waits for the device."""

import functools
import math

import torch

from keras_activations.backends.protocol.tensors import Reduced
from keras_activations.backends.torch.kernel import reading, tiles
from keras_activations.backends.torch.kernel.by_rows import by_rows
from keras_activations.backends.torch.kernel.by_units import MOST_TILES_IN_A_JOB, by_units
from keras_activations.backends.torch.kernel.geometry import Geometry, Tile
from keras_activations.backends.torch.kernel.nonfinite import count_nonfinite
from keras_activations.summaries.needs import Needs

_PROGRAMS_FOR_A_PROCESSOR = 4  # its registers have room for two or four at a time
_LEAST_TILES = 4  # for a program of the second kernel, which has a table to add at its end
_COUNTED_AT_ONCE = 2048


class Plan:
    """The two launches for tensors of one geometry, worked out once: Keras' steps are often
    bound by Python, and not by the device."""

    def __init__(self, device: torch.device, shape: Geometry, tile: Tile, needs: Needs) -> None:
        layout, most = reading.Layout(needs, shape.units), _most_programs(device)
        row_tiles = shape.outer * -(-shape.inner // tile.rows)
        blocks, parts, shares = -(-shape.units // tile.units), min(row_tiles, most), 0
        if layout.table or layout.unit_words:
            shares = min(most // blocks, row_tiles // _LEAST_TILES)
            shares = max(shares, -(-row_tiles // MOST_TILES_IN_A_JOB))
        self._layout, self._size = layout, layout.words + parts * tiles.TOTAL_WORDS.value
        self._programs = (parts,), (max(min(blocks * shares, most), 1),)
        self._options = tiles.options(tile.rows * tile.units)

        in_vectors = [n // tile.vector for n in (shape.units, shape.outer_stride, shape.stride)]
        shared = shape.outer, shape.inner, *in_vectors, shape.repeats
        shared += layout.unit_words, layout.words
        counts_extremes = int(bool(needs.saturation) or "float16_range" in needs.parts)
        below, above = map(float, needs.saturation or (-math.inf, math.inf))
        self._of_rows = *shared, counts_extremes, below, above, *tile
        table = layout.table
        cells = (table.length, table.widest_shift, table.enough) if table else (0, 0, 0)
        self._of_units = *shared, parts, shares, *cells, *tile, "unit_range" in needs.parts

    def run(self, x: torch.Tensor, mask: torch.Tensor | None) -> Reduced:
        buffer = torch.empty(self._size, dtype=torch.int32, device=x.device)
        by_rows[self._programs[0]](x, mask, buffer, *self._of_rows, **self._options)
        by_units[self._programs[1]](x, mask, buffer, *self._of_units, **self._options)
        return Reduced(buffer[: self._layout.words], self._layout.read)


_plan = functools.lru_cache(4096)(Plan)


def summarize(
    x: torch.Tensor, mask: torch.Tensor | None, shape: Geometry, tile: Tile, needs: Needs
) -> Reduced:
    return _plan(x.device, shape, tile, needs).run(x, mask)


def count(x: torch.Tensor) -> Reduced:
    """Of the non-finite among adjacent values."""
    programs = min(max(x.numel() // _COUNTED_AT_ONCE, 1), _most_programs(x.device))
    buffer = torch.empty(programs, dtype=torch.int32, device=x.device)
    options = tiles.options(_COUNTED_AT_ONCE)
    count_nonfinite[(programs,)](x, buffer, x.numel(), _COUNTED_AT_ONCE, **options)
    return Reduced(buffer, functools.partial(reading.read_count, programs))


@functools.cache
def _most_programs(device: torch.device) -> int:
    if device.type != "cuda":  # the interpreter, which runs them one after another
        return 3
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return min(processors * _PROGRAMS_FOR_A_PROCESSOR, tiles.MOST_PROGRAMS.value)
