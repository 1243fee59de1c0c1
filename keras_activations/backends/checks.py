"""Trying out, once, what rests on the private details of Keras or a framework."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from keras_activations.backends.outside import outside_the_step


class Check(NamedTuple):
    library: str
    what: str  # completes "this version does not show ..."
    probe: Callable[[], bool]


def first_failure(checks: Iterable[Check]) -> str | None:
    failed = next((check for check in checks if not _passes(check)), None)
    return failed and f"this version of {failed.library} does not show {failed.what} as we expect"


@functools.cache
def _passes(check: Check) -> bool:
    try:
        return bool(outside_the_step(check.probe))
    except Exception:
        return False
