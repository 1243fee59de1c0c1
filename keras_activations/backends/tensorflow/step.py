"""TensorFlow's step functions."""

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx

from keras_activations.backends import keras_private, protocol
from keras_activations.backends.protocol import Fetch, Shipment
from keras_activations.backends.tensorflow import variables
from keras_activations.backends.tensorflow.export import Port
from keras_activations.backends.tensorflow.tensors import replica_index

# The step is over by now, so only long work gains from being handed to another thread.
_BYTES_FOR_A_THREAD = 4 << 20


class StepCall(protocol.StepCall):
    def batches(self) -> Iterator[Any]:
        return itertools.islice(self.args[0], self.model.steps_per_execution)

    def call_with(self, function: Callable[..., Any], batch: Any) -> Any:
        return function([batch] if self.mode == "predict" else iter([batch]))

    def run_plain(self, function: Callable[..., Any], batch: Any) -> None:
        self.results.append(self.call_with(function, batch))

    def run_whole(self, function: Callable[..., Any]) -> tuple[Any, int] | None:
        # The graph draws its own batches, so only the optimizer can tell how many there were.
        optimizer = self.model.optimizer
        counts_every_batch = (
            self._has_keras_step()
            and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
            and self.model.trainable_weights
        )
        if not counts_every_batch:
            return None
        before = keras_private.batches_applied(optimizer)
        return function(*self.args), keras_private.batches_applied(optimizer) - before

    def build(self, x: Any) -> None:
        def placeholder(leaf: Any) -> Any:
            if not isinstance(leaf, tf.Tensor):
                return leaf
            return keras.KerasTensor(tuple(leaf.shape), leaf.dtype.name)

        if not self.model.built:
            keras_private.build_symbolically(self.model, keras.tree.map_structure(placeholder, x))

    def snapshot(self) -> Any:
        optimizer = self.model.optimizer
        # Its moments would be made during the step, and so keep the step's NaN.
        if self._has_keras_step() and not optimizer.built:
            optimizer.build(self.model.trainable_weights)
        return super().snapshot()

    def _has_keras_step(self) -> bool:
        return type(self.model).train_step is keras.Model.train_step

    def _copy(self, value: Any) -> Any:
        return tf.identity(value)


class SecondStep(protocol.SecondStep):
    @staticmethod
    def undecorated(owner: Any, name: str) -> Any:
        # A `tf.function`'s cached graph would hide layers from us, or keep our operations.
        function = getattr(inspect.getattr_static(owner, name), "python_function", None)
        if function is None:
            return getattr(owner, name)
        method = function if name in vars(owner) else types.MethodType(function, owner)
        enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)  # its `if` may need AutoGraph
        return tf.__internal__.autograph.tf_convert(method, enabled, user_requested=True)

    def make_step(self) -> Callable[..., Any]:
        self._traces: list[tuple[Port, Any]] = []
        # Which of the traces ran is known only to the graph, so each replica has it say so.
        self._trace_that_ran: dict[int, Any] = {}
        self._eager_runs: dict[int, tuple[Port, Any]] = {}
        self._returns_exports = self.compiled

        @tf.autograph.experimental.do_not_convert
        def step(data: Any) -> Any:
            port, replica = Port(), replica_index()
            result, manifest = self.record(port, lambda: self.original(data), data)
            exports = port.results
            port.close()
            if tf.executing_eagerly():
                self._eager_runs[replica] = port, manifest
            else:
                if replica not in self._trace_that_ran:
                    self._trace_that_ran[replica] = variables.new_variable(tf.int64, [], None)
                self._trace_that_ran[replica].assign(len(self._traces), read_value=False)
                self._traces.append((port, manifest))
                self.caveat = self.caveat or _seeded_randomness(tf.compat.v1.get_default_graph())
            return (result, exports) if self._returns_exports else result

        return step

    def run(self, call: StepCall, batch: Any) -> Fetch:
        with self.step_in_place():
            result = call.call_with(self.function, batch)
        result, exports = result if self._returns_exports else (result, [])
        call.results.append(result)

        @functools.cache
        def fetch() -> list[Shipment]:
            ran, self._eager_runs = self._eager_runs, {}
            for replica, number in self._trace_that_ran.items():
                ran[replica] = self._traces[int(variables.read(number))]
            in_order = (ran[replica] for replica in sorted(ran))
            return [Shipment(manifest, port.parcels(exports)) for port, manifest in in_order]

        return fetch

    def set_aside(self, fetch: Fetch) -> int | None:
        parcels = [parcel for shipment in fetch() for parcel in shipment.parcels]  # now
        size = sum(x.nbytes for _, arrays in parcels for x in arrays or ())
        return size if size >= _BYTES_FOR_A_THREAD else None

    def can_retry(self, call: StepCall, error: Exception) -> bool:
        # An XLA step changes its variables all at once, at its end; tracing changes none.
        while_tracing = not self.model.run_eagerly and not isinstance(error, tf.errors.OpError)
        return self.compiled or while_tracing


def _seeded_randomness(graph: Any) -> str | None:
    """Each graph has a stream of its own for `tf.random`, which starts at the same seed."""
    for operation in graph.get_operations():
        is_seeded = "seed2" in operation.node_def.attr and operation.get_attr("seed2")
        if is_seeded and operation.op_def.is_stateful:
            return (
                f"the model draws seeded numbers from `tf.random` ({operation.type}), and watched "
                "steps draw from a stream of their own, so training differs from an unwatched "
                "run as with another seed. `keras.random` with a `SeedGenerator` is unaffected."
            )
    return None
