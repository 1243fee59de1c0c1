"""A histogram's buckets, chosen from a grid: even ones, split where quantiles would be off.

Numba compiles this module as well, so it keeps to what Numba knows of NumPy.
"""

import math
from typing import Any

import numpy as np

from keras_activations.records import WIDEST_FOR_ZEROS

# A quantile may be off by this share of its value, or by that of the interquartile range.
OF_VALUE, OF_SPREAD = 0.05, 0.02
_BINS_FOR_THE_BOUND = 64
# The bulk is all values but this share at each end. Even buckets must give it that much room.
TAIL, BULK_OF_RANGE = 0.0075, 1 / 8

# The quantiles that are checked. The offset keeps them out of the gap between two values.
_FRACTIONS = np.arange(3, 398) / 400 - 1e-12
_LOWER_QUARTILE, _UPPER_QUARTILE = 97, 297
_FAR_OUT = np.array([1e-3, 1e-4, 1e-5])  # a long tail gets an edge at each of these shares
# Shares of the allowed error that uneven buckets aim for, in turn.
_GOALS = np.array([0.6, 0.9, 1, 1.4, 2, 3, 5, 10, 30, 100])
_SPIKE = 0.02  # the values of a cell that holds this share may all be the same
# A width below the values' own precision would make edges that float64 cannot hold.
_FINEST_RELATIVE_EXPONENT = -50


