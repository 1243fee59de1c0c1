"""Getting values out of a PyTorch step."""

from collections.abc import Sequence
from typing import Any

import torch

from keras_activations.backends import protocol
from keras_activations.backends.protocol import Cargo, Parcel, Place, Surroundings
from keras_activations.backends.torch.tensors import view


class Channel(protocol.Channel):
    def __init__(self) -> None:
        self._inbox: list[tuple[Any, Sequence[Any]]] = []
        self._room = 0

    # Compiled, the growing list would be a reason to compile again for each batch of a group.
    @torch.compiler.disable
    def send(self, label: Any, arrays: Sequence[Any], cargo: Cargo, repeats: int | None) -> None:
        if len(self._inbox) < self._room:
            self._inbox.append((label, arrays))

    def expect(self, sends: int) -> None:
        self._inbox, self._room = [], sends

    def drain(self) -> list[list[Parcel]]:
        sent, self._inbox = self._inbox, []
        return [[(label, [view(x) for x in arrays]) for label, arrays in sent]]


class Port(protocol.Port):
    def __init__(self, compiled: bool) -> None:
        super().__init__()
        self.needs_journal = compiled
        self._sent: list[tuple[Any, Sequence[Any]]] = []

    def place(self) -> Place:
        under_vmap = torch._C._functorch.get_dynamic_layer_stack_depth() > 0
        return Place.UNREACHABLE if under_vmap else Place.TOP

    def surroundings(self) -> Surroundings:
        # `keras.ops` loops are plain Python here, and count as repeated calls.
        replay = not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
        return Surroundings(discarded=replay)

    def send(self, label: Any, arrays: Sequence[Any], cargo: Cargo, repeats: int | None) -> None:
        self._sent.append((label, arrays))

    def parcels(self) -> list[Parcel]:
        sent, self._sent = self._sent, []
        return [(label, [view(x) for x in arrays]) for label, arrays in sent]
