"""Attributes replaced for the length of a `with` block."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence

Patch = tuple[object, str, object]  # owner, name, value

_ABSENT = object()
LOCK = threading.RLock()  # for all who replace an attribute of a model
_originals: dict[object, list[Patch]] = {}  # of each open block, the oldest first


@contextlib.contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Blocks on several threads may overlap, and end in any order."""
    block = object()
    try:
        with LOCK:
            _originals[block] = [(o, name, vars(o).get(name, _ABSENT)) for o, name, _ in patches]
            _apply(patches)
        yield
    finally:
        try:
            _end(block)
        except BaseException:  # Ctrl-C in the middle must not leave half of them behind
            _end(block)
            raise


def _end(block: object) -> None:
    with LOCK:
        if block in _originals:
            blocks = list(_originals)
            for later in blocks[blocks.index(block) + 1 :]:
                _hand_over(block, later)
            _apply(_originals[block])
            del _originals[block]


def _hand_over(block: object, later: object) -> None:
    """What a later block has patched again stays, and is that block's to restore."""
    own = {(id(patch[0]), patch[1]): patch for patch in _originals[block]}
    theirs = [own.pop((id(patch[0]), patch[1]), patch) for patch in _originals[later]]
    _originals.update({later: theirs, block: list(own.values())})


def _apply(patches: Iterable[Patch]) -> None:
    """Works on the instance dictionary, because Keras tracks whatever `setattr` is given."""
    for owner, name, value in patches:
        if isinstance(owner, type):
            setattr(owner, name, value)
        elif value is _ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = value
