"""JAX's arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import JAXSparse

from keras_activations.backends import protocol
from keras_activations.backends.jax.array_ops import ArrayOps
from keras_activations.backends.jax.sharding import local_rows


class Tensors(ArrayOps, protocol.Tensors):
    probes_rnn_cell = False
    is_given_weights = True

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

    def snapshot(self, x: Any) -> Any:
        # An operation on an array of several processes would have to run in all of them.
        return jnp.copy(x) if x.is_fully_addressable else super().snapshot(x)


def is_intact(arrays: object) -> bool:
    """Whether none of them has been donated to a step."""
    return not any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(arrays))


def with_batch_axis(size: int, batched: Sequence[bool], arrays: Sequence[Any]) -> list[Any]:
    pairs = zip(arrays, batched, strict=True)
    return [x if has_it else jnp.broadcast_to(x, (size, *x.shape)) for x, has_it in pairs]
