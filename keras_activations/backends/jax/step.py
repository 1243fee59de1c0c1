"""A second step function on JAX, which returns its exports beside its result."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from keras_activations.backends import protocol
from keras_activations.backends.jax import kept_traces, private
from keras_activations.backends.jax.export import Channel, Trace
from keras_activations.backends.jax.sharding import local_rows
from keras_activations.backends.jax.tensors import is_intact
from keras_activations.backends.protocol import (
    Export,
    Function,
    Label,
    Recording,
    StepFunction,
    Tensor,
    Transfer,
)


@jax.tree_util.register_static
@dataclass(eq=False)
class _Labels:
    """Travel with a compiled function's results, and say what they are."""

    labels: list[Label]
    size: int  # of the arrays, in bytes


class SecondFunction(protocol.SecondFunction):
    calls_layers_only_in_record = True

    def __init__(self, step: StepFunction, record: Recording, taps_gradients: bool) -> None:
        super().__init__(step, record, taps_gradients)
        self._is_compiled, self._channel = step.is_compiled, Channel()
        self._returned: tuple[_Labels, list[list[Tensor]]] | None = None
        function, is_from_keras = step.function, step.is_from_keras
        has_helpers = step.is_compiled and not is_from_keras

        @functools.wraps(function)  # `donate_argnames` and its like read the signature
        def recorded(*args: object, **kwargs: object) -> object:
            trace = Trace(self._channel, batch := args[-1] if is_from_keras else None)
            if self._is_compiled and is_from_keras:
                trace.layers_called = functools.partial(kept_traces.layers_called, function, args)
            result: Any = None

            def run_step() -> object:
                nonlocal result
                with contextlib.nullcontext() if has_helpers else kept_traces.leaving_none():
                    result = function(*args, **kwargs)
                return result[0] if is_from_keras else result  # the rest is the model's state

            # Or a jitted helper would share its trace, with or without us, with the plain step.
            with private.own_traces() if has_helpers else contextlib.nullcontext():
                record(trace, run_step, batch)
            arrays, trace.arrays = trace.arrays, []
            size = sum(x.nbytes for sent in arrays for x in sent)
            return result, (_Labels(trace.labels, size), arrays)

        shardings = getattr(step.compile, "keywords", {}).get("out_shardings")
        options = {} if shardings is None else {"out_shardings": (shardings, None)}
        self._function = step.compile(recorded, **options)

    @staticmethod
    def is_compiled(function: Function) -> bool:
        return isinstance(function, jax.stages.Wrapped | jax.stages.Compiled)

    @staticmethod
    def is_compiling() -> bool:
        return isinstance(jnp.zeros(()), jax.core.Tracer)

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        self._channel.expect(protocol.ANY_NUMBER)
        result, self._returned = self._function(*args, **kwargs)
        return result

    def transfer(self) -> Transfer:
        if self._returned is None:
            raise NotImplementedError("Keras did not run the recorded step; is NNX enabled?")
        (static, arrays), self._returned = self._returned, None
        uses_channel = self._channel.is_used

        def fetch() -> list[list[Export]]:
            pairs = zip(static.labels, arrays, strict=True)
            exports = [Export(label, list(map(local_rows, sent))) for label, sent in pairs]
            if uses_channel:
                exports += itertools.chain(*self._channel.drain())
                self._channel.expect(0)
            return [exports]

        def is_computed() -> bool:
            return all(x.is_ready() for sent in arrays for x in sent if isinstance(x, jax.Array))

        can_wait = self._is_compiled and not uses_channel
        return Transfer(fetch, static.size if can_wait else None, is_computed)

    def can_retry(self, arguments: object, error: Exception) -> bool:
        return self._is_compiled and is_intact(arguments)
