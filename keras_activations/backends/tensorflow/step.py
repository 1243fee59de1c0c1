"""A second step function on TensorFlow, which assigns its exports to variables."""

import functools
import inspect
import types
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from keras_activations.backends import protocol
from keras_activations.backends.protocol import (
    Export,
    Function,
    Recording,
    StepFunction,
    Tensor,
    Transfer,
)
from keras_activations.backends.tensorflow import private, variables
from keras_activations.backends.tensorflow.export import Trace
from keras_activations.backends.tensorflow.tensors import replica_index, views_of


class SecondFunction(protocol.SecondFunction):
    def __init__(self, step: StepFunction, record: Recording, taps_gradients: bool) -> None:
        super().__init__(step, record, taps_gradients)
        self._traces: list[Trace] = []
        # Which of the traces ran is known only to the graph, so each replica has it say so.
        self._trace_that_ran: dict[tuple[int, str], tf.Variable] = {}
        self._eager_runs: dict[int, Trace] = {}
        self._results: list[Tensor] = []
        self._batch: list[np.ndarray] = []
        self._is_eager = self._is_xla = False
        self._is_from_keras = step.is_from_keras
        function, is_from_keras = step.function, step.is_from_keras
        # Keras compiles its steps without AutoGraph, and `tf.function` with it.
        converts = not is_from_keras and getattr(step.compile, "keywords", {}).get(
            "autograph", True
        )

        @functools.wraps(function, updated=())  # `input_signature` is matched to the signature
        def recorded(*args: object, **kwargs: object) -> object:
            self._is_eager, self._is_xla = tf.executing_eagerly(), private.under_xla()
            run = private.with_autograph(function) if converts and not self._is_eager else function
            trace = Trace()
            result = record(
                trace, lambda: run(*args, **kwargs), args[-1] if is_from_keras else None
            )
            self._note(trace)
            return result, trace.close()

        self._function = step.compile(tf.autograph.experimental.do_not_convert(recorded))

    @staticmethod
    def undecorated(owner: object, name: str) -> Function:
        # A `tf.function`'s cached graph would hide layers from us, or keep our operations.
        function = getattr(inspect.getattr_static(owner, name), "python_function", None)
        if function is None:
            return getattr(owner, name)
        method = function if name in vars(owner) else types.MethodType(function, owner)
        return private.with_autograph(method)

    @staticmethod
    def is_compiled(function: Function) -> bool:
        return hasattr(function, "get_concrete_function")

    @staticmethod
    def is_compiling() -> bool:
        return bool(tf.inside_function())

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        result, self._results = self._function(*args, **kwargs)
        self._batch = views_of(args) if self._is_from_keras else []
        return result

    def transfer(self) -> Transfer:
        """Fetches at once, since the next step assigns the same variables.

        A tensor may borrow the memory of a NumPy array that the user fills again for the next step.
        """
        ran, self._eager_runs = self._eager_runs, {}
        results, batch, self._results, self._batch = self._results, self._batch, [], []
        for (replica, _), variable in self._trace_that_ran.items():
            if (number := int(variables.read(variable))) > 0:
                ran[replica] = self._traces[number - 1]
                if len({device for _, device in self._trace_that_ran}) > 1:  # the next may differ
                    variable.assign(0)
        replicas = [_apart_from(batch, ran[replica].exports(results)) for replica in sorted(ran)]
        sent = [export for exports in replicas for export in exports if export.arrays]
        # The user's own step may take its data from anywhere.
        can_wait = self._is_from_keras or all(label.has_fixed_size for label, _ in sent)
        size = sum(x.nbytes for _, arrays in sent for x in arrays or ())
        return Transfer(lambda: replicas, size if can_wait else None)

    def can_retry(self, arguments: object, error: Exception) -> bool:
        # An XLA step changes its variables all at once, at its end; tracing changes none.
        return not self._is_eager and (self._is_xla or not isinstance(error, tf.errors.OpError))

    def _note(self, trace: Trace) -> None:
        if tf.executing_eagerly():
            self._eager_runs[replica_index()] = trace
            return
        where = replica_index(), variables.current_device()
        if where not in self._trace_that_ran:
            self._trace_that_ran[where] = variables.new_variable(tf.int64, [], None)
        self._traces.append(trace)
        self._trace_that_ran[where].assign(len(self._traces), read_value=False)
        self.caveat = self.caveat or _seeded_randomness(tf.compat.v1.get_default_graph())


def _apart_from(batch: Sequence[np.ndarray], exports: Sequence[Export]) -> list[Export]:
    def own(x: np.ndarray) -> np.ndarray:
        return x.copy() if any(np.may_share_memory(x, part) for part in batch) else x

    return [Export(label, arrays and list(map(own, arrays))) for label, arrays in exports]


def _seeded_randomness(graph: tf.Graph) -> str | None:
    """Each graph has a stream of its own for `tf.random`, which starts at the same seed."""
    for name, attributes in private.operations(graph):
        if "seed2" in attributes and (attributes["seed"].i or attributes["seed2"].i):
            return (
                f"the model draws seeded numbers from `tf.random` ({name}), and watched "
                "steps draw from a stream of their own, so training differs from an unwatched "
                "run as with another seed. `keras.random` with a `SeedGenerator` is unaffected."
            )
    return None
