"""The passes over a block's values, in NumPy. They are most of the work of `blocks.py`.

Nothing here calls BLAS, whose threads would spin beside the framework's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

_SHORT_ROW = 24  # NumPy takes longer to begin a shorter row than to transpose it
_LONG_ROW = 1024  # a longer one is added in pairs, or its sum would drift
_MOST_IN_A_BYTE = 255


class Passes:
    """A backend may run them on its own threads. All take and give NumPy's arrays."""

    def range(self, x: np.ndarray) -> tuple[float, float]:
        """NaN if any value is."""
        return float(x.min()), float(x.max())

    def of_rows(self, x: np.ndarray) -> list[np.ndarray]:
        """Each row's maximum and mean, and its sums of deviations to the 2nd and the 4th power."""
        units = x.shape[1]
        if units < _SHORT_ROW:
            highs = (x := np.asfortranarray(x)).max(1)
        else:
            highs = np.maximum.reduceat(x.ravel(), np.arange(0, x.size, units))  # twice as quick
        means = _row_sums(x) / x.dtype.type(units)
        work = x - means[:, None]
        work *= work
        is_long = units > _LONG_ROW
        fourth = np.square(work).sum(1) if is_long else np.einsum("ru,ru->r", work, work)
        return [highs, means, _row_sums(work), fourth]

    def nonzero_by_unit(self, x: np.ndarray) -> np.ndarray:
        """Added up in bytes first, with many rows end to end as one."""
        ones, whole = (x != 0).view(np.uint8), len(x) - len(x) % _MOST_IN_A_BYTE
        folded = ones[:whole].reshape(_MOST_IN_A_BYTE, -1).sum(0, np.uint8).reshape(-1, x.shape[1])
        counts: np.ndarray = folded.sum(0, np.int64) + ones[whole:].sum(0, np.uint8)
        return counts

    def count_bits(
        self, parts: Sequence[np.ndarray], shift: int, length: int, is_signed: bool
    ) -> np.ndarray:
        """How often each `(bits >> shift) % length` occurs, with 1 taken off negative bits."""
        counts, room = np.zeros(length, np.int64), np.empty(parts[0].size, np.intp)
        for part in parts:
            bits, places = part.view(np.int32).ravel(), room[: part.size]
            if is_signed:
                bits = bits + (bits >> 31)
            np.right_shift(bits.view(np.uint32), shift, out=places, casting="unsafe")
            if length << shift < 1 << 32:
                places &= length - 1
            np.add.at(counts, places, 1)  # `bincount` would first look for the largest
        return counts


def _row_sums(x: np.ndarray) -> Any:
    return np.einsum("ru->r", x) if x.shape[1] <= _LONG_ROW else x.sum(1)


IN_NUMPY = Passes()
