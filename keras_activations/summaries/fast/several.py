"""Several tensors in one call.

A call costs as much as thousands of values do, and afterwards the thread must wait its turn for
the interpreter.
"""

import numpy as np
from numba import int64, uintp

from keras_activations.summaries.fast.compiling import VALUES, Array, end_to_end, kernel
from keras_activations.summaries.fast.one_pass import one_pass


@kernel(uintp, uintp, int64, VALUES, int64[:, ::1])
def several(take_shares: int, entry: int, shares: int, x: Array, plans: Array) -> tuple[Array, ...]:
    """For tensors that lie end to end in `x`. Each has a plan: its size, and the arguments of
    `one_pass` from `units` on.

    Each gets a row of numbers: its range, how many nonzero values and cells it has, and
    `rows.totals`. Then come two vectors with a stretch for each: the cells' lows and highs, and
    the counts of cells and units.
    """
    numbers, start = np.empty((len(plans), 10)), 0
    ends, tallies = [np.empty(0)], [np.empty(0, np.int64)]
    for at in range(len(plans)):
        size, units, length, widest_shift, enough, of_rows, of_units = plans[at]
        table, values = (length, widest_shift, enough), x[start : start + size]
        low, high, (lows, highs, counts), totals, by_unit = one_pass(
            take_shares, entry, shares, values, units, table, of_rows > 0, of_units > 0
        )
        sizes = float(by_unit.sum()), float(len(counts))
        for place, number in enumerate((low, high) + sizes + totals):  # noqa: RUF005  # for Numba
            numbers[at, place] = number
        ends.append(lows)
        ends.append(highs)
        tallies.append(counts)
        tallies.append(by_unit)
        start += size
    return numbers, end_to_end(ends), end_to_end(tallies)
