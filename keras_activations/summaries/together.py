"""A step's tensors under XLA, summarized together so that they share their kernels.

Each kernel has to be compiled and launched, and a summary has about forty. Two thirds of them only
thin its table, so that is done for many tables at once. A small tensor is quicker to copy than to
launch the rest for, so small ones of one shape are summarized as a stack.
"""

import functools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from keras_activations.summaries import counting, reduce
from keras_activations.summaries.array_ops import ArrayOps
from keras_activations.summaries.compiler import Compiler
from keras_activations.summaries.fused import FusedRows
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.reduce import Packing

# A stack is a copy, so it holds a small share of the step's values, within these bounds.
_SHARE_IN_A_STACK, _SMALLEST_STACK, _LARGEST_STACK = 1 / 16, 1 << 24, 1 << 26
_FEWEST_IN_A_STACK = 4  # larger tensors take longer to copy than to launch kernels for
_MOST_TABLES = 64  # bounds their memory

Name = TypeVar("Name")


class _Member(NamedTuple):
    name: Any
    needs: Needs
    arrays: list[Any]  # its rows, and perhaps which of them count


class _Reduced(NamedTuple):
    """With a row for each tensor of a stack."""

    names: list[Any]
    packing: Packing
    words: Any
    tables: Any = None
    numbers: Any = None


def suits(ops: ArrayOps, x: Any) -> bool:
    """The rest is for `reduce`."""
    return ops.dtype(x) != "float64" and 0 not in tuple(x.shape) and reduce.pieces_for(ops, x) == 1


class Together(Generic[Name]):
    def __init__(self, compiler: Compiler, thinned: bool) -> None:
        self._compiler, self._ops, self._thinned = compiler, compiler.ops, thinned
        self._waiting: dict[Hashable, list[_Member]] = {}
        self._reduced: list[_Reduced] = []
        self._values = 0

    def add(self, name: Name, x: Any, kept_rows: Any, needs: Needs) -> None:
        member = _Member(name, needs, [x] if kept_rows is None else [x, kept_rows])
        self._values += math.prod(size or 0 for size in x.shape)
        if not reduce.has_at_most(x.shape, _LARGEST_STACK // _FEWEST_IN_A_STACK):
            return self._reduce([member])
        # Rectifiers differ from their neighbours in this part alone, which the others can bear.
        alike = replace(needs, parts=needs.parts - {"unit_activity"})
        likeness = self._ops.dtype(x), alike, *(tuple(array.shape) for array in member.arrays)
        self._waiting.setdefault(likeness, []).append(member)

    def finish(self) -> Iterator[tuple[list[Name], Any, Packing]]:
        """Names, and a vector that holds their summaries end to end."""
        room = min(max(int(self._values * _SHARE_IN_A_STACK), _SMALLEST_STACK), _LARGEST_STACK)
        for alike in self._waiting.values():
            fitting = min(room // math.prod(alike[0].arrays[0].shape), _MOST_TABLES)
            fitting = fitting if fitting >= _FEWEST_IN_A_STACK else 1
            if len(alike) > fitting:  # then few stacks need a pass for the rectifiers
                alike.sort(key=lambda member: "unit_activity" in member.needs.parts)
            for start in range(0, len(alike), fitting):
                self._reduce(alike[start : start + fitting])
        for layout, group in self._by_layout():
            grids = self._grids(layout, group) if layout else [None] * len(group)
            for (names, packing, words, *_), grid in zip(group, grids, strict=True):
                if grid is not None:
                    words = self._ops.xp.concatenate([words, grid], 1)
                yield names, self._ops.reshape(words, (-1,)), packing

    def _reduce(self, alike: Sequence[_Member]) -> None:
        names, needs, tensors = zip(*alike, strict=True)
        of_all = functools.reduce(operator.or_, needs)
        found, packing = self._compiler.traced_once(_of_stack, tensors, of_all, self._thinned)
        self._reduced.append(_Reduced(list(names), packing, *found))

    def _by_layout(self) -> Iterator[tuple[counting.Layout | None, list[_Reduced]]]:
        groups: dict[counting.Layout | None, list[_Reduced]] = {}
        for each in self._reduced:
            group = groups.setdefault(layout := each.packing.layout, [])
            group.append(each)
            if sum(len(member.names) for member in group) >= _MOST_TABLES:
                yield layout, groups.pop(layout)
        yield from groups.items()

    def _grids(self, layout: counting.Layout, group: Sequence[_Reduced]) -> list[Any]:
        join = self._ops.xp.concatenate
        tables, numbers = join([r.tables for r in group], 0), join([r.numbers for r in group], 0)
        words, grids, start = counting.pack_tables(self._ops, layout, tables, numbers), [], 0
        for each in group:
            grids.append(words[start : start + len(each.names)])
            start += len(each.names)
        return grids


def _of_stack(
    compiler: Compiler, tensors: Sequence[Sequence[Any]], needs: Needs, thinned: bool
) -> tuple[list[Any], Packing]:
    ops, packings = compiler.ops, []
    layout = counting.layout_for("float32", needs.bins, thinned) if needs.bins else None

    def of_tensor(x: Any, kept_rows: Any = None) -> list[Any]:
        t = FusedRows(compiler, x, kept_rows)
        vectors, fields = reduce.pack_totals(t, needs)
        packings.append(Packing(t.dtype, fields, ops.wide, layout))
        if layout is None:
            return [ops.concatenate(vectors)]
        span, table = counting.count(t, layout)
        numbers = t.vector([span.low, span.high, t.finite], reduce.count_dtype(ops.wide))
        return [ops.concatenate(vectors), table, numbers]

    if len(tensors) == 1:
        return [array[None] for array in of_tensor(*tensors[0])], packings[0]
    stacks = [ops.stack(arrays) for arrays in zip(*tensors, strict=True)]
    return compiler.for_each(of_tensor, stacks), packings[0]
