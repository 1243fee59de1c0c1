"""Summaries of arrays that are already in host memory."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from keras_activations import backlog
from keras_activations.summaries import blocks, fast, reduce
from keras_activations.summaries.array_ops import ArrayOps
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.summary import Summary, merge
from keras_activations.summaries.team import ALONE, Team, cores

_NUMPY, _FLOAT32 = ArrayOps(), np.dtype(np.float32)
# Below this many values, waking another thread costs more than it saves.
_VALUES_FOR_A_THREAD = 1 << 18
_NUMPYS_SLOWNESS = 4
_THREADS = min(cores(), 4)
_helpers = ThreadPoolExecutor(max(_THREADS - 1, 1), thread_name_prefix="keras-activations-kernel")

Task = tuple[np.ndarray, Needs]  # a job's rows, or some of them


class Job(NamedTuple):
    values: np.ndarray
    needs: Needs
    axis: int = -1  # the feature axis
    mask: np.ndarray | None = None  # over the leading axes; False marks padding


def _kernel() -> Callable[[Sequence[Task], Team], list[Summary | None]] | None:
    kernels = fast.loader().kernels()
    return kernels and kernels.summarize


def summarize(
    values: np.ndarray, needs: Needs, axis: int = -1, mask: np.ndarray | None = None
) -> Summary:
    return summarize_all([Job(values, needs, axis, mask)])[0]


def start(job: Job, team: Team | None) -> Callable[[], Summary]:
    """Reads the values now. What needs them no more is left to the function that it returns.

    Between a model's operations our code is out of the cache, and takes several times as long.
    `team`: threads that leave no core free for our own.
    """
    if team is None:
        [summary] = summarize_all([job])
        return lambda: summary
    rows, kernels = _rows(job.values, job.axis, job.mask), fast.loader().kernels()
    if kernels and (finish := kernels.start(rows, job.needs, team)):
        return finish
    in_blocks = None if kernels else _in_blocks(rows, job.needs, team)
    summary = in_blocks or _otherwise(rows, job.needs, team)
    return lambda: summary


def summarize_all(jobs: Sequence[Job]) -> list[Summary]:
    size = sum(job.values.size for job in jobs)
    threads = min(_THREADS, size * (1 if _kernel() else _NUMPYS_SLOWNESS) // _VALUES_FOR_A_THREAD)
    if threads < 2 or any(job.needs.functions for job in jobs):
        return _summarize([(_rows(x, axis, mask), needs) for x, needs, axis, mask in jobs])
    shares = _equal_shares(jobs, size, threads)

    def work(share: list[tuple[int, np.ndarray]]) -> list[tuple[int, Summary]]:
        summaries = _summarize([(rows, jobs[at].needs) for at, rows in share])
        return [(at, summary) for (at, _), summary in zip(share, summaries, strict=True)]

    others = [backlog.submit(_helpers, functools.partial(work, share)) for share in shares[1:]]
    parts: list[list[Summary]] = [[] for _ in jobs]
    for done in [work(shares[0]), *(other.result() for other in others)]:
        for at, summary in done:
            parts[at].append(summary)
    return [merge(pieces, job.needs.bins) for job, pieces in zip(jobs, parts, strict=True)]


def _equal_shares(jobs: Sequence[Job], size: int, count: int) -> list[list[tuple[int, np.ndarray]]]:
    """Rows for each thread, with the job's index. A tensor is cut only where a share is full."""
    shares: list[list[tuple[int, np.ndarray]]] = [[]]
    room = size // count
    for at, job in enumerate(jobs):
        rows = _rows(job.values, job.axis, job.mask)
        while rows.size > room and len(shares) < count:
            cut = room // rows.shape[1]
            shares[-1].append((at, rows[:cut]))
            shares.append([])
            rows, room = rows[cut:], size // count
        shares[-1].append((at, rows))
        room -= rows.size
    return shares


def _rows(values: np.ndarray, axis: int, mask: np.ndarray | None) -> np.ndarray:
    if mask is None and axis == -1 and values.dtype is _FLOAT32 and values.ndim > 1 and values.size:
        return values if values.ndim == 2 else values.reshape(-1, values.shape[-1])
    rows, kept = reduce.as_rows(_NUMPY, values, axis, mask)
    return rows if kept is None else rows[kept]


def _summarize(tasks: Sequence[Task], team: Team = ALONE) -> list[Summary]:
    kernel = _kernel()
    found = kernel(tasks, team) if kernel else [_in_blocks(*task, team) for task in tasks]
    return [summary or _otherwise(*tasks[at], team) for at, summary in enumerate(found)]


def _in_blocks(rows: np.ndarray, needs: Needs, team: Team) -> Summary | None:
    is_large = rows.size * _NUMPYS_SLOWNESS >= _VALUES_FOR_A_THREAD
    return blocks.summarize(rows, needs, (team if is_large else ALONE).passes)


def _otherwise(rows: np.ndarray, needs: Needs, team: Team) -> Summary:
    if rows.size > reduce.VALUES_IN_A_PIECE and len(rows) > 1:
        halves = [(half, needs) for half in np.array_split(rows, 2)]
        return merge(_summarize(halves, team), needs.bins)
    with np.errstate(all="ignore"):
        return reduce.unpack(*reduce.reduce(_NUMPY, rows, None, needs))[0]
