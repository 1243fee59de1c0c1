"""JAX's arrays."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.sparse import JAXSparse

from keras_activations.backends import protocol
from keras_activations.backends.jax.sharding import local_rows
from keras_activations.backends.protocol.tensors import VALUES_FOR_A_BRANCH
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.reduce import Packing, reduce


class Tensors(protocol.Tensors):
    xp = jnp
    probes_rnn_cell = False

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(dtype)

    def bincount(self, indices: Any, length: int) -> Any:
        return jnp.zeros(length, jnp.int32).at[indices].add(1, mode="promise_in_bounds")

    def bitcast(self, x: Any, dtype: str) -> Any:
        return jax.lax.bitcast_convert_type(x, dtype)

    def call(self, function: Callable[[Any], Any], x: Any) -> Any:
        return function(x)

    def knowing_if_finite(self, x: Any, function: Callable[[bool], Any]) -> Any:
        if x.size < VALUES_FOR_A_BRANCH or not self.on_cpu():
            return function(False)
        is_finite = jnp.isfinite(x.sum())
        if not isinstance(is_finite, jax.core.Tracer):
            return function(bool(is_finite))
        return jax.lax.cond(is_finite, lambda: function(True), lambda: function(False))

    def reduce(self, x: Any, kept_rows: Any, needs: Needs) -> tuple[Any, Packing]:
        if needs.functions:  # a user's function may rely on running eagerly when the model does
            return super().reduce(x, kept_rows, needs)
        words, static = _compiled_reduction(self, x, kept_rows, needs)
        return words, static.packing

    def over_all_examples(self, function: Callable[..., Any], *arrays: Any) -> Any:
        once = jax.custom_batching.custom_vmap(lambda *arrays: function(*arrays))

        @once.def_vmap
        def joined(size: int, batched: Sequence[bool], *arrays: Any) -> tuple[Any, bool]:
            each = with_batch_axis(size, batched, arrays)
            return once(*(x.reshape(size * x.shape[1], *x.shape[2:]) for x in each)), False

        return once(*arrays)

    def is_tensor(self, x: Any) -> bool:
        return isinstance(x, jax.Array | JAXSparse)

    def is_float(self, x: Any) -> bool:
        return bool(jnp.issubdtype(x.dtype, jnp.floating))

    def values(self, x: Any) -> Any:
        return None if isinstance(x, JAXSparse) else jax.lax.stop_gradient(x)

    def frozen(self, x: Any) -> Any:
        return jax.lax.stop_gradient(x.todense() if isinstance(x, JAXSparse) else x)

    def host_view(self, x: Any) -> np.ndarray | None:
        return None if isinstance(x, jax.core.Tracer) or not self.on_cpu() else np.asarray(x)

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.array(local_rows(x.todense() if isinstance(x, JAXSparse) else x))

    def tap(self, x: Any, mask: Any, receive: Callable[[Any, Any], None]) -> Any:
        if isinstance(x, JAXSparse):
            return x

        @jax.custom_vjp
        def identity(value: Any, mask: Any) -> Any:
            return value

        # The mask is a residual: inside a loop, each iteration has its own.
        def forward(value: Any, mask: Any) -> tuple[Any, Any]:
            return value.value, None if mask is None else mask.value

        def backward(mask: Any, gradient: Any) -> tuple[Any, None]:
            if isinstance(gradient, SymbolicZero):  # the loss does not depend on it
                return None, None
            receive(gradient, mask)
            return gradient, None

        identity.defvjp(forward, backward, symbolic_zeros=True)
        return identity(x, mask)

    def on_cpu(self) -> bool:
        return jax.default_backend() == "cpu" and keras.distribution.distribution() is None


def with_batch_axis(size: int, batched: Sequence[bool], arrays: Sequence[Any]) -> list[Any]:
    pairs = zip(arrays, batched, strict=True)
    return [x if has_it else jnp.broadcast_to(x, (size, *x.shape)) for x, has_it in pairs]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    packing: Packing


@functools.partial(jax.jit, static_argnums=(0, 3))
def _compiled_reduction(ops: Tensors, x: Any, kept_rows: Any, needs: Needs) -> tuple[Any, _Static]:
    """Traced once for each shape, however many layers have it."""
    words, packing = reduce(ops, x, kept_rows, needs)
    return words, _Static(packing)
