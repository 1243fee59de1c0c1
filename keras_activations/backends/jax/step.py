"""JAX's step functions, which take the model's state and return the next."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_activations.backends import keras_private, protocol
from keras_activations.backends.jax.export import Channel, Port, to_parcels
from keras_activations.backends.protocol import Fetch, Shipment

# Listing a deep model's variables takes milliseconds, so it is done once for each step function.
_state_variables: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class StepCall(protocol.StepCall):
    def __init__(self, model: keras.Model, mode: str, args: tuple[Any, ...]) -> None:
        super().__init__(model, mode, args)
        self.state, self._iterator = args
        self._grouped = model.steps_per_execution > 1 and keras_private.UnstackedGroup is not None
        self._model_holds_state = False

    def batches(self) -> Iterator[Any]:
        if not self._grouped:
            yield from itertools.islice(self._iterator, self.model.steps_per_execution)
            return
        for group in itertools.islice(self._iterator, 1):
            if isinstance(group, keras_private.UnstackedGroup):
                yield from group
            else:
                for at in range(self._size(group)):
                    yield jax.tree.map(lambda x, at=at: x[at], group)

    def _size(self, item: Any) -> int:
        if not self._grouped:
            return 1
        unstacked = isinstance(item, keras_private.UnstackedGroup)
        return len(item if unstacked else jax.tree.leaves(item)[0])

    def run_plain(self, function: Callable[..., Any], batch: Any) -> None:
        item = keras_private.UnstackedGroup([batch]) if self._grouped else batch
        result, self.state = function(self.state, iter([item]))
        self.results.append(result)

    def run_whole(self, function: Callable[..., Any]) -> tuple[Any, int]:
        sizes = []

        def counted(item: Any) -> Any:
            sizes.append(self._size(item))
            return item

        result, self.state = function(self.state, map(counted, self._iterator))
        return (result, self.state), sum(sizes)

    def result(self) -> Any:
        return super().result(), self.state

    @staticmethod
    def forward_step(model: keras.Model, training: bool) -> Callable[..., Any]:
        stateful_step = protocol.StepCall.forward_step(model, training)

        def step(state: Any, data: Any) -> Any:
            variables = keras_private.jax_state_variables(model, "predict")
            mapping = zip(itertools.chain(*variables), itertools.chain(*state), strict=True)
            with keras.StatelessScope(list(mapping)) as scope:
                result = stateful_step(data)
            return result, [scope.get_current_value(variable) for variable in variables[1]]

        return step

    @contextlib.contextmanager
    def model_in_use(self) -> Iterator[None]:
        variables = self._variables()
        keras_private.put_jax_state(self.model, variables, self.state)
        self._model_holds_state = True
        yield
        self.state = keras_private.take_jax_state(variables)
        keras_private.resume_jax_loop(self.model)
        self._model_holds_state = False

    def abandon(self) -> None:
        # The state that Keras knows of was donated to the step, and is gone.
        if not self._model_holds_state and self.state_is_intact():
            keras_private.put_jax_state(self.model, self._variables(), self.state)

    def state_is_intact(self) -> bool:
        return not any(x.is_deleted() for x in jax.tree.leaves(self.state))

    def snapshot(self) -> Any:
        return _copy_all(self.state)

    def restore(self, snapshot: Any) -> None:
        self.state = snapshot

    def _variables(self) -> list[list[keras.Variable]]:
        function = getattr(self.model, f"{self.mode}_function")
        sizes = list(map(len, self.state))
        known = _state_variables.get(function)
        if known is None or list(map(len, known)) != sizes:
            known = keras_private.jax_state_variables(self.model, self.mode)
            _state_variables[function] = known
        return known


@jax.jit
def _copy_all(state: Any) -> Any:
    return jax.tree.map(jnp.copy, state)


@jax.tree_util.register_static
@dataclass(eq=False)
class _Trace:
    """Travels with a compiled function's results, and says what they are."""

    manifest: Any
    labels: list[Any]


class SecondStep(protocol.SecondStep):
    def make_step(self) -> Callable[..., Any]:
        self._channel = Channel()

        def step(state: Any, data: Any) -> Any:
            port = Port(self._channel, data)
            new_state = None

            def run_step() -> Any:
                nonlocal new_state
                result, new_state = self.original(state, data)
                return result

            result, manifest = self.record(port, run_step, data)
            exports, port.results = port.results, []
            return (_Trace(manifest, port.labels), result, exports), new_state

        return step

    def run(self, call: StepCall, batch: Any) -> Fetch:
        self._channel.expect(protocol.ANY_NUMBER)
        with self.step_in_place():
            returned, call.state = self.function(call.state, iter([batch]))
        # With NNX, Keras runs the class's own step whatever the instance holds.
        recorded = isinstance(returned, tuple) and isinstance(returned[0], _Trace)
        call.results.append(returned[1] if recorded else returned)

        exports = returned[2] if recorded else []
        self._exports_bytes = sum(x.nbytes for x in jax.tree.leaves(exports))
        uses_channel = self._channel.is_used

        def fetch() -> list[Shipment]:
            if not recorded:
                raise NotImplementedError("Keras did not run the recorded step; is NNX enabled?")
            trace = returned[0]
            parcels = to_parcels(trace.labels, exports)
            if uses_channel:
                parcels += itertools.chain(*self._channel.drain())
                self._channel.expect(0)
            return [Shipment(trace.manifest, parcels)]

        return fetch

    def set_aside(self, fetch: Fetch) -> int | None:
        return self._exports_bytes if self.compiled and not self._channel.is_used else None

    def can_retry(self, call: StepCall, error: Exception) -> bool:
        return self.compiled and call.state_is_intact()
