"""The operations that summaries are written in, in TensorFlow."""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from keras_activations.backends import protocol
from keras_activations.backends.protocol.array_ops import VALUES_FOR_A_BRANCH
from keras_activations.backends.tensorflow.compiler import Compiler
from keras_activations.backends.tensorflow.padding import can_pad, padded
from keras_activations.backends.tensorflow.private import under_xla
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.reduce import Packing, reduce

_MANY_SUMS = 64  # no device has the memory for this many sums of 2^31 values each
VALUES_FOR_XLA = 1 << 17  # a smaller tensor does not repay the time to compile
_COPIES = 32  # of the table, as a GPU's threads queue up for one counter
_ROW_COUNTS_IN_AN_OCTAVE = 4


class ArrayOps(protocol.ArrayOps):
    xp = SimpleNamespace(
        abs=tf.abs,
        concatenate=tf.concat,
        floor=tf.floor,
        isfinite=tf.math.is_finite,
        maximum=tf.maximum,
        minimum=tf.minimum,
        not_equal=tf.not_equal,
        sign=tf.sign,
        sqrt=tf.sqrt,
        stack=tf.stack,
        where=tf.where,
    )
    wide = True  # a batch's size may be unknown until the step runs, too late to cut it
    is_eager = False

    @property
    def integer(self) -> str:
        # Outside XLA, TensorFlow keeps int32 tensors on the host, even beside a GPU.
        return "int32" if under_xla() or self.on_cpu() else "int64"

    def dtype(self, x: Any) -> str:
        return str(x.dtype.name)

    def shape(self, x: Any) -> Sequence[Any]:
        sizes = enumerate(x.shape)
        return [tf.shape(x, tf.int64)[axis] if size is None else size for axis, size in sizes]

    def cast(self, x: Any, dtype: str) -> Any:
        return tf.cast(x, dtype)

    def constant(self, value: Any, like: Any) -> Any:
        return tf.cast(value, like.dtype) if tf.is_tensor(value) else tf.constant(value, like.dtype)

    def reshape(self, x: Any, shape: Sequence[Any]) -> Any:
        return tf.reshape(x, shape)

    def move_to_end(self, x: Any, axis: int) -> Any:
        order = list(range(len(x.shape)))
        order.append(order.pop(axis))
        return tf.transpose(x, order)

    def with_fixed_sizes(self, x: Any, mask: Any) -> tuple[Any, Any]:
        may_vary = None in tuple(x.shape)[:-1] and under_xla()
        return padded(x, mask) if may_vary and can_pad() else (x, mask)

    def row_mask(self, mask: Any, x: Any) -> Any:
        rank, shape = len(mask.shape), tf.shape(x, tf.int64)
        marked, rows_each = tf.reduce_prod(shape[:rank]), tf.reduce_prod(shape[rank:-1])
        # Sizes may be unknown until the step runs, and a mask that does not fit must not stop it.
        fits = tf.reduce_all(tf.shape(mask, tf.int64) == shape[:rank])
        flags = tf.concat([tf.reshape(mask, [-1]), tf.ones([marked], tf.bool)], 0)[:marked] | ~fits
        return tf.reshape(tf.broadcast_to(flags[:, None], [marked, rows_each]), [-1])

    def sum(self, x: Any, axis: int | None = None) -> Any:
        is_total_count = x.dtype == tf.int32 and axis is None
        return tf.reduce_sum(tf.cast(x, tf.int64) if is_total_count else x, axis)

    def count(self, flags: Any, axis: int | None = None) -> Any:
        """Flags are added up in 32 bits, which is faster, where they are known to be few."""
        shape = flags.shape
        if axis is None and shape.rank:
            return self.sum(self.count(flags, shape.rank - 1))
        is_narrow = axis is not None and (
            (shape[axis] or 2**31) < 2**31
            or math.prod(size or 1 for at, size in enumerate(shape) if at != axis) >= _MANY_SUMS
        )
        return tf.reduce_sum(tf.cast(flags, self.integer if is_narrow else "int64"), axis)

    def max(self, x: Any, axis: int | None = None) -> Any:
        return tf.reduce_max(x, axis)

    def min(self, x: Any, axis: int | None = None) -> Any:
        return tf.reduce_min(x, axis)

    def bincount(self, indices: Any, length: int) -> Any:
        flat = tf.reshape(indices, [-1])
        if under_xla():
            return tf.math.unsorted_segment_sum(tf.ones_like(flat, tf.int64), flat, length)
        if not self.on_cpu():
            # A GPU has no int64 kernel for this, and refuses DenseBincount in deterministic mode.
            flat += (tf.range(tf.size(flat, flat.dtype)) & (_COPIES - 1)) * length
            ones = tf.ones_like(flat, tf.float64)
            copies = tf.math.unsorted_segment_sum(ones, flat, _COPIES * length)
            return tf.cast(tf.reduce_sum(tf.reshape(copies, [_COPIES, length]), 0), tf.int64)
        no_weights = tf.zeros([0], tf.int64)
        counts = tf.raw_ops.DenseBincount(input=flat, size=length, weights=no_weights)
        return tf.ensure_shape(counts, [length])

    def shift(self, x: Any, bits: Any) -> Any:
        return tf.bitwise.right_shift(x, bits)

    shift_in_place = shift

    def arange(self, length: int, like: Any) -> Any:
        return tf.range(self.constant(length, like))

    def cumsum(self, x: Any) -> Any:
        return tf.cumsum(x, -1)

    def take(self, x: Any, indices: Any) -> Any:
        return tf.gather(x, indices, axis=len(x.shape) - 1, batch_dims=len(indices.shape) - 1)

    def largest(self, x: Any, count: int) -> Any:
        return tf.math.top_k(x, count, sorted=False).indices

    def bitcast(self, x: Any, dtype: str) -> Any:
        return tf.bitcast(x, dtype)

    def words(self, x: Any) -> Any:
        return tf.bitcast(tf.reshape(tf.bitcast(x, self._word), [-1]), tf.int32)

    @property
    def _word(self) -> Any:
        """A dtype of 32 bits that stays on the device. See `integer`."""
        return tf.int32 if self.integer == "int32" else tf.float32

    def concatenate(self, vectors: Sequence[Any]) -> Any:
        if vectors[0].dtype == tf.int32:
            return tf.bitcast(tf.concat([tf.bitcast(x, self._word) for x in vectors], 0), tf.int32)
        return tf.concat(vectors, 0)

    def call(self, function: Callable[[Any], Any], x: Any) -> Any:
        return function(x)

    def reduce(self, x: Any, kept_rows: Any, needs: Needs) -> tuple[Any, Packing]:
        thinned = self.must_thin()
        if tf.executing_eagerly() or needs.functions:
            compiler = self.compiler() if under_xla() else None
            return reduce(self, x, kept_rows, needs, thinned, compiler=compiler)

        def traced(x: Any, kept_rows: Any, compiler: Compiler | None) -> tuple[Any, Packing]:
            arrays = [x] if kept_rows is None else [x, kept_rows]
            specs = tuple(tf.TensorSpec(array.shape, array.dtype) for array in arrays)
            setting = under_xla(), self.on_cpu()
            function, packing = _traced_reduction(self, specs, needs, thinned, compiler, setting)
            return tf.bitcast(function(*arrays), tf.int32), packing

        if under_xla():
            return traced(x, kept_rows, self.compiler())
        # On a CPU, XLA is several times as fast with a large tensor, whatever compiles the model.
        rows, units = x.shape
        is_small = units is None or (rows is not None and rows * units < VALUES_FOR_XLA)
        if is_small or not self.on_cpu() or (compiler := self.compiler()) is None:
            return traced(x, kept_rows, None)
        if rows is not None:
            return traced(x, kept_rows, compiler)
        packings = []

        def words(vector: Any, packing: Packing) -> Any:
            packings.append(packing)
            return vector

        vector = tf.cond(
            tf.size(x, tf.int64) < VALUES_FOR_XLA,
            lambda: words(*traced(x, kept_rows, None)),
            lambda: words(*traced(*_in_few_sizes(x, kept_rows), compiler)),
        )
        return vector, packings[0]

    def compiler_of(self, x: Any) -> Any:
        return self.compiler() if not tf.executing_eagerly() and under_xla() else None

    def compiler(self) -> Any:
        def run(function: Callable[..., Any], *arrays: Any) -> Any:
            return tf.function(function, autograph=False, jit_compile=True)(*arrays)

        return self.trusted(Compiler(self, self.on_cpu()), run)

    def full(self, length: Any, count: Any) -> Any:
        return tf.fill([length], tf.convert_to_tensor(count, tf.int64))

    def knowing_if_finite(self, x: Any, function: Callable[[bool], Any]) -> Any:
        size = x.shape.num_elements()
        if under_xla() or not self.on_cpu() or (size is not None and size < VALUES_FOR_A_BRANCH):
            return function(False)
        is_finite = tf.math.is_finite(tf.reduce_sum(x))
        return tf.cond(is_finite, lambda: function(True), lambda: function(False))

    def if_any_is_negative(self, low: Any, function: Callable[[Any], Any], x: Any) -> Any:
        if under_xla() or not self.on_cpu():
            return function(x)
        return tf.cond(low < 0, lambda: function(x), lambda: x)  # its integer operations are slow

    def must_thin(self) -> bool:
        # What a loop sends is appended to a variable, which is copied each time or has fixed room.
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        return getattr(graph, "is_control_flow_graph", False) or super().must_thin()

    def on_cpu(self) -> bool:
        return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


