"""The moments, and the statistics of rows."""

import math
from typing import Any

import numba
import numpy as np
from numba import float32, float64, uint64

from keras_activations.summaries.fast import lanes
from keras_activations.summaries.fast.compiling import Array, aligned, loop
from keras_activations.summaries.fast.lanes import ROWS, WIDTH

SUMS = 7
_ROW_BLOCK = 128
# Deviations are brought to about 2^24, where fourth powers have the most room in both directions.
_DEVIATION_EXPONENT = 24
_FAINT_ROW = 2.0**-50


@loop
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
def _centres(x: int, start: int, units: int) -> tuple[Any, Any]:
    """The maxima, and the sums of differences from the first value, exact under an offset."""
    origin = lanes.load_one(x, start, units)
    high, offset = origin, lanes.spread(0)
    whole = units - units % WIDTH
    for at in range(start, start + whole, WIDTH):
        values = lanes.load(x, at, units)
        high, offset = lanes.maximum(high, values), offset + (values - origin)
    if whole < units:
        values = lanes.first(units - whole, lanes.load(x, start + whole, units), origin)
        high, offset = lanes.maximum(high, values), offset + (values - origin)
    return high, offset


@numba.njit(inline="always")
def _powers(x: int, start: int, units: int, offset: Any, scale: Any) -> tuple[Any, Any]:
    origin, factor = lanes.load_one(x, start, units), lanes.spread(scale)
    shift = offset * lanes.spread(-scale)  # exact, and then one instruction scales and shifts
    zero = second = fourth = lanes.spread(0)
    whole = units - units % WIDTH
    for at in range(start, start + whole, WIDTH):
        deviation = (lanes.load(x, at, units) - origin) * factor + shift
        square = deviation * deviation
        second, fourth = second + square, fourth + square * square
    if whole < units:
        deviation = (lanes.load(x, start + whole, units) - origin) * factor + shift
        deviation = lanes.first(units - whole, deviation, zero)
        square = deviation * deviation
        second, fourth = second + square, fourth + square * square
    return second, fourth


@loop
def _rows_in_lanes(
    x: Array, rows: int, units: int, scale: float, room: Array, found: Array
) -> None:
    """`room` takes two sets of lanes for each row of a block, and then four numbers for each."""
    address, one, other = x.ctypes.data, room.ctypes.data, room[_ROW_BLOCK * WIDTH :].ctypes.data
    results = room[2 * _ROW_BLOCK * WIDTH :].reshape((4, _ROW_BLOCK))
    highs, offsets = results[0].ctypes.data, results[1].ctypes.data
    seconds, fourths = results[2].ctypes.data, results[3].ctypes.data
    for row in range(0, rows, ROWS):
        high, offset = _centres(address, row * units, units)
        lanes.store(one, row * WIDTH, high)
        lanes.store(other, row * WIDTH, offset)
    for row in range(0, rows, WIDTH):
        lanes.largest(one, row, highs)
        lanes.total(other, row, offsets)
    for row in range(rows):
        results[1, row] /= float32(units)
    for row in range(0, rows, ROWS):
        second, fourth = _powers(
            address, row * units, units, lanes.load_one(offsets, row, 1), scale
        )
        lanes.store(one, row * WIDTH, second)
        lanes.store(other, row * WIDTH, fourth)
    for row in range(0, rows, WIDTH):
        lanes.total(one, row, seconds)
        lanes.total(other, row, fourths)
    unscale = 1 / (scale * scale)
    for row in range(rows):
        found[1, row] = float64(x[uint64(row * units)]) + results[1, row]
    for row in range(rows):
        found[0, row], found[2, row] = results[0, row], results[2, row] * unscale
        found[3, row] = results[3, row] * (unscale * unscale)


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


@numba.njit(inline="always")
def _is_faint(found: Array, at: int, limit: float) -> Any:
    """Without branches, so that the compiler takes several rows at once."""
    varies = (found[2, at] > 0) | (found[0, at] != found[1, at])
    return varies & (found[2, at] < limit)


@loop
def add(x: Array, units: int, start: int, stop: int, magnitude: float, sums: Array) -> None:
    """Add rows `start` to `stop`, whose values are at most `magnitude` in size."""
    rows = len(x) // units
    scale = 2.0 ** (_DEVIATION_EXPONENT - math.frexp(magnitude)[1])
    unscale = 1 / (scale * scale)
    # The last rows go the slow way, where a whole vector would reach past the end.
    vector_rows = rows if units % WIDTH == 0 else max(len(x) - WIDTH, 0) // units
    room = aligned(_ROW_BLOCK * (2 * WIDTH + 4), np.float32)
    found = np.empty((4, _ROW_BLOCK))  # maximum, mean, and sums of deviations to the 2nd and 4th
    origin = float64(x[0])
    for block in range(start, stop, _ROW_BLOCK):
        count = min(_ROW_BLOCK, stop - block)
        quick = max(min(count, vector_rows - block), 0) // ROWS * ROWS
        if units == 1:
            column = x[block : block + count]
            for at in range(count):
                found[0, at] = found[1, at] = column[at]
                found[2, at] = found[3, at] = 0.0
        else:
            _rows_in_lanes(x[block * units :], quick, units, scale, room, found)
            faint = 0
            for at in range(quick):
                faint += _is_faint(found, at, _FAINT_ROW * unscale)
            for at in range(0 if faint else quick, count):
                if at >= quick or _is_faint(found, at, _FAINT_ROW * unscale):
                    _row_in_float64(x[(block + at) * units : (block + at + 1) * units], found, at)
        _add_rows(found, count, units, origin, sums)


@loop
def totals(x: Array, units: int, sums: Array) -> tuple[float, ...]:
    """The mean and squared deviations of all values, then sums over rows: of the maximum, the
    norm and the kurtosis, and the number of rows that have one."""
    rows, origin = len(x) // units, float64(x[0])
    shifts, squared_shifts, within, highs, norms, kurtoses, varied = sums
    between = units * max(squared_shifts - shifts * shifts / rows, 0.0)
    return origin + shifts / rows, within + between, highs, norms, units * kurtoses, varied
