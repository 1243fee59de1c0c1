"""Steps that are read on another thread, while the device runs the next one."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from keras_activations import errors

_reader = ThreadPoolExecutor(1, thread_name_prefix="keras-activations-reader")
_unfinished: set[Future[None]] = set()


class Job:
    """Starts `work` in the background, after all earlier jobs."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._warnings: list[str] = []
        self._future = _reader.submit(self._run, work)
        _unfinished.add(self._future)
        self._future.add_done_callback(_unfinished.discard)

    @property
    def is_done(self) -> bool:
        return self._future.done()

    def wait(self) -> None:
        self._future.result()

    def issue_warnings(self) -> None:
        """On the caller's thread, where the user's filters can act on them."""
        while self._warnings:
            errors.warn(self._warnings.pop(0))

    def _run(self, work: Callable[[], None]) -> None:
        with errors.warnings_sent_to(self._warnings.append):
            try:
                work()
            except Exception as error:
                errors.warn(f"A step is not logged ({errors.describe(error)}). Training goes on.")


def catch_up(seconds: float) -> None:
    wait(_unfinished.copy(), seconds)


if hasattr(os, "register_at_fork"):  # a child has no thread to finish them
    os.register_at_fork(after_in_child=_unfinished.clear)
