"""Running code outside the step that is being traced."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from keras_activations import backlog

Result = TypeVar("Result")


def outside_the_step(work: Callable[[], Result]) -> Result:
    """Graphs, scopes, gradient modes and automatic names are per thread, so a new one has none."""
    with ThreadPoolExecutor(1) as thread:
        return backlog.submit(thread, work).result()
