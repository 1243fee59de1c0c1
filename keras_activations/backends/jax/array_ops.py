"""The operations that summaries are written in, in JAX."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_activations.backends import protocol
from keras_activations.backends.jax import sharding
from keras_activations.backends.jax.compiler import Compiler, Static
from keras_activations.backends.protocol.array_ops import VALUES_FOR_A_BRANCH
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.reduce import Packing, reduce


class ArrayOps(protocol.ArrayOps):
    xp = jnp
    is_eager = False

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(dtype)

    def bincount(self, indices: Any, length: int) -> Any:
        return jnp.zeros(length, jnp.int32).at[indices].add(1, mode="promise_in_bounds")

    def largest(self, x: Any, count: int) -> Any:
        if jax.process_count() > 1:  # `top_k` would gather the shares of all devices first
            return jnp.argsort(-x)[..., :count]
        return jax.lax.top_k(x, count)[1]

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
        thinned = self.must_thin()
        if needs.functions:  # a user's function may rely on running eagerly when the model does
            compiler = self.compiler(_devices()) if isinstance(x, jax.core.Tracer) else None
            return reduce(self, x, kept_rows, needs, thinned, compiler=compiler)
        shares = _shares(len(x)) if needs.bins else 1
        compiler = self.compiler(_devices() // shares)
        words, static = _compiled_reduction(self, x, kept_rows, needs, thinned, shares, compiler)
        return words, static.fact

    def compiler_of(self, x: Any) -> Compiler | None:
        is_whole = isinstance(x, jax.core.Tracer) and _shares(len(x)) == 1
        return self.compiler(_devices()) if is_whole else None

    def compiler(self, devices: int) -> Compiler | None:
        platform = jax.default_backend()
        compiler = Compiler(self, self.on_cpu(), platform == "tpu")
        if platform != "cpu" and not self.trusted(compiler, lambda f, *arrays: jax.jit(f)(*arrays)):
            return None
        return replace(compiler, devices=devices)

    def on_cpu(self) -> bool:
        return jax.default_backend() == "cpu" and keras.distribution.distribution() is None


def _devices() -> int:
    """How many share a batch."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return 1
    mesh = distribution.device_mesh
    return int(
        dict(zip(mesh.axis_names, mesh.shape, strict=True)).get(distribution.batch_dim_name, 1)
    )


def _shares(rows: int) -> int:
    """Each device thins the counts of its own rows, or whole tables would cross the network."""
    distribution = keras.distribution.distribution()
    if jax.process_count() == 1 or not isinstance(distribution, keras.distribution.DataParallel):
        return 1
    return 1 if rows % _devices() else _devices()


@functools.partial(jax.jit, static_argnums=(0, 3, 4, 5, 6))
def _compiled_reduction(
    ops: ArrayOps,
    x: Any,
    kept_rows: Any,
    needs: Needs,
    thinned: bool,
    shares: int,
    compiler: Compiler | None,
) -> tuple[Any, Static]:
    """Traced once for each shape, however many layers have it."""

    def of_share(x: Any, kept_rows: Any) -> tuple[Any, Static]:
        words, packing = reduce(ops, x, kept_rows, needs, thinned, shares, compiler)
        return words, Static(packing)

    if shares == 1:
        return of_share(x, kept_rows)
    split = jax.tree.map(
        lambda a: a.reshape(shares, len(a) // shares, *a.shape[1:]), (x, kept_rows)
    )
    words, static = jax.vmap(of_share)(*split)
    # Left split, the words would make the compiler split the weights' gradients to match.
    return sharding.readable_here(words, False).ravel(), static
