"""Progress of long work, on stderr."""

import sys
import time

QUIET_SECONDS = 2.0  # quick work says nothing


class Progress:
    """One line that counts up on a terminal, and a line every tenth of the way elsewhere."""

    def __init__(self, task: str, total: int) -> None:
        self._task = task
        self._total = max(total, 1)
        self._started = time.monotonic()
        self._in_place = sys.stderr is not None and sys.stderr.isatty()
        self._shown: int | None = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self._shown is None:
            return
        if error_type is None:
            self.update(self._total)
        if self._in_place:
            print(file=sys.stderr)

    def update(self, done: int) -> None:
        stride = 1 if self._in_place else 10
        percent = min(100, 100 * done // self._total) // stride * stride
        if percent == self._shown or time.monotonic() - self._started < QUIET_SECONDS:
            return
        self._shown = percent
        start, end = ("\r", "") if self._in_place else ("", "\n")
        print(f"{start}{self._task}: {percent}%", end=end, file=sys.stderr, flush=True)
