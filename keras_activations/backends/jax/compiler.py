"""XLA's own operations, in JAX."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from keras_activations.summaries import compiler
from keras_activations.summaries.compiler import Fact, Traceable

_COMBINE = {"sum": lax.add, "min": lax.min, "max": lax.max}
_ONE_EACH = lax.ScatterDimensionNumbers((), (0,), (0,))
_SIDE = 128  # of a TPU's matrix unit


@dataclass(frozen=True)
class Compiler(compiler.Compiler):
    on_tpu: bool = False
    devices: int = 1  # that share a batch

    def reduce(self, arrays: Sequence[Any], hows: Sequence[str], axis: int) -> Sequence[Any]:
        def combine(some: Any, others: Any) -> list[Any]:
            return [_COMBINE[how](a, b) for how, a, b in zip(hows, some, others, strict=True)]

        starts = [compiler.neutral(how, x.dtype.name) for how, x in zip(hows, arrays, strict=True)]
        return list(lax.reduce(list(arrays), starts, combine, (axis,)))

    def barrier(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return list(lax.optimization_barrier(list(arrays)))

    def part(self, vector: Any, start: Any, count: Any) -> Any:
        return lax.dynamic_slice_in_dim(vector, start, count, allow_negative_indices=False)

    def repeat(self, times: Any, function: Callable[[Any, Any], Any], x: Any) -> Any:
        def step(state: Any) -> Any:
            return state[0] + 1, function(*state)

        if times == 1:
            return function(jnp.int32(0), x)
        # Or a narrow dtype is widened before the loop, in a copy of the whole tensor.
        with set_xla_metadata(_xla_disable_loop_instr_hoisting=True):
            return lax.while_loop(lambda state: state[0] < times, step, (jnp.int32(0), x))[1]

    def add_ones(self, counts: Any, index: Any) -> Any:
        ones = jnp.ones(index.size, counts.dtype)
        return lax.scatter_add(counts, index.reshape(-1, 1), ones, _ONE_EACH, mode="drop")

    def for_each(self, function: Callable[..., list[Any]], stacks: Sequence[Any]) -> list[Any]:
        if self.on_cpu:  # where a launch costs little, and a slice stays in the cache
            return list(lax.map(lambda slices: function(*slices), stacks))
        return jax.vmap(function)(*stacks)

    def traced_once(
        self, function: Traceable[Fact], arrays: Sequence[Sequence[Any]], *settings: Hashable
    ) -> tuple[list[Any], Fact]:
        found, static = _traced(function, self, settings, arrays)
        return found, static.fact

    def in_copies(self, index: Any, counted: Any, length: int, zero: Any) -> Any:
        if self.on_tpu:
            return _by_product(jnp.where(counted, index, -1), length)
        in_copies = super().in_copies
        if self.devices == 1 or len(index) % self.devices:
            return in_copies(index, counted, length, zero)
        # Each device adds up its own copies, or all of them would travel.
        shares = (x.reshape(self.devices, -1, x.shape[1]) for x in (index, counted))
        counts = jax.vmap(lambda own, flags: in_copies(own, flags, length, zero))(*shares)
        return counts.sum(0, dtype=counts.dtype)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """Travels among a compiled function's results."""

    fact: Any


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _traced(function: Any, compiler: Compiler, settings: Any, arrays: Any) -> tuple[Any, Static]:
    found, fact = function(compiler, arrays, *settings)
    return found, Static(fact)


def _by_product(index: Any, length: int) -> Any:
    """A TPU scatters one value at a time, but is quick to multiply two one-hot matrices."""
    high = jax.nn.one_hot(index // _SIDE, length // _SIDE, dtype=jnp.int8)
    low = jax.nn.one_hot(index % _SIDE, _SIDE, dtype=jnp.int8)
    return jnp.einsum("ruh,rul->hl", high, low, preferred_element_type=jnp.int32).ravel()
