"""Work for other threads, above all reading steps while the device runs the next ones."""

import collections
import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

NAP_SECONDS = 0.1
# What may wait. Exports take memory beside the next steps'.
MOST_STEPS, MOST_BYTES = 16, 32 << 20
# Of reading, the wait for the device included. Ctrl-C and the end of a run must sit through them.
MOST_SECONDS = 0.5
_LEAST_ROOM = 2  # a step and its loss

_reader = ThreadPoolExecutor(1, thread_name_prefix="keras-activations-reader")
_unfinished: set[Future[None]] = set()


def submit(pool: ThreadPoolExecutor, work: Callable[[], Result]) -> Future[Result]:
    try:
        return pool.submit(work)
    except RuntimeError:  # pools refuse work once the main thread has ended
        done: Future[Result] = Future()
        done.set_result(work())
        return done


class _Nap:
    """Steps that are read in a row find the code in the cache, and need one wake-up."""

    def __init__(self) -> None:
        self._alarm = threading.Condition()
        self._woke_at = 0.0  # work from before then waits no longer

    def take(self, since: float) -> None:
        with self._alarm:
            if since > self._woke_at:
                self._alarm.wait(since + NAP_SECONDS - time.perf_counter())
                self._woke_at = time.perf_counter()

    def end(self) -> None:
        with self._alarm:
            self._woke_at = time.perf_counter()
            self._alarm.notify()


_nap = _Nap()


def start(work: Callable[[], None]) -> Future[None]:
    """In the background, soon, and after all earlier work."""
    since, caller = time.perf_counter(), threading.get_ident()

    def after_nap() -> None:
        if threading.get_ident() != caller:
            _nap.take(since)
        work()

    future = submit(_reader, after_nap)
    _unfinished.add(future)
    future.add_done_callback(_unfinished.discard)
    return future


def catch_up(seconds: float | None = None) -> None:
    if unfinished := _unfinished.copy():
        _nap.end()
        futures.wait(unfinished, seconds)


class Backlog:
    """One model's steps that have yet to be read."""

    def __init__(self) -> None:
        self._steps: collections.deque[tuple[Future[None], int]] = collections.deque()
        self._seconds: tuple[float, ...] = ()  # that the latest reads took
        self._lock = threading.RLock()  # several threads may run the model

    def __bool__(self) -> bool:
        return bool(self._steps)

    def add(self, read: Callable[[], None], size: int) -> None:
        """`size`: the bytes that it holds meanwhile. Waits until there is room for them."""

        def timed() -> None:
            began = time.perf_counter()
            read()
            self._seconds = *self._seconds[-3:], time.perf_counter() - began

        with self._lock:
            while self._steps and (self._steps[0][0].done() or self._fullness(size) > 1):
                self._wait_for_oldest()
            is_urgent = self._fullness(size) >= 0.5
            self._steps.append((start(timed), size))
        if is_urgent:
            _nap.end()

    def wait(self) -> None:
        with self._lock:
            while self._steps:
                self._wait_for_oldest()

    def _fullness(self, one_more: int) -> float:
        size = one_more + sum(size for _, size in self._steps)
        share = max(self._seconds, default=MOST_SECONDS) / MOST_SECONDS  # that one step fills
        share = max(min(share, 1 / _LEAST_ROOM), 1 / MOST_STEPS)
        return max((len(self._steps) + 1) * share, size / MOST_BYTES)

    def _wait_for_oldest(self) -> None:
        if not (oldest := self._steps[0][0]).done():
            _nap.end()
        oldest.result()
        self._steps.popleft()


if hasattr(os, "register_at_fork"):  # a child has no thread to finish them
    os.register_at_fork(after_in_child=_unfinished.clear)