def _in_few_sizes(x: Any, kept_rows: Any) -> tuple[Any, Any]:
    """With up to a quarter more rows, all masked, because XLA compiles again for each size."""
    rows = tf.shape(x, tf.int64)[0]
    octave = tf.cast(tf.math.log(tf.cast(rows, tf.float64)) / math.log(2), tf.int64)
    step = tf.maximum(2**octave // _ROW_COUNTS_IN_AN_OCTAVE, 1)
    more = tf.stack([0, -rows % step])
    kept_rows = tf.ones([rows], tf.bool) if kept_rows is None else kept_rows
    return tf.pad(x, [more, 0 * more]), tf.pad(kept_rows, [more])


@functools.lru_cache(maxsize=256)
def _traced_reduction(
    ops: ArrayOps, specs: Any, needs: Needs, thinned: bool, compiler: Compiler | None, setting: Any
) -> tuple[Any, Packing]:
    """Tracing a reduction takes a tenth of a second, and a deep network repeats a few shapes."""
    packings = []

    def words(x: Any, kept_rows: Any = None) -> Any:
        vector, packing = reduce(ops, x, kept_rows, needs, thinned, compiler=compiler)
        packings.append(packing)
        return tf.bitcast(vector, ops._word)

    starts_xla = compiler is not None and not under_xla()
    function = tf.function(words, autograph=False, jit_compile=starts_xla or None)
    return function.get_concrete_function(*specs), packings[0]
