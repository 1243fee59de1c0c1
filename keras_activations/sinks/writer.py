"""One ordered background writer for each destination."""

import atexit
import collections
import logging
import threading
import time
import weakref
from collections.abc import Hashable, Iterable

from keras_activations import errors
from keras_activations.records import Record
from keras_activations.sinks.protocol import Sink

QUEUE_RECORDS = 256
FLUSH_SECONDS = 0.5
PATIENCE_SECONDS = 30.0

_logger = logging.getLogger("keras_activations")
_writers: "weakref.WeakValueDictionary[Hashable, Writer]" = weakref.WeakValueDictionary()


def _points(record: Record) -> int:
    return len(record.scalars) + len(record.histograms) + len(record.findings)


class Writer:
    """Feeds one sink from a bounded queue. Its thread lives only while there is work."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self._queue: collections.deque[Record] = collections.deque()
        self._changed = threading.Condition()
        self._running = False
        self._closing = False
        self._stalled = False
        self._in_hand = 0
        self._notices: collections.deque[str] = collections.deque()
        self._trouble: str | None = None
        self._lost = 0

    def put(self, record: Record) -> None:
        with self._changed:
            if getattr(self.sink, "lossless", False) and not self._stalled:
                self._stalled = not self._changed.wait_for(self._has_room, PATIENCE_SECONDS)
            if self._has_room():
                self._queue.append(record)
                self._start()
                self._changed.notify_all()
            else:
                self._lose(_points(record), "could not keep up with training")
        self._issue_notices()

    def begin_finish(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()

    def finish(self, deadline: float) -> None:
        """Wait until the queue is written and flushed, then say what was lost."""
        with self._changed:
            while self._running:
                waiting = len(self._queue)
                self._changed.wait_for(lambda: not self._running, deadline - time.monotonic())
                if getattr(self.sink, "lossless", False) and len(self._queue) < waiting:
                    deadline = time.monotonic() + PATIENCE_SECONDS
                elif self._running:
                    unwritten = self._in_hand + sum(map(_points, self._queue))
                    self._lose(unwritten, "was too slow to finish")
                    self._queue.clear()
                    break
            self._closing = False
            if self._trouble is not None:
                self._notices.append(
                    f"{self._name} {self._trouble} and lost {self._lost} points. "
                    "Training was not affected."
                )
            self._trouble, self._lost = None, 0
        self._issue_notices()

    @property
    def _name(self) -> str:
        own_repr = type(self.sink).__repr__ is not object.__repr__
        return f"The sink {repr(self.sink) if own_repr else type(self.sink).__name__}"

    def _has_room(self) -> bool:
        return len(self._queue) < QUEUE_RECORDS

    def _start(self) -> None:
        if not self._running:
            threading.Thread(target=self._work, name="keras-activations", daemon=True).start()
            self._running = True

    def _issue_notices(self) -> None:
        while self._notices:
            errors.warn(self._notices.popleft())

    def _lose(self, points: int, trouble: str) -> None:
        with self._changed:
            self._lost += points
            if self._trouble is None:
                self._trouble = trouble
                # The one warning carries the total, so it comes last; a long run needs word now.
                _logger.warning("%s %s. Training goes on.", self._name, trouble)

    def _work(self) -> None:
        with errors.warnings_sent_to(self._notices.append):
            while True:
                self._write_until(time.monotonic() + FLUSH_SECONDS)
                self._attempt(None)
                with self._changed:
                    if not self._queue:
                        self._running = False
                        self._changed.notify_all()
                        return

    def _write_until(self, deadline: float) -> None:
        while (remaining := deadline - time.monotonic()) > 0:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closing, remaining)
                if not self._queue:
                    return
                record = self._queue.popleft()
                self._stalled = False
                self._changed.notify_all()
            self._attempt(record)

    def _attempt(self, record: Record | None) -> None:
        """Write a record, or flush when there is none."""
        self._in_hand = 0 if record is None else _points(record)
        try:
            if record is None:
                self.sink.flush()
            else:
                self.sink.write(record)
        except BaseException as error:  # even SystemExit must not end this thread unnoticed
            self._lose(self._in_hand, f"failed ({type(error).__name__}: {error})")
        self._in_hand = 0


class Outlet:
    """The writers of a list of sinks. Making one checks that each sink can work."""

    def __init__(self, sinks: Iterable[Sink]) -> None:
        self._writers: list[Writer] = []
        for sink in sinks:
            destination = getattr(sink, "destination", id(sink))
            writer = _writers.setdefault(destination, Writer(sink))
            if writer not in self._writers:
                if hasattr(writer.sink, "open"):
                    writer.sink.open()
                self._writers.append(writer)

    def write(self, record: Record) -> None:
        for writer in self._writers:
            writer.put(record)

    def flush(self) -> None:
        _finish(self._writers)


def _finish(writers: list[Writer]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    for writer in writers:
        writer.begin_finish()
    for writer in writers:
        writer.finish(deadline)


# Keras skips `on_train_end` when `fit` raises, and the process may end right after.
atexit.register(lambda: _finish(list(_writers.values())))
