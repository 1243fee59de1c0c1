"""Sixteen float32 values as one Numba value, for loops too short for the auto-vectorizer.

LLVM maps them to whatever vector registers the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 16
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INDICES = ir.VectorType(ir.IntType(32), WIDTH)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("keras_activations.lanes")


lanes = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _spread(builder: Any, value: Any, vector_type: Any) -> Any:
    empty = ir.Constant(vector_type, ir.Undefined)
    first = builder.insert_element(empty, value, ir.Constant(ir.IntType(32), 0))
    return builder.shuffle_vector(first, empty, ir.Constant(_INDICES, [0] * WIDTH))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def load(_: Any, address: Any, at: Any) -> Any:
    """`x[at : at + WIDTH]` for the array at `address`, unchecked.

    Passing the array itself would count a reference, atomically, for every row.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = builder.inttoptr(args[0], ir.FloatType().as_pointer())
        place = builder.bitcast(builder.gep(data, [args[1]]), _FLOATS.as_pointer())
        return builder.load(place, align=4)

    return lanes(types.uintp, types.intp), generate


@intrinsic
def spread(_: Any, value: Any) -> Any:
    return lanes(types.float32), lambda _c, builder, _s, args: _spread(builder, args[0], _FLOATS)


@intrinsic
def first(_: Any, count: Any, these: Any, others: Any) -> Any:
    """The first `count` lanes of `these`, and the remaining ones of `others`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        positions = ir.Constant(_INDICES, list(range(WIDTH)))
        chosen = builder.icmp_signed("<", positions, _spread(builder, args[0], _INDICES))
        return builder.select(chosen, args[1], args[2])

    return lanes(types.int32, lanes, lanes), generate


def _pairwise(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def pairwise(_: Any, a: Any, b: Any) -> Any:
        return lanes(lanes, lanes), lambda _c, builder, _s, args: combine(builder, *args)

    return pairwise


def _across(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, width = args[0], WIDTH
        while width > 1:
            width //= 2
            half = ir.VectorType(ir.IntType(32), width)
            low, high = (ir.Constant(half, list(range(at, at + width))) for at in (0, width))
            halves = (builder.shuffle_vector(vector, vector, part) for part in (low, high))
            vector = combine(builder, *halves)
        return builder.extract_element(vector, ir.Constant(ir.IntType(32), 0))

    @intrinsic
    def across(_: Any, vector: Any) -> Any:
        return types.float32(lanes), generate

    return across


def _define(symbol: Any, instruction: Callable[[Any, Any, Any], Any]) -> None:
    implementation = _pairwise(instruction)

    @overload(symbol)
    def for_lanes(a, b):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
        return (lambda a, b: implementation(a, b)) if a == b == lanes else None


maximum = _pairwise(_larger)
largest = _across(_larger)
total = _across(ir.IRBuilder.fadd)
_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
