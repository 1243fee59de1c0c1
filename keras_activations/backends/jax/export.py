"""Getting values out of a JAX trace."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import keras

from keras_activations.backends import protocol
from keras_activations.backends.jax.callback_pieces import cut, join
from keras_activations.backends.jax.tensors import local_rows
from keras_activations.backends.protocol import Parcel, Place

# These hand each operation straight to their parent, so a value cut off from its gradient
# belongs to the parent.
_TRANSPARENT_TRACES = ("LinearizeTrace", "JVPTrace")


class Channel(protocol.Channel):
    def __init__(self) -> None:
        self._inbox: list[Parcel] | None = None

    def send(self, label: Any, arrays: Sequence[Any], repeats: int | None = None) -> None:
        def receive(shapes: list[tuple[int, ...]], pieces: list[list[Any]]) -> None:
            # Must never raise, which loses the weights, nor run JAX, which can hang.
            if (inbox := self._inbox) is not None:
                inbox.append((label, list(map(join, pieces, shapes))))

        # A bare callback would fire for each example under vmap, and again under remat.
        @jax.custom_batching.custom_vmap
        def emit(*values: Any) -> tuple[()]:
            shapes = [x.shape for x in values]
            jax.debug.callback(functools.partial(receive, shapes), list(map(cut, values)))
            return ()

        @emit.def_vmap
        def emit_whole_batch(size: int, batched: Sequence[bool], *values: Any) -> Any:
            pairs = zip(values, batched, strict=True)
            return emit(*(x if b else jnp.broadcast_to(x, (size, *x.shape)) for x, b in pairs)), ()

        emit(*arrays)

    def set_open(self, is_open: bool) -> None:
        jax.effects_barrier()
        self._inbox = [] if is_open else None

    def drain(self) -> list[list[Parcel]]:
        jax.effects_barrier()
        if self._inbox is None:
            return []
        parcels, self._inbox = self._inbox, []
        return [parcels]


class Port(protocol.Port):
    def __init__(self, channel: Channel, data: Any) -> None:
        super().__init__()
        self._trace = _opaque_trace()
        self._channel = channel
        self._rows = next((x.shape[:1] for x in jax.tree.leaves(data)), ())
        self.labels: list[Any] = []
        self.results: list[list[Any]] = []

    def place(self) -> Place:
        trace = _opaque_trace()
        if trace is self._trace:
            return Place.TOP
        return Place.VECTORIZED if type(trace).__name__ == "BatchTrace" else Place.NESTED

    def send(self, label: Any, arrays: Sequence[Any], whole: bool, repeats: int | None) -> None:
        if self.place() is Place.TOP:
            self.labels.append(label)
            self.results.append([self._readable_here(x, whole) for x in arrays])
        else:
            self._channel.send(label, arrays)

    def _readable_here(self, x: Any, whole: bool) -> Any:
        """Left alone, the compiler may put a result on devices that this process cannot read."""
        distribution = keras.distribution.distribution()
        if distribution is None or jax.process_count() == 1:
            return x
        by_row = whole and x.shape[:1] == self._rows
        axes = jax.sharding.PartitionSpec(*[distribution.batch_dim_name] * by_row)
        sharding = jax.sharding.NamedSharding(distribution.device_mesh.backend_mesh, axes)
        return jax.lax.with_sharding_constraint(x, sharding)


def to_parcels(labels: Sequence[Any], results: Sequence[Sequence[Any]]) -> list[Parcel]:
    pairs = zip(labels, results, strict=True)
    return [(label, [local_rows(x) for x in arrays]) for label, arrays in pairs]


def _opaque_trace() -> Any:
    with jax.extend.core.take_current_trace() as trace:
        while type(trace).__name__ in _TRANSPARENT_TRACES:
            trace = trace.parent_trace
        return trace
