"""Exact counts over stretches of the number line, and how those of several tensors become one."""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Grid(NamedTuple):
    """`counts[i]` values, never none, lie in `[lows[i], highs[i])`. In order, without overlap."""

    lows: np.ndarray
    highs: np.ndarray
    counts: np.ndarray

    def __reduce__(self) -> tuple[Any, ...]:
        """Processes send these to one another, and most of their bytes are zero."""
        return _inflate, (zlib.compress(b"".join(array.tobytes() for array in self), 1),)


Spread = tuple[Grid, float, float]  # with the least of its values, and a greater largest


def _inflate(packed: bytes) -> Grid:
    lows, highs, counts = np.frombuffer(zlib.decompress(packed), np.float64).reshape(3, -1)
    return Grid(lows, highs, counts.view(np.int64))


def split(lows: np.ndarray, highs: np.ndarray, counts: np.ndarray, sizes: np.ndarray) -> list[Grid]:
    """Grids that lie end to end."""
    stretches = itertools.pairwise([0, *sizes.cumsum().tolist()])
    return [Grid(lows[a:b], highs[a:b], counts[a:b]) for a, b in stretches]


def merge(grids: Sequence[Grid]) -> Grid:
    """Stretches that overlap are joined. Cells either nest or lie apart, so they lose nothing."""
    lows, highs, counts = map(np.concatenate, zip(*grids, strict=True))
    order = lows.argsort(kind="stable")
    lows, highs = lows[order], np.maximum.accumulate(highs[order])
    starts = np.flatnonzero(np.append(True, lows[1:] >= highs[:-1]))
    ends = np.append(starts[1:], len(lows)) - 1
    return Grid(lows[starts], highs[ends], np.add.reduceat(counts[order], starts))
