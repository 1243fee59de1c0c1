"""What to compute about a tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RowFunction:
    """A user's statistic: `(rows, units)` to one value a row."""

    name: str
    function: Callable[[Any], Any]

    @property
    def total(self) -> str:
        """The key of its sum over rows in a step's summary, where two callbacks' names may meet."""
        return f"{self.shared_total}:{hash(self.function)}"

    @property
    def shared_total(self) -> str:
        """The key in one callback's summary, which is the same in every process."""
        return f"function:{self.name}"


@dataclass(frozen=True)
class Needs:
    """The size, the count of finite values and their range always come with a summary."""

    parts: frozenset[str] = frozenset()  # keys of `measures.PARTS`
    bins: int = 0
    functions: tuple[RowFunction, ...] = ()
    # Values at or beyond these count as saturated.
    saturation: tuple[float, float] | None = None

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(
            self.parts | other.parts,
            max(self.bins, other.bins),
            tuple(dict.fromkeys(self.functions + other.functions)),
            self.saturation or other.saturation,
        )

    def covers(self, other: "Needs") -> bool:
        return (
            self.parts >= other.parts
            and self.bins >= other.bins
            and all(function in self.functions for function in other.functions)
            and other.saturation in (None, self.saturation)
        )
