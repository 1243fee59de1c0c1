"""Living with the traces that JAX keeps of a function under `jax.checkpoint`, `jit` or `cond`.

Such a trace has the weights as constants. One from before the fit is part of the plain step, so the
second function must use it too. One of ours would hand our tracers to the plain step, and end it.
"""

import contextlib
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

import keras

from keras_activations.backends.jax import private
from keras_activations.patching import patched

Result = TypeVar("Result")

# These give JAX a new function each time, whose trace goes with it.
_CAREFUL_CALLERS = "keras.src.layers.", "keras.src.backend.jax.trainer", "keras_activations."


class _WouldBeKept(BaseException):  # no `Exception`, which the model or Keras might catch
    pass


def leaving_none(trace_step: Callable[[], Result]) -> Result:
    """With the traces that JAX has, or else from the start with traces of its own."""
    with contextlib.suppress(_WouldBeKept), _guarded():
        return trace_step()
    with private.own_traces():
        return trace_step()


def _guarded() -> contextlib.AbstractContextManager[None]:
    """Stops a new trace of the user's function as soon as it reads a weight."""
    thread, level, first = threading.get_ident(), private.trace_level(), sys._getframe(1)
    read = keras.StatelessScope.get_current_value

    def get_current_value(scope: keras.StatelessScope, variable: keras.Variable) -> object:
        is_nested = threading.get_ident() == thread and private.trace_level() is not level
        if is_nested and _user_has_called_jax(sys._getframe(1), first):
            raise _WouldBeKept
        return read(scope, variable)

    return patched([(keras.StatelessScope, "get_current_value", get_current_value)])


def _user_has_called_jax(frame: FrameType | None, first: FrameType) -> bool:
    has_called_jax = False
    while frame is not None and frame is not first:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("jax."):
            has_called_jax = True
        elif module.startswith(_CAREFUL_CALLERS):
            has_called_jax = False
        elif has_called_jax and not module.startswith("keras."):
            return True
        frame = frame.f_back
    return False
