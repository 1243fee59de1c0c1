"""Arrays that are spread over several processes. With one process these do next to nothing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec


class Share(NamedTuple):
    """Which part of some arrays one call of a host callback got."""

    position: int  # among the parts of the batch
    is_split: tuple[bool, ...]  # for each array; the others come whole with every part


def spans_processes() -> bool:
    return keras.distribution.distribution() is not None and jax.process_count() > 1


def _mesh_and_batch_axis() -> tuple[Any, str]:
    distribution = keras.distribution.distribution()
    return distribution.device_mesh.backend_mesh, distribution.batch_dim_name


def readable_here(x: Any, by_row: bool) -> Any:
    """Left alone, the compiler may put a result on devices that this process cannot read."""
    if not spans_processes():
        return x
    mesh, batch = _mesh_and_batch_axis()
    axes = PartitionSpec(batch) if by_row else PartitionSpec()
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, axes))


def call_on_each(function: Callable[[Share, Any], None], arrays: Any, by_row: list[bool]) -> None:
    """A host callback in every process; JAX's own gathers the arrays and runs in the first.

    Arrays that go `by_row` stay on their host: there is a call for each of its parts of the batch.
    """
    mesh, batch = _mesh_and_batch_axis()
    pairs = zip(arrays, by_row, strict=True)
    is_split = tuple(wanted and x.shape[0] % mesh.shape[batch] == 0 for x, wanted in pairs)
    positions = np.indices(mesh.devices.shape)[mesh.axis_names.index(batch)] * any(is_split)
    callers = {
        int(position): at
        for at, (device, position) in enumerate(zip(mesh.devices.flat, positions.flat, strict=True))
        if device.process_index == jax.process_index()
    }
    shares = {at: Share(position, is_split) for position, at in callers.items()}

    def on_host(device: Any, arrays: Any) -> None:
        if (share := shares.get(int(np.asarray(device)))) is not None:
            function(share, map(np.array, arrays))  # the step goes on to reuse its buffers

    def on_device(*arrays: Any) -> None:
        jax.debug.callback(on_host, jax.lax.axis_index(mesh.axis_names), arrays)

    specs = tuple(PartitionSpec(batch) if split else PartitionSpec() for split in is_split)
    jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=None)(*arrays)


def join_shares(parts: Sequence[tuple[Share, list[np.ndarray]]]) -> list[np.ndarray]:
    """This process's rows of each array."""
    shares, arrays = zip(*sorted(parts, key=lambda part: part[0]), strict=True)
    pairs = zip(shares[0].is_split, zip(*arrays, strict=True), strict=True)
    return [np.concatenate(pieces) if is_split else pieces[0] for is_split, pieces in pairs]


def local_rows(x: Any) -> np.ndarray:
    """Of an array whose first axis may be spread over processes."""
    if not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated:
        return np.asarray(x)
    by_first_row = {shard.index[0].start or 0: shard for shard in x.addressable_shards}
    return np.concatenate([np.asarray(by_first_row[row].data) for row in sorted(by_first_row)])
