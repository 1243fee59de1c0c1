"""Getting values out of a JAX trace."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp

from keras_activations.backends import protocol
from keras_activations.backends.jax import processes
from keras_activations.backends.jax.callback_pieces import cut, join
from keras_activations.backends.protocol import Cargo, Parcel, Place

# These hand each operation straight to their parent, so a value cut off from its gradient
# belongs to the parent.
_TRANSPARENT_TRACES = ("LinearizeTrace", "JVPTrace")


class Channel(protocol.Channel):
    def __init__(self) -> None:
        self._inbox: list[Parcel] = []
        self._room = 0

    def send(self, label: Any, arrays: Sequence[Any], cargo: Cargo, repeats: int | None) -> None:
        def receive(kept: list[Any], shapes: list[tuple[int, ...]], pieces: list[Any]) -> None:
            # Must never raise, which loses the weights, nor run JAX, which can hang.
            if len(inbox := self._inbox) < self._room:
                whole = map(join, pieces, shapes)
                inbox.append((label, [x[rows] for x, rows in zip(whole, kept, strict=True)]))

        # A bare callback would fire for each example under vmap, and again under remat.
        @jax.custom_batching.custom_vmap
        def emit(*values: Any) -> tuple[()]:
            shapes = [x.shape for x in values]
            kept = [processes.own_rows(s) if cargo is Cargo.OWN_ROWS else ... for s in shapes]
            processes.call_on_each(functools.partial(receive, kept, shapes), list(map(cut, values)))
            return ()

        @emit.def_vmap
        def emit_whole_batch(size: int, batched: Sequence[bool], *values: Any) -> Any:
            pairs = zip(values, batched, strict=True)
            return emit(*(x if b else jnp.broadcast_to(x, (size, *x.shape)) for x, b in pairs)), ()

        emit(*arrays)

    def expect(self, sends: int) -> None:
        jax.effects_barrier()
        self._inbox, self._room = [], sends

    def drain(self) -> list[list[Parcel]]:
        jax.effects_barrier()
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

    def send(self, label: Any, arrays: Sequence[Any], cargo: Cargo, repeats: int | None) -> None:
        if self.place() is Place.TOP:
            self.labels.append(label)
            by_row = [cargo is Cargo.OWN_ROWS and x.shape[:1] == self._rows for x in arrays]
            self.results.append(list(map(processes.readable_here, arrays, by_row)))
        else:
            self._channel.send(label, arrays, cargo, repeats)


def to_parcels(labels: Sequence[Any], results: Sequence[Sequence[Any]]) -> list[Parcel]:
    pairs = zip(labels, results, strict=True)
    return [(label, [processes.local_rows(x) for x in arrays]) for label, arrays in pairs]


def _opaque_trace() -> Any:
    with jax.extend.core.take_current_trace() as trace:
        while type(trace).__name__ in _TRANSPARENT_TRACES:
            trace = trace.parent_trace
        return trace
