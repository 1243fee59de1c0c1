"""Work for other threads, above all reading a step while the device runs the next one."""

import atexit
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from keras_activations import errors

Result = TypeVar("Result")

_reader = ThreadPoolExecutor(1, thread_name_prefix="keras-activations-reader")
_unfinished: set[Future[None]] = set()
_unissued: dict[object, str] = {}  # warnings


def submit(pool: ThreadPoolExecutor, work: Callable[[], Result]) -> Future[Result]:
    try:
        return pool.submit(work)
    except RuntimeError:  # pools refuse work once the main thread has ended
        done: Future[Result] = Future()
        done.set_result(work())
        return done


class Job:
    """Starts `work` in the background, after all earlier jobs."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._warnings: list[object] = []
        self._future = submit(_reader, lambda: self._run(work))
        _unfinished.add(self._future)
        self._future.add_done_callback(_unfinished.discard)

    @property
    def is_done(self) -> bool:
        return self._future.done()

    def wait(self) -> None:
        self._future.result()

    def issue_warnings(self) -> None:
        """On the caller's thread, where the user's filters can act on them."""
        for key in self._warnings:
            if (message := _unissued.pop(key, None)) is not None:
                errors.warn(message)

    def _keep_warning(self, message: str) -> None:
        self._warnings.append(key := object())
        _unissued[key] = message

    def _run(self, work: Callable[[], None]) -> None:
        with errors.warnings_sent_to(self._keep_warning):
            try:
                work()
            except Exception as error:
                errors.warn(f"A step is not logged ({errors.describe(error)}). Training goes on.")


def catch_up(seconds: float) -> None:
    wait(_unfinished.copy(), seconds)


@atexit.register
def _log_unissued_warnings() -> None:
    """Those of the last step of a `fit` that another callback has ended by raising."""
    for message in list(_unissued.values()):
        logging.getLogger("keras_activations").warning(message)


if hasattr(os, "register_at_fork"):  # a child has no thread to finish them
    os.register_at_fork(after_in_child=_unfinished.clear)
