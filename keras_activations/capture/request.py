"""What a callback asks of a step, and what it gets back."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keras_activations.summaries.needs import Needs
from keras_activations.summaries.summary import Summary

# Paths of what belongs to no layer.
INPUT = "<input>"
LOSS = "<loss>"
BATCH = "<batch>"


@dataclass(frozen=True)
class Want:
    """The forms in which one kind of tensor of one layer is wanted."""

    summary: Needs | None = None
    nonfinite_count: bool = False
    values: bool = False
    # The user named the layer, so its absence deserves a warning.
    explicit: bool = False

    def __or__(self, other: "Want") -> "Want":
        both = self.summary and other.summary and self.summary | other.summary
        return Want(
            both or self.summary or other.summary,
            self.nonfinite_count or other.nonfinite_count,
            self.values or other.values,
            self.explicit or other.explicit,
        )


# (layer path, one of `tags.KINDS`, want). A frozenset, because it is the key to a compiled step.
Request = frozenset[tuple[str, str, Want]]
Wants = dict[str, dict[str, Want]]


def combine(requests: Iterable[Request]) -> Wants:
    wants: Wants = {}
    for request in requests:
        for path, kind, want in request:
            kinds = wants.setdefault(path, {})
            kinds[kind] = kinds[kind] | want if kind in kinds else want
    return wants


def fingerprint(request: Request, aliases: Mapping[str, str]) -> str:
    """Equal in processes that ask for the same work. `aliases` stand in for layers' paths."""
    lines = []
    for path, kind, want in request:
        needs = want.summary or Needs()
        functions = [function.name for function in needs.functions]
        summary = want.summary and (sorted(needs.parts), needs.bins, functions, needs.saturation)
        work = (aliases.get(path, path), kind, summary, want.nonfinite_count, want.values)
        lines.append(repr(work))
    return hashlib.sha256(repr(sorted(lines)).encode()).hexdigest()


class Series(NamedTuple):
    """One tensor of one call of a layer."""

    layer: str  # the layer's path
    path: str  # the call's path: `tower`, `tower/call_2`
    kind: str
    name: str  # `output_0`; empty where all tensors of the kind are taken together
    alone: bool = False  # the call has no other tensor of this kind


@dataclass
class Captured:
    """What a step showed, in execution order."""

    summaries: dict[Series, Summary] = field(default_factory=dict)
    nonfinite_counts: dict[Series, int] = field(default_factory=dict)
    values: dict[Series, Any] = field(default_factory=dict)
    # Layer path to the reason why something of it is missing.
    missed: dict[str, str] = field(default_factory=dict)
    caveat: str | None = None
