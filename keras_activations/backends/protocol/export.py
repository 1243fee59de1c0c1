"""How a backend gets values out of a step."""

import enum
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

# A label, and the arrays that were sent with it; None when they did not fit on their way out.
Parcel = tuple[Any, list[np.ndarray] | None]

ANY_NUMBER = 1 << 60

_LOOP_FUNCTIONS = {"scan", "while_loop", "fori_loop", "map", "map_fn", "vectorized_map"}
_FRAMEWORKS = ("keras.", "jax.", "tensorflow.")


class Place(enum.Enum):
    """Where the running code stands in relation to the step."""

    TOP = enum.auto()  # runs exactly once
    NESTED = enum.auto()  # traced once inside a loop, branch or remat; may run any number of times
    VECTORIZED = enum.auto()  # sees one example, and is run on all of them at once
    UNREACHABLE = enum.auto()  # nothing can leave from here


class Cargo(enum.Enum):
    """What is being sent to the host."""

    SUMMARY = enum.auto()  # a few numbers about the whole batch
    TENSOR = enum.auto()  # values that the host will summarize
    OWN_ROWS = enum.auto()  # values for the user; each process gets those of its own rows


class Surroundings(NamedTuple):
    """What the call stack says about a layer's call."""

    loop: object = None  # identifies the outermost framework loop around it
    replay: bool = False  # remat is repeating the forward pass
    discarded: bool = False  # the framework only wants the result's shape
    per_example: bool = False  # a vectorized map, however far out, has taken the batch's axis


class Channel(ABC):
    """Carries arrays to the host from anywhere in compiled code, as often as that code runs."""

    @abstractmethod
    def send(self, label: Any, arrays: Sequence[Any], cargo: Cargo, repeats: int | None) -> None:
        """`repeats`: how often this is expected to run between two drains."""

    @abstractmethod
    def expect(self, sends: int) -> None:
        """Forget what was sent, and keep at most this many more from each replica; at first 0."""

    @abstractmethod
    def drain(self) -> list[list[Parcel]]:
        """For each replica, what was sent since the last drain, in order."""


class Port(ABC):
    """The way out of one trace, or one eager run, of the step on one replica."""

    # Whether the step's Python is compiled too, so that it may do no more than take notes.
    needs_journal = False

    def __init__(self) -> None:
        self.step_frame: FrameType | None = None

    @abstractmethod
    def place(self) -> Place: ...

    @abstractmethod
    def send(self, label: Any, arrays: Sequence[Any], cargo: Cargo, repeats: int | None) -> None:
        """As `Channel.send`, but by a cheaper way wherever there is one."""

    def surroundings(self) -> Surroundings:
        loops = [frame for frame in self.framework_frames() if _is_loop(frame)]
        return Surroundings(loop=loops[-1] if loops else None)

    def framework_frames(self) -> Iterator[FrameType]:
        """From the caller out to the step. Eager code has no other sign of being in a loop."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.step_frame:
            if frame.f_globals.get("__name__", "").startswith(_FRAMEWORKS):
                yield frame
            frame = frame.f_back


def _is_loop(frame: FrameType) -> bool:
    return frame.f_code.co_name in _LOOP_FUNCTIONS
