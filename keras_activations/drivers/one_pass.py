"""What `get_activations`, `inspect` and `compare` have in common."""

import contextlib
import threading
from collections.abc import Iterator

import keras

from keras_activations.backends import current
from keras_activations.session.session import session_of

# One for all models, since they may share layers, and do share PyTorch's random generator.
_turn = threading.RLock()


@contextlib.contextmanager
def borrowed(model: keras.Model) -> Iterator[None]:
    """Passes on several threads take turns, and each puts back the framework's own state."""
    with _turn, session_of(model).turn:
        restore = current.native.save_state(model)
        try:
            yield
        finally:
            restore()
