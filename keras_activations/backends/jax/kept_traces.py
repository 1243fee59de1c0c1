"""Living with the traces that JAX keeps of a function under `jax.checkpoint`, `jit` or `cond`.

Such a trace has the weights as constants. One from before the fit is part of the plain step, so the
second function must use it too. One of ours would hand our tracers to the plain step, and end it.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

import jax
import keras

from keras_activations.backends.jax import private
from keras_activations.patching import patched


@contextlib.contextmanager
def leaving_none() -> Iterator[None]:
    """JAX forgets each function that it has traced in here with a layer or a weight inside."""
    level, first = private.trace_level(), sys._getframe(2)
    functions: dict[int, object] = {}

    def note(_: object) -> None:
        if private.trace_level() is not level:
            functions.update((id(each), each) for each in private.being_traced(first))

    try:
        with (
            _hearing(keras.StatelessScope, "get_current_value", note),
            _hearing(keras.Layer, "__call__", note),
        ):
            yield
    finally:
        private.forget_traces(functions.values())


def layers_called(step: Callable[..., object], arguments: object) -> set[int]:
    """The `id` of each that the step would call if JAX had kept no trace. Nothing is computed."""
    called: set[int] = set()
    with private.own_traces(), _hearing(keras.Layer, "__call__", lambda x: called.add(id(x))):
        jax.eval_shape(lambda given: step(*given), arguments)
    return called


def _hearing(
    owner: type, name: str, hear: Callable[[object], None]
) -> contextlib.AbstractContextManager[None]:
    """Of each instance on which this thread calls the method."""
    thread, original = threading.get_ident(), getattr(owner, name)

    def method(self: object, /, *args: object, **kwargs: object) -> object:
        if threading.get_ident() == thread:
            hear(self)
        return original(self, *args, **kwargs)

    return patched([(owner, name, method)])
