"""How the package says that something is wrong."""

import contextlib
import numbers
import threading
import warnings
from collections.abc import Callable, Iterator

from keras_activations.records import Finding


class ActivationWarning(UserWarning):
    """Something could not be captured or written. Training goes on."""


class NonFiniteError(FloatingPointError):
    """Raised by `NaNGuard` at the first NaN or infinity; `finding` says where."""

    def __init__(self, message: str, finding: Finding | None = None) -> None:
        super().__init__(message)
        self.finding = finding


_thread = threading.local()


def warn(message: str) -> None:
    """Issue an `ActivationWarning`, unless this thread has redirected them."""
    redirect = getattr(_thread, "redirect", None)
    if redirect is None:
        warnings.warn(message, ActivationWarning, stacklevel=2)
    else:
        redirect(message)


@contextlib.contextmanager
def warnings_sent_to(redirect: Callable[[str], None]) -> Iterator[None]:
    """For background threads, where a warning turned into an error would reach nobody."""
    _thread.redirect = redirect
    try:
        yield
    finally:
        _thread.redirect = None


def bad_argument(name: str, expected: str, received: object, fix: str) -> ValueError:
    return ValueError(f"Expected `{name}` to be {expected}. Received: {name}={received!r}. {fix}")


def whole_number(name: str, value: object, minimum: int, fix: str) -> int:
    """`value` as an int, or the error that says why it is not acceptable."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise bad_argument(name, f"an integer of at least {minimum}", value, fix)
    return int(value)


def describe(error: BaseException) -> str:
    """Short enough for a warning; frameworks put whole tracebacks into their messages."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
