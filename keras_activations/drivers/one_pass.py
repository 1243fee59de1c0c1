"""What `get_activations`, `inspect` and `compare` have in common."""

import contextlib
import threading
from collections.abc import Iterator

import keras
import numpy as np

from keras_activations.backends import current
from keras_activations.session.session import session_of

# One for all models, since they may share layers, and do share PyTorch's random generator.
_turn = threading.RLock()


@contextlib.contextmanager
def borrowed(model: keras.Model, x: object) -> Iterator[None]:
    """Puts back the framework's own state. Passes over arrays on several threads take turns.

    A dataset's code may run on another thread and begin a pass itself, which would wait for ever.
    """
    with contextlib.ExitStack() as stack:
        if all(map(_is_at_hand, keras.tree.flatten(x))):
            stack.enter_context(_turn)
            stack.enter_context(session_of(model).turn)
        stack.callback(current.native.save_state(model))
        yield


def _is_at_hand(leaf: object) -> bool:
    return leaf is None or hasattr(leaf, "shape") or np.isscalar(leaf)
