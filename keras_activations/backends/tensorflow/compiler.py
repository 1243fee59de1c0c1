"""XLA's own operations, in TensorFlow."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from keras_activations.backends.tensorflow.private import xla
from keras_activations.summaries import compiler
from keras_activations.summaries.compiler import Fact, Traceable

_COMBINE = {"sum": tf.add, "min": tf.minimum, "max": tf.maximum}


class Compiler(compiler.Compiler):
    def reduce(self, arrays: Sequence[Any], hows: Sequence[str], axis: int) -> Sequence[Any]:
        starts = [compiler.neutral(how, x.dtype.name) for how, x in zip(hows, arrays, strict=True)]
        reducer = _reducer(tuple(hows), tuple(x.dtype for x in arrays))
        return list(xla().variadic_reduce(list(arrays), starts, [axis], reducer))

    def barrier(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return list(xla().optimization_barrier(*arrays))

    def part(self, vector: Any, start: Any, count: Any) -> Any:
        part = tf.slice(vector, [start], [self.ops.constant(count, start)])
        part.set_shape([None if tf.is_tensor(count) else count])
        return part

    def repeat(self, times: Any, function: Callable[[Any, Any], Any], x: Any) -> Any:
        def step(turn: Any, x: Any) -> Any:
            return turn + 1, function(turn, x)

        first = tf.zeros([], tf.int64)
        if not tf.is_tensor(times) and times == 1:
            return function(first, x)
        return tf.while_loop(lambda turn, _: turn < times, step, (first, x))[1]

    def add_ones(self, counts: Any, index: Any) -> Any:
        index = tf.reshape(index, [-1])
        return tf.tensor_scatter_nd_add(counts, index[:, None], tf.ones_like(index, counts.dtype))

    def for_each(self, function: Callable[..., list[Any]], stacks: Sequence[Any]) -> list[Any]:
        """A loop, since TensorFlow cannot vectorize `reduce`."""
        specs = [tf.TensorSpec(stack.shape[1:], stack.dtype) for stack in stacks]
        body = tf.function(function, autograph=False).get_concrete_function(*specs)
        results = [tf.TensorSpec(x.shape, x.dtype) for x in body.structured_outputs]
        return list(tf.map_fn(lambda slices: body(*slices), stacks, fn_output_signature=results))

    def traced_once(
        self, function: Traceable[Fact], arrays: Sequence[Sequence[Any]], *settings: Hashable
    ) -> tuple[list[Any], Fact]:
        specs = tuple(tuple(tf.TensorSpec(x.shape, x.dtype) for x in some) for some in arrays)
        traced, fact = _traced(function, self, settings, specs)
        return traced(tuple(map(tuple, arrays))), fact


@functools.lru_cache(maxsize=256)
def _traced(function: Any, compiler: Compiler, settings: Any, specs: Any) -> tuple[Any, Any]:
    facts = []

    def of_arrays(arrays: Any) -> Any:
        found, fact = function(compiler, arrays, *settings)
        facts.append(fact)
        return found

    return tf.function(of_arrays, autograph=False).get_concrete_function(specs), facts[0]


@functools.cache
def _reducer(hows: tuple[str, ...], dtypes: tuple[Any, ...]) -> Any:
    def combine(*numbers: Any) -> list[Any]:
        pairs = zip(hows, numbers, numbers[len(hows) :], strict=False)
        return [_COMBINE[how](a, b) for how, a, b in pairs]

    specs = [tf.TensorSpec([], dtype) for dtype in dtypes] * 2
    return tf.function(combine, autograph=False).get_concrete_function(*specs)