def choose(
    lows: np.ndarray, highs: np.ndarray, counts: np.ndarray, low: float, high: float, bins: int
) -> tuple[np.ndarray, np.ndarray]:
    """Edges and counts, from a `Grid` whose values run from `low` to a greater `high`."""
    lows, highs, below = _within(lows, highs, counts, low, high)
    ends, ranks = np.array([low, high]), _FRACTIONS * below[-1]
    cell = count_up_to(below[1:], ranks)
    left, right = take(lows, cell), take(highs, cell)
    truth = spread_evenly(ranks, cell, lows, highs, below)
    under_left, under_right = take(below, cell), take(below[1:], cell)
    allowed = _allowed(truth, right - left, (under_right - under_left) / below[-1], bins)
    quantiles = ranks, truth, allowed, left, right, under_left, under_right

    fixed = _around_zeros(lows, highs, below, bins)
    start, stop, room = low, high, bins - len(fixed) // 2  # zero is an even edge in any case
    if right[-1] - left[0] < (high - low) * BULK_OF_RANGE:
        start, stop, room = left[0], right[-1], bins * 3 // 4
        far = _FAR_OUT[: bins // 16] * below[-1]
        lower = lows[count_up_to(below[1:], far[::-1].copy())]
        fixed = joined(fixed, joined(lower, highs[count_up_to(below[1:], below[-1] - far)]))
    goals = _GOALS
    while True:
        edges = joined(ends, _usable(joined(_even_edges(start, stop, room), fixed), lows, highs))
        under = take(below, count_up_to(highs, edges))
        bucket = count_up_to(under[1:], ranks)
        error = (spread_evenly(ranks, bucket, edges, edges[1:], under) - truth) / allowed
        if not largest_size(error) > 1:
            return edges, under[1:] - under[:-1]
        needed = kept(edges[1:-1], under[2:] > under[:-2])  # empty neighbours become one
        spare, is_last = bins - 1 - len(needed), room <= max(bins // 8, 2)
        for goal in goals if is_last else kept(goals, goals < 1):
            cuts = _cuts(edges, under, kept(bucket, np.abs(error) > goal), quantiles, goal, spare)
            if len(cuts) <= spare:
                edges = joined(ends, joined(needed, cuts))
                under = take(below, count_up_to(highs, edges))
                return edges, under[1:] - under[:-1]
        if is_last:
            return edges, under[1:] - under[:-1]
        room, goals = room // 2, _GOALS[1:]  # fewer even buckets leave more to split with


def count_up_to(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """How many of the values are at most each limit. Both are in order."""
    return values.searchsorted(limits, side="right")


def joined(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Both are in order, and so is the result, which repeats no value."""
    both = np.sort(np.concatenate((some, others)))
    return np.concatenate((both[:1], both[1:][both[1:] > both[:-1]]))


def take(values: np.ndarray, at: np.ndarray) -> np.ndarray:
    return values[at]


def largest_size(values: np.ndarray) -> float:
    """NaN if any value is."""
    return float(np.abs(values).max())


def listed(values: np.ndarray) -> Any:
    """For a loop in Python."""
    return values.tolist()


def kept(values: np.ndarray, flags: np.ndarray) -> np.ndarray:
    return values[flags]


def running_total(counts: np.ndarray) -> np.ndarray:
    """It begins with 0."""
    return np.concatenate(([0], counts.cumsum()))


def spread_evenly(
    ranks: np.ndarray, at: np.ndarray, lows: np.ndarray, highs: np.ndarray, below: np.ndarray
) -> np.ndarray:
    """The value at each rank, given the cell or bucket that it is in."""
    low, under = lows[at], below[at]
    return low + (highs[at] - low) * ((ranks - under) / (below[1:][at] - under))


def _within(
    lows: np.ndarray, highs: np.ndarray, counts: np.ndarray, low: float, high: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells' ends, cut off at `low` and `high`, and the number of values below each cell."""
    lows, highs, below = lows.copy(), highs.copy(), running_total(counts)
    if len(lows) > 1 and lows[-1] >= high:
        # The maximum begins its cell. A bucket needs a width, and finds it below.
        if highs[-2] < high:
            lows[-1] = max(highs[-2], high - (highs[-1] - lows[-1]))
        else:
            below[-2] = below[-1]
            lows, highs, below = lows[:-1], highs[:-1], below[:-1]
    lows[0], highs[-1] = low, high
    return lows, highs, below


def _around_zeros(lows: np.ndarray, highs: np.ndarray, below: np.ndarray, bins: int) -> np.ndarray:
    """The two edges that give zeros a bucket of their own, if they are many, or else none."""
    at = min(count_up_to(highs, np.zeros(1))[0], len(highs) - 1)
    are_zeros = (lows[at] == 0 or highs[at] == 0) and highs[at] - lows[at] < WIDEST_FOR_ZEROS
    are_many = below[at + 1] - below[at] >= _SPIKE * below[-1]
    return np.array([lows[at], highs[at]])[: 2 * (are_zeros and are_many and bins >= 8)]


def _allowed(truth: np.ndarray, width: np.ndarray, share: np.ndarray, bins: int) -> np.ndarray:
    """The bound on each quantile's error, less the doubt about where in its cell the truth lies."""
    spread = truth[_UPPER_QUARTILE] - truth[_LOWER_QUARTILE]
    slack = max(_BINS_FOR_THE_BOUND / bins, 1.0) ** 2  # as the error of even buckets grows
    bound = np.maximum(OF_VALUE * np.abs(truth), OF_SPREAD * spread) * slack
    return bound - np.minimum(width * (0.5 + 0.5 * (share >= _SPIKE)), 0.7 * bound)


def _bucket_of(value: float, exponent: int) -> int:
    # Scaling a tiny negative value can round it to zero, which lies in the next bucket.
    return math.floor(math.ldexp(value, -exponent)) or (-1 if value < 0 else 0)


def _even_edges(low: float, high: float, bins: int) -> np.ndarray:
    """The multiples of the finest power of two that cut the range into `bins` buckets or fewer."""
    most = max(bins, 2)
    exponent = max(math.frexp(max(-low, high))[1] + _FINEST_RELATIVE_EXPONENT, -1074)
    half_width = (high / 2 - low / 2) / most
    if half_width > 0:
        exponent = max(exponent, math.frexp(half_width)[1])
    while _bucket_of(high, exponent) - _bucket_of(low, exponent) >= most:
        exponent += 1
    multiples = np.arange(_bucket_of(low, exponent) + 1, _bucket_of(high, exponent) + 1)
    return multiples * math.ldexp(1.0, min(exponent, 1023))


def _usable(edges: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """Those that lie inside the range and cut no cell."""
    edges = kept(edges, (edges > lows[0]) & (edges < highs[-1]))
    return kept(edges, take(lows, count_up_to(highs, edges)) >= edges)


def _cuts(
    edges: np.ndarray, under: np.ndarray, off: np.ndarray, quantiles: Any, goal: float, spare: int
) -> np.ndarray:
    """Ends of cells that bring the buckets in `off` within the goal. It stops beyond `spare`.

    A bucket is a straight line from rank to value, and each quantile in it narrows the slopes that
    it may have. So each new bucket goes on to the furthest end whose slope is still open.
    """
    ranks, truth, tolerance = (
        listed(quantiles[0]),
        listed(quantiles[1]),
        listed(quantiles[2] * goal),
    )
    left, right = listed(quantiles[3]), listed(quantiles[4])
    under_left, under_right = listed(quantiles[5]), listed(quantiles[6])
    starts = listed(count_up_to(quantiles[0], under.astype(np.float64)))
    ends, under_ends = listed(edges), listed(under)
    cuts, count, done = np.empty(max(spare, 0) + 1), 0, -1
    for bucket in listed(off):
        if bucket == done:  # it is listed for each of its quantiles that is off
            continue
        at, stop = starts[bucket], starts[bucket + 1]
        value, rank, done = ends[bucket], under_ends[bucket], bucket
        while at < stop:
            end, under_end = left[at], under_left[at]
            if end <= value:
                end, under_end = right[at], under_right[at]
            flattest, steepest = -math.inf, math.inf
            for last in range(at, stop):
                run, rise = ranks[last] - rank, truth[last] - value
                if rise - tolerance[last] > flattest * run:
                    flattest = (rise - tolerance[last]) / run
                if rise + tolerance[last] < steepest * run:
                    steepest = (rise + tolerance[last]) / run
                if flattest > steepest:
                    break
                if last + 1 == stop:
                    beyond, under_beyond = ends[bucket + 1], under_ends[bucket + 1]
                elif left[last + 1] > left[last]:
                    beyond, under_beyond = left[last + 1], under_left[last + 1]
                else:
                    continue
                if flattest <= (beyond - value) / (under_beyond - rank) <= steepest:
                    end, under_end = beyond, under_beyond
                elif flattest <= (right[last] - value) / (under_right[last] - rank) <= steepest:
                    end, under_end = right[last], under_right[last]
            if end < ends[bucket + 1]:
                cuts[count], count = end, count + 1
                if count > spare:
                    return cuts
            value, rank, at = end, under_end, at + (end <= value)  # past a cell without width
            while at < stop and left[at] < value:
                at += 1
    return cuts[:count]
