"""Compiled loops over finite float32 values. They release the GIL, and are cached on disk.

Indices are unsigned or run over slices from zero: a possibly negative one would stop Numba from
vectorizing the loop.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import float32, float64, int64, types, uint64

from keras_activations.summaries.fast import lanes
from keras_activations.summaries.fast.lanes import WIDTH

Array = np.ndarray
_VALUES = types.Array(float32, 1, "C", readonly=True)
_BLOCK = 2048
_PAIRED_BUCKETS = 64
_ROW_BLOCK = 128
# Deviations are brought to about 2^24, where fourth powers have the most room in both directions.
_DEVIATION_EXPONENT = 24
_FAINT_ROW = 2.0**-50


def _kernel(*argument_types: Any) -> Callable[[Any], Any]:
    options = {"nogil": True, "error_model": "numpy"}  # no fastmath: it would undo exact shifts

    def compile_now(function: Any) -> Any:
        try:
            return numba.njit([argument_types], cache=True, **options)(function)
        except (RuntimeError, OSError):  # nowhere to keep the cache
            return numba.njit([argument_types], **options)(function)

    return compile_now


@_kernel(_VALUES)
def value_range(x: Array) -> tuple[float, float]:
    """One end is not finite if any value is not. Floats order as their bits do, sign aside."""
    bits = x.view(np.int32)
    low, high = np.int32(0x7FFFFFFF), np.int32(-0x80000000)
    for at in range(len(bits)):
        key = np.int32(bits[at] ^ ((bits[at] >> 31) & 0x7FFFFFFF))
        low, high = min(low, key), max(high, key)
    ends = np.array([low, high], np.int32)
    for at in range(2):
        ends[at] ^= (ends[at] >> 31) & 0x7FFFFFFF
    return ends.view(np.float32)[0], ends.view(np.float32)[1]


@numba.njit(inline="always")
def _index(value: Any, scale: Any, first: Any) -> Any:
    bucket = np.floor(value * scale)
    if value < 0:  # the product may have rounded to zero
        bucket = min(bucket, float32(-1))
    return np.int32(bucket - first)


@_kernel(_VALUES, float32, float32, int64)
def bucket_counts(x: Array, scale: float, first: float, buckets: int) -> Array:
    counts = np.zeros(buckets, np.int64)
    done = 0
    if buckets <= _PAIRED_BUCKETS and len(x) >= 4 * _BLOCK:
        # Incrementing memory is the bottleneck, so each increment counts a pair of values. Two
        # tables let a run of equal pairs, as after a ReLU, overlap.
        cells = _PAIRED_BUCKETS * _PAIRED_BUCKETS
        tables = np.zeros(2 * cells, np.uint32)
        pairs = np.empty(_BLOCK // 2, np.uint32)
        while done + _BLOCK <= len(x):
            left, right = x[done : done + _BLOCK // 2], x[done + _BLOCK // 2 : done + _BLOCK]
            for at in range(_BLOCK // 2):
                pair = _index(left[at], scale, first) * 64 + _index(right[at], scale, first)
                pairs[at] = (pair & (cells - 1)) * 2 + (at & 1)
            for at in range(0, _BLOCK // 2, 4):
                for lane in range(4):
                    tables[pairs[uint64(at + lane)]] += np.uint32(1)
            done += _BLOCK
        for row in range(buckets):
            cell = tables[row * 2 * _PAIRED_BUCKETS :]
            in_row = 0
            for column in range(buckets):
                count = cell[2 * column] + cell[2 * column + 1]
                counts[column] += count
                in_row += count
            counts[row] += in_row
    indices = np.empty(_BLOCK, np.uint32)
    while done < len(x):
        block = x[done : done + _BLOCK]
        for at in range(len(block)):
            indices[at] = min(np.uint32(_index(block[at], scale, first)), np.uint32(buckets - 1))
        for at in range(len(block)):
            counts[indices[at]] += 1
        done += _BLOCK
    return counts


@numba.njit
def _row_in_float64(row: Array, found: Array, at: int) -> None:
    high, offset = row[0], 0.0
    for value in row:
        high = max(high, value)
        offset += float64(value) - float64(row[0])
    mean, second, fourth = float64(row[0]) + offset / len(row), 0.0, 0.0
    for value in row:
        square = (value - mean) * (value - mean)
        second += square
        fourth += square * square
    found[0, at], found[1, at], found[2, at], found[3, at] = high, mean, second, fourth


@numba.njit(inline="always")
def _row_centre(x: int, start: int, units: int, head: Any) -> tuple[Any, Any]:
    """The maximum, and the sum of differences from the first value, exact under an offset."""
    origin = lanes.spread(head)
    high, offset = origin, lanes.spread(0)
    whole = units - units % WIDTH
    for at in range(start, start + whole, WIDTH):
        values = lanes.load(x, at)
        high, offset = lanes.maximum(high, values), offset + (values - origin)
    if whole < units:
        values = lanes.first(units - whole, lanes.load(x, start + whole), origin)
        high, offset = lanes.maximum(high, values), offset + (values - origin)
    return lanes.largest(high), lanes.total(offset)


@numba.njit(inline="always")
def _row_powers(
    x: int, start: int, units: int, head: Any, offset: Any, scale: Any
) -> tuple[Any, Any]:
    origin, centre, factor = lanes.spread(head), lanes.spread(offset), lanes.spread(scale)
    zero = second = fourth = lanes.spread(0)
    whole = units - units % WIDTH
    for at in range(start, start + whole, WIDTH):
        deviation = (lanes.load(x, at) - origin - centre) * factor
        square = deviation * deviation
        second, fourth = second + square, fourth + square * square
    if whole < units:
        deviation = (lanes.load(x, start + whole) - origin - centre) * factor
        deviation = lanes.first(units - whole, deviation, zero)
        square = deviation * deviation
        second, fourth = second + square, fourth + square * square
    return lanes.total(second), lanes.total(fourth)


@numba.njit(fastmath={"reassoc", "nsz"}, error_model="numpy")  # float64 has digits to spare
def _add_rows(found: Array, count: int, units: int, origin: float, sums: Array) -> None:
    shifts = squared_shifts = within = highs = norms = kurtoses = varied = 0.0
    for at in range(count):
        mean, second = found[1, at], found[2, at]
        shifts += mean - origin
        squared_shifts += (mean - origin) * (mean - origin)
        within += second
        highs += found[0, at]
        norms += math.sqrt(second + units * mean * mean)
        kurtoses += found[3, at] / (second * second if second > 0 else 1.0)
        varied += 1.0 if second > 0 else 0.0
    for at, total in enumerate((shifts, squared_shifts, within, highs, norms, kurtoses, varied)):
        sums[at] += total


@_kernel(_VALUES, int64, float64)
def row_totals(x: Array, units: int, magnitude: float) -> tuple[float, ...]:
    """The mean and squared deviations of all values, then sums over rows: of the maximum, the
    norm and the kurtosis, and the number of rows that have one."""
    rows = len(x) // units
    scale = 2.0 ** (_DEVIATION_EXPONENT - math.frexp(magnitude)[1])
    unscale = 1 / (scale * scale)
    # The last rows go the slow way, where a whole vector would reach past the end.
    vector_rows = rows if units % WIDTH == 0 else max(len(x) - WIDTH, 0) // units
    offsets = np.empty(_ROW_BLOCK, np.float32)
    found = np.empty((4, _ROW_BLOCK))  # maximum, mean, and sums of deviations to the 2nd and 4th
    address, origin = x.ctypes.data, float64(x[0])
    sums = np.zeros(7)
    for block in range(0, rows, _ROW_BLOCK):
        count = min(_ROW_BLOCK, rows - block)
        quick = max(min(count, vector_rows - block), 0)
        if units == 1:
            column = x[block : block + count]
            for at in range(count):
                found[0, at] = found[1, at] = column[at]
                found[2, at] = found[3, at] = 0.0
        else:
            for at in range(quick):
                start = (block + at) * units
                found[0, at], offset = _row_centre(address, start, units, x[uint64(start)])
                offsets[at] = offset / float32(units)
            for at in range(quick):
                start = (block + at) * units
                head = x[uint64(start)]
                second, fourth = _row_powers(address, start, units, head, offsets[at], scale)
                found[1, at] = float64(head) + float64(offsets[at])
                found[2, at], found[3, at] = second * unscale, fourth * (unscale * unscale)
            for at in range(count):
                if at >= quick or 0 < found[2, at] < _FAINT_ROW * unscale:
                    _row_in_float64(x[(block + at) * units : (block + at + 1) * units], found, at)
        _add_rows(found, count, units, origin, sums)
    shifts, squared_shifts, within, highs, norms, kurtoses, varied = sums
    between = units * max(squared_shifts - shifts * shifts / rows, 0.0)
    return origin + shifts / rows, within + between, highs, norms, units * kurtoses, varied


@numba.njit(inline="always")
def _tile_length(units: int) -> int:
    """Short rows are taken several at a time, to give the vectorizer a long loop."""
    return units * max(1, 512 // units)


@_kernel(_VALUES, int64)
def unit_nonzero(x: Array, units: int) -> Array:
    tile = np.zeros(_tile_length(units), np.int32)
    for start in range(0, len(x), len(tile)):
        part = x[start : start + len(tile)]
        for at in range(len(part)):
            tile[at] += np.int32(part[at] != 0)
    counts = np.zeros(units, np.int64)
    for at in range(len(tile)):
        counts[at % units] += tile[at]
    return counts


@_kernel(_VALUES, int64)
def unit_magnitude(x: Array, units: int) -> Array:
    tile = np.zeros(_tile_length(units))
    for start in range(0, len(x), len(tile)):
        part = x[start : start + len(tile)]
        for at in range(len(part)):
            tile[at] += abs(part[at])
    sums = np.zeros(units)
    for at in range(len(tile)):
        sums[at % units] += tile[at]
    return sums


@_kernel(_VALUES, float32, float32)
def count_beyond(x: Array, below: float, above: float) -> int:
    count = 0
    for at in range(len(x)):
        count += (x[at] <= below) | (x[at] >= above)
    return count
