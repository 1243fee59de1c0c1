"""PyTorch's step functions."""

import importlib
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from keras_activations.backends import protocol
from keras_activations.backends.protocol import Fetch, Shipment
from keras_activations.backends.torch.export import Port


class StepCall(protocol.StepCall):
    def batches(self) -> Iterator[Any]:
        return iter(self.args[0])

    def run_plain(self, function: Callable[..., Any], batch: Any) -> None:
        self.results.append(function([batch]))

    def run_whole(self, function: Callable[..., Any]) -> tuple[Any, int]:
        return function(*self.args), len(self.args[0])

    @staticmethod
    def random_state_kept() -> AbstractContextManager[Any]:
        return torch.random.fork_rng(range(torch.cuda.device_count()))


class SecondStep(protocol.SecondStep):
    def make_step(self) -> Callable[..., Any]:
        original = self.original
        self._variables = [*self.model.variables, *self.model.metrics_variables]
        self._versions: list[int] = []

        def step(data: Any) -> Any:
            return original(data)

        # `torch.compile` caches by code object, and allows each only a few variants.
        return types.FunctionType(step.__code__.replace(), globals(), closure=step.__closure__)

    def run(self, call: StepCall, batch: Any) -> Fetch:
        # A compiled graph has no gradients between its layers to hook into.
        uncompile = self.compiled and self.taps_gradients
        port = Port(self.compiled and not uncompile)

        def run_step() -> Any:
            with torch.compiler.set_stance("force_eager") if uncompile else nullcontext():
                call.run_plain(self.function, batch)
            return call.results[-1]

        self._versions = self._current_versions()
        random_state = _random_state() if uncompile else None
        _, manifest = self.record(port, run_step, batch)
        if uncompile and _random_state() != random_state:
            self.caveat = (
                "to show output gradients, watched steps run without `torch.compile` and draw "
                "other random numbers, so training differs from an unwatched run as with another "
                "seed. Set `torch._inductor.config.fallback_random = True` to avoid that."
            )
        return lambda: [Shipment(manifest, port.parcels())]

    def can_retry(self, call: StepCall, error: Exception) -> bool:
        # A graph that was split may have run in part before the compiler failed.
        from_compiler = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
        return from_compiler and self._versions == self._current_versions()

    def _current_versions(self) -> list[int]:
        return [variable.value._version for variable in self._variables] if self.compiled else []


def _random_state() -> list[bytes] | None:
    """None where compiled and eager code draw the same numbers."""
    if importlib.import_module("torch._inductor.config").fallback_random:
        return None
    on_devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_devices)]
