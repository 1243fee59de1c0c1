"""Histogram counts."""

from typing import Any

import numba
import numpy as np
from numba import float32, uint64

from keras_activations.summaries.fast import bit_planes
from keras_activations.summaries.fast.compiling import Array, aligned, loop

_BLOCK = 2048
_PAIRED_BUCKETS = 64


@numba.njit(inline="always")
def _index(value: Any, scale: Any, first: Any) -> Any:
    bucket = np.floor(value * scale)
    if value < 0:  # the product may have rounded to zero
        bucket = min(bucket, float32(-1))
    return np.int32(bucket - first)


@loop
def _count_by_planes(x: Array, scale: Any, first: Any, counts: Array) -> int:
    most, at_once, word = bit_planes.PLANE_WORDS, bit_planes.WORDS_AT_ONCE, bit_planes.WORD
    totals_length = at_once << bit_planes.BITS
    room = aligned(totals_length + bit_planes.BITS * most, np.int64)
    values, totals, planes = x.ctypes.data, room.ctypes.data, room[totals_length:].ctypes.data
    done = 0
    while len(x) - done >= at_once * word:
        words = min(most, (len(x) - done) // (at_once * word) * at_once)
        for at in range(words):
            bit_planes.split(values, done + at * word, scale, first, planes, at)
        for at in range(0, words, at_once):
            bit_planes.tally(planes, at, totals)
        done += words * word
    for at in range(len(counts) * at_once):
        counts[at // at_once] += room[at]
    return done


@loop
def add_bucket_counts(x: Array, scale: float, first: float, by_planes: bool, counts: Array) -> None:
    buckets = len(counts)
    done = 0
    if by_planes and scale >= 1 and buckets <= 1 << bit_planes.BITS:
        done = _count_by_planes(x, scale, first, counts)
    elif buckets <= _PAIRED_BUCKETS and len(x) >= 4 * _BLOCK:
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
