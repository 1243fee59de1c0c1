"""Attributes replaced for the length of a `with` block."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

Patch = tuple[Any, str, Any]  # owner, name, value

_ABSENT = object()


@contextlib.contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Works on the instance dictionary, because Keras tracks whatever `setattr` is given."""
    saved = [(owner.__dict__, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in patches]
    try:
        for owner, name, value in patches:
            owner.__dict__[name] = value
        yield
    finally:
        try:
            _restore(saved)
        except BaseException:  # Ctrl-C in the middle must not leave half of them behind
            _restore(saved)
            raise


def _restore(saved: list[tuple[dict[str, Any], str, Any]]) -> None:
    for attributes, name, value in saved:
        if value is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = value
