"""Arrays that are spread over several processes. With one process these do next to nothing."""

from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec


def _sharding(by_row: bool) -> Any:
    """None where one process holds everything."""
    distribution = keras.distribution.distribution()
    if distribution is None or jax.process_count() == 1:
        return None
    axes = PartitionSpec(distribution.batch_dim_name) if by_row else PartitionSpec()
    return NamedSharding(distribution.device_mesh.backend_mesh, axes)


def readable_here(x: Any, by_row: bool) -> Any:
    """Left alone, the compiler may put a result on devices that this process cannot read."""
    sharding = _sharding(by_row)
    return x if sharding is None else jax.lax.with_sharding_constraint(x, sharding)


def own_rows(shape: tuple[int, ...]) -> Any:
    """The index of this process's rows in a global array."""
    sharding = _sharding(by_row=True)
    if sharding is None or not shape or shape[0] % sharding.mesh.shape[sharding.spec[0]]:
        return ...
    shards = sharding.addressable_devices_indices_map(shape).values()
    return np.unique([np.arange(shape[0])[shard[0]] for shard in shards])


def call_on_each(function: Callable[[Any], None], values: Any) -> None:
    """A host callback with the global values, once in every process; JAX's runs in the first."""
    if (sharding := _sharding(by_row=False)) is None:
        jax.debug.callback(function, values)
        return
    mesh = sharding.mesh
    ours = list(mesh.devices.flat).index(mesh.local_devices[0])

    def on_host(device: Any, values: Any) -> None:
        if np.asarray(device) == ours:
            function(values)

    def on_device(values: Any) -> None:
        jax.debug.callback(on_host, jax.lax.axis_index(mesh.axis_names), values)

    jax.shard_map(on_device, mesh=mesh, in_specs=PartitionSpec(), out_specs=None)(values)


def local_rows(x: Any) -> np.ndarray:
    """Of an array whose first axis may be spread over processes."""
    if not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated:
        return np.asarray(x)
    by_first_row = {shard.index[0].start or 0: shard for shard in x.addressable_shards}
    return np.concatenate([np.asarray(by_first_row[row].data) for row in sorted(by_first_row)])
