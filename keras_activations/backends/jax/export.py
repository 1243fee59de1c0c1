"""Getting values out of a JAX trace."""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np

from keras_activations.backends import protocol
from keras_activations.backends.jax import sharding
from keras_activations.backends.jax.callback_pieces import cut, join
from keras_activations.backends.jax.sharding import Share
from keras_activations.backends.jax.tensors import with_batch_axis
from keras_activations.backends.protocol import Cargo, Parcel, Place, Surroundings

# These hand each operation straight to their parent, so a value cut off from its gradient
# belongs to the parent.
_TRANSPARENT_TRACES = ("LinearizeTrace", "JVPTrace")


class Channel(protocol.Channel):
    def __init__(self) -> None:
        # For each of this process's parts of the batch: (sender, label, share, arrays).
        self._inboxes: dict[int, list[tuple[object, Any, Share, list[np.ndarray]]]] = {}
        self._room = 0
        self.is_used = False
        # The batch size of the step being traced, as a shape. None: take it from what is sent.
        self.rows: tuple[int, ...] | None = None

    def send(self, label: Any, arrays: Sequence[Any], cargo: Cargo, repeats: int | None) -> None:
        sender, self.is_used, rows = object(), True, self.rows

        def receive(share: Share, arrays: Iterable[np.ndarray]) -> None:
            # Must never raise, which loses the weights, nor run JAX, which can hang.
            if len(inbox := self._inboxes.setdefault(share.position, [])) < self._room:
                inbox.append((sender, label, share, list(arrays)))

        def receive_whole(shapes: list[tuple[int, ...]], pieces: list[Any]) -> None:
            receive(Share(0, (False,) * len(shapes)), map(join, pieces, shapes))

        # A bare callback would fire for each example under vmap, and again under remat.
        @jax.custom_batching.custom_vmap
        def emit(*values: Any) -> tuple[()]:
            if sharding.spans_processes():
                sharding.call_on_each(receive, values, _by_row(values, cargo, rows))
            else:
                on_host = functools.partial(receive_whole, [x.shape for x in values])
                jax.debug.callback(on_host, list(map(cut, values)))
            return ()

        @emit.def_vmap
        def emit_whole_batch(size: int, batched: Sequence[bool], *values: Any) -> Any:
            return emit(*with_batch_axis(size, batched, values)), ()

        emit(*arrays)

    def expect(self, sends: int) -> None:
        jax.effects_barrier()
        self._inboxes, self._room = {}, sends

    def drain(self) -> list[list[Parcel]]:
        jax.effects_barrier()
        inboxes, self._inboxes = self._inboxes, {}
        # Devices may run independent sends in different orders, but one send's runs in the same.
        runs: dict[tuple[object, int], tuple[Any, list[Any]]] = {}
        for inbox in inboxes.values():
            turns: collections.Counter[object] = collections.Counter()
            for sender, label, share, arrays in inbox:
                turns[sender] += 1
                runs.setdefault((sender, turns[sender]), (label, []))[1].append((share, arrays))
        return [[(label, sharding.join_shares(parts)) for label, parts in runs.values()]]


class Port(protocol.Port):
    def __init__(self, channel: Channel, data: Any) -> None:
        super().__init__()
        self._trace = _opaque_trace()
        self._channel = channel
        channel.rows = next((x.shape[:1] for x in jax.tree.leaves(data)), ())
        self.labels: list[Any] = []
        self.results: list[list[Any]] = []

    def place(self) -> Place:
        trace = _opaque_trace()
        if trace is self._trace:
            return Place.TOP
        return Place.VECTORIZED if type(trace).__name__ == "BatchTrace" else Place.NESTED

    def surroundings(self) -> Surroundings:
        under_vmap = any(frame.f_code.co_name == "vmap_f" for frame in self.framework_frames())
        return super().surroundings()._replace(per_example=under_vmap)

    def send(self, label: Any, arrays: Sequence[Any], cargo: Cargo, repeats: int | None) -> None:
        if self.place() is Place.TOP:
            self.labels.append(label)
            by_row = _by_row(arrays, cargo, self._channel.rows)
            self.results.append(list(map(sharding.readable_here, arrays, by_row)))
        else:
            self._channel.send(label, arrays, cargo, repeats)


def _by_row(arrays: Sequence[Any], cargo: Cargo, rows: tuple[int, ...] | None) -> list[bool]:
    return [cargo is Cargo.OWN_ROWS and x.ndim > 0 and rows in (None, x.shape[:1]) for x in arrays]


def to_parcels(labels: Sequence[Any], results: Sequence[Sequence[Any]]) -> list[Parcel]:
    pairs = zip(labels, results, strict=True)
    return [(label, [sharding.local_rows(x) for x in arrays]) for label, arrays in pairs]


def _opaque_trace() -> Any:
    with jax.extend.core.take_current_trace() as trace:
        while type(trace).__name__ in _TRANSPARENT_TRACES:
            trace = trace.parent_trace
        return trace
