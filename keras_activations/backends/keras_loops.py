"""The running calls of `fit`, `evaluate`, `predict` and their like, on any thread."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_NAMES = {"fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"}


def running(thread: int | None = None) -> Iterator[FrameType]:
    """Innermost first. None is this thread."""
    frame = sys._getframe(1) if thread is None else sys._current_frames().get(thread)
    while frame is not None:
        module = frame.f_code.co_name in _NAMES and frame.f_globals.get("__name__", "")
        if module and module.startswith("keras."):
            yield frame
        frame = frame.f_back


def only_on_this_thread(ours: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    """For a patch on the model, which the loops of other threads would meet too.

    The threads of TensorFlow's replicas run no loop of their own, and so get `ours`.
    """
    thread = threading.get_ident()

    @functools.wraps(ours)
    def method(*args: object, **kwargs: object) -> object:
        is_foreign = threading.get_ident() != thread and any(running())
        return (usual if is_foreign else ours)(*args, **kwargs)

    return method
