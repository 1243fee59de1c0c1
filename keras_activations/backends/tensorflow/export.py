"""Getting values out of a TensorFlow graph by assigning them to variables."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_activations.backends import protocol
from keras_activations.backends.protocol import Cargo, Parcel, Place, Surroundings
from keras_activations.backends.tensorflow import variables
from keras_activations.backends.tensorflow.tensors import replica_index, under_xla, view

_LEAST_CAPACITY = 1 << 20
_USUAL_REPEATS = 128
_MAX_RANK = 8


class _Sender:
    """One `Channel.send` in a graph: a log of values for each array, and one of their shapes."""

    def __init__(self, label: Any, arrays: Sequence[Any], repeats: int | None) -> None:
        def capacity(size: int | None) -> int | None:
            wanted = (size or 0) * (repeats or _USUAL_REPEATS)
            return max(_LEAST_CAPACITY, wanted) if under_xla() else None

        self.label = label
        self._logs = [variables.Log(x.dtype, capacity(x.shape.num_elements())) for x in arrays]
        self._headers = variables.Log(tf.int64, capacity(1 + _MAX_RANK * len(arrays)))

    def send(self, arrays: Sequence[Any], turn: Any, is_open: Any) -> None:
        header = [[turn]]
        for log, x in zip(self._logs, arrays, strict=True):
            log.append(x, is_open)
            header += [[tf.cast(tf.rank(x), tf.int64)], tf.shape(x, tf.int64)]
        self._headers.append(tf.concat(header, 0), is_open)

    def drain(self) -> list[tuple[int, Parcel]]:
        headers, *flats = (log.drain() for log in [self._headers, *self._logs])
        if headers is None:
            return [(0, (self.label, None))]
        numbers, starts, parcels = iter(headers.tolist()), [0] * len(flats), []
        for turn in numbers:
            arrays = []
            for at, flat in enumerate(flats):
                shape = [next(numbers) for _ in range(next(numbers))]
                start, starts[at] = starts[at], starts[at] + math.prod(shape)
                if flat is not None:
                    arrays.append(flat[start : starts[at]].reshape(shape))
            parcels.append((turn, (self.label, arrays if len(arrays) == len(flats) else None)))
        return parcels


class _Lane:
    """One replica's part of a channel."""

    def __init__(self) -> None:
        self.turn = variables.new_variable(tf.int64, [], None)
        self.is_open = variables.new_variable(tf.int64, [], None)
        self.senders: list[_Sender] = []
        self.eager: list[Parcel] = []

    def drain(self) -> list[Parcel]:
        sent = [parcel for sender in self.senders for parcel in sender.drain()]
        eager, self.eager = self.eager, []
        return eager + [parcel for _, parcel in sorted(sent, key=lambda pair: pair[0])]


class Channel(protocol.Channel):
    def __init__(self) -> None:
        self._lanes: dict[int, _Lane] = {}
        self._is_open = False

    def send(self, label: Any, arrays: Sequence[Any], cargo: Cargo, repeats: int | None) -> None:
        if (lane := self._lanes.get(replica_index())) is None:
            lane = self._lanes[replica_index()] = _Lane()
            with tf.init_scope():
                lane.is_open.assign(int(self._is_open))
        if not tf.executing_eagerly():
            sender = _Sender(label, arrays, repeats)
            sender.send(arrays, lane.turn.assign_add(1), lane.is_open.read_value())
            lane.senders.append(sender)
        elif self._is_open:
            lane.eager.append((label, [np.asarray(x.numpy()) for x in arrays]))

    def set_open(self, is_open: bool) -> None:
        if self._is_open:
            self.drain()
        self._is_open = is_open
        for lane in self._lanes.values():
            lane.is_open.assign(int(is_open))

    def drain(self) -> list[list[Parcel]]:
        return [self._lanes[replica].drain() for replica in sorted(self._lanes)]


class Port(protocol.Port):
    def __init__(self) -> None:
        super().__init__()
        self._graph = _current_graph()
        self._channel = Channel()
        self._channel.set_open(True)
        # For each send: its label, and for each array a variable, a value, or None for a result.
        self._sent: list[tuple[Any, list[tuple[Any, Any]]]] = []
        self._variables: list[Any] = []
        self._resizable = not under_xla()
        self.results: list[Any] = []

    def place(self) -> Place:
        if any(frame.f_code.co_name == "vectorized_map" for frame in self.framework_frames()):
            return Place.UNREACHABLE  # it would reorder our reads and writes
        graph = _current_graph()
        if graph is self._graph:
            return Place.TOP
        # The gradient of a loop or branch may use no variable that its forward pass did not.
        while getattr(graph, "is_control_flow_graph", False) and "Grad" not in type(graph).__name__:
            graph = graph.outer_graph
        # Any other graph is a `tf.function` of the user's, which would keep our operations.
        return Place.NESTED if graph is self._graph else Place.UNREACHABLE

    def surroundings(self) -> Surroundings:
        names = {frame.f_code.co_name for frame in self.framework_frames()}
        return Surroundings(
            super().surroundings().loop,
            replay="inner_recompute_grad" in names,
            discarded="get_fn_output_signature" in names,
        )

    def send(self, label: Any, arrays: Sequence[Any], cargo: Cargo, repeats: int | None) -> None:
        if self.place() is Place.NESTED:
            self._channel.send(label, arrays, cargo, repeats)
        else:
            self._sent.append((label, [(self._store(x, cargo), x.dtype) for x in arrays]))

    def _store(self, x: Any, cargo: Cargo) -> Any:
        if self._graph is None:
            return x
        if self._resizable:
            variable = variables.new_variable(variables.storable(x).dtype)
        elif cargo is Cargo.SUMMARY and x.shape.is_fully_defined():
            variable = variables.new_variable(variables.storable(x).dtype, x.shape, x.shape[0])
        else:  # XLA fixes a variable's shape, and the batch's may change
            self.results.append(x)
            return None
        variable.assign(variables.storable(x), read_value=False)
        self._variables.append(variable)
        return variable

    def close(self) -> None:
        self.results, self._graph = [], None

    def parcels(self, results: Sequence[Any]) -> list[Parcel]:
        taken, returned = iter(self._take_variables() if self._variables else ()), iter(results)

        def fetch(holder: Any, dtype: Any) -> np.ndarray:
            if isinstance(holder, tf.Variable):
                return variables.restored(view(next(taken)), dtype)
            return view(next(returned) if holder is None else holder)

        top: list[Parcel] = [(label, [fetch(*x) for x in arrays]) for label, arrays in self._sent]
        return top + [parcel for lane in self._channel.drain() for parcel in lane]

    @functools.cached_property
    def _take_variables(self) -> Any:
        return tf.function(self._read_and_empty, autograph=False).get_concrete_function()

    def _read_and_empty(self) -> list[Any]:
        """Or this step's activations would stay in memory beside the next one's."""
        values = [variable.read_value() for variable in self._variables]
        for variable in self._variables if self._resizable else ():
            variable.assign(tf.zeros([0], variable.dtype), read_value=False)
        return values


def _current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
