"""`WIDTH` float32 values from each of `ROWS` rows as one Numba value.

Rows are too short for the auto-vectorizer, and one row alone waits for its own additions. LLVM maps
these values to whatever vector registers the processor has. Arrays are given by address, unchecked:
passing the array itself would count a reference, atomically, for every row.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

# A loop's values must fit the registers: AVX-512 has 32 of 16 lanes, and AVX2 has 16 of 8.
WIDTH, ROWS = (16, 4) if "+avx512f" in codegen.get_host_cpu_features() else (8, 2)
_ROW = ir.VectorType(ir.FloatType(), WIDTH)
_FLOATS = ir.VectorType(ir.FloatType(), ROWS * WIDTH)

Combine = Callable[[Any, Any, Any], Any]  # (builder, a, b)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("keras_activations.lanes")


lanes = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def indices(values: Iterable[int]) -> Any:
    listed = list(values)
    return ir.Constant(ir.VectorType(ir.IntType(32), len(listed)), listed)


def repeated(builder: Any, value: Any, length: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, length), ir.Undefined)
    first = builder.insert_element(empty, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, indices([0] * length))


def pointer_to(builder: Any, address: Any, at: Any, pointee: Any) -> Any:
    """A pointer to a number or a vector that begins at index `at` of an array of such numbers."""
    start = builder.inttoptr(address, getattr(pointee, "element", pointee).as_pointer())
    return builder.bitcast(builder.gep(start, [at]), pointee.as_pointer())


def _from_rows(builder: Any, args: Any, pointee: Any) -> Any:
    address, at, stride = args
    starts = [builder.add(at, builder.mul(stride, stride.type(row))) for row in range(ROWS)]
    parts = [builder.load(pointer_to(builder, address, at, pointee), align=4) for at in starts]
    parts = parts if pointee == _ROW else [repeated(builder, part, WIDTH) for part in parts]
    while len(parts) > 1:
        both = indices(range(2 * parts[0].type.count))
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [builder.shuffle_vector(a, b, both) for a, b in pairs]
    return parts[0]


@intrinsic
def load(_: Any, address: Any, at: Any, stride: Any) -> Any:
    """`x[at : at + WIDTH]`, and the same for the next rows, which lie `stride` apart."""
    signature = lanes(types.uintp, types.intp, types.intp)
    return signature, lambda _c, builder, _s, args: _from_rows(builder, args, _ROW)


@intrinsic
def load_one(_: Any, address: Any, at: Any, stride: Any) -> Any:
    """As `load`, with `x[at]` in all of a row's lanes."""
    signature = lanes(types.uintp, types.intp, types.intp)
    return signature, lambda _c, builder, _s, args: _from_rows(builder, args, ir.FloatType())


@intrinsic
def store(_: Any, address: Any, at: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], pointer_to(builder, args[0], args[1], _FLOATS), align=4)

    return types.none(types.uintp, types.intp, lanes), generate


@intrinsic
def prefetch(_: Any, address: Any, at: Any) -> Any:
    """Into the second-level cache. Beyond the array it is safe, but can be very slow."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.bitcast(
            pointer_to(builder, args[0], args[1], ir.FloatType()), cgutils.voidptr_t
        )
        for_reading, locality, is_data = map(ir.IntType(32), (0, 2, 1))
        arguments = [pointer, for_reading, locality, is_data]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, arguments)

    return types.none(types.uintp, types.intp), generate


@intrinsic
def spread(_: Any, value: Any) -> Any:
    signature = lanes(types.float32)
    return signature, lambda _c, builder, _s, args: repeated(builder, args[0], ROWS * WIDTH)


@intrinsic
def first(_: Any, count: Any, these: Any, others: Any) -> Any:
    """In each row, the first `count` lanes of `these` and the remaining ones of `others`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        positions = indices([*range(WIDTH)] * ROWS)
        chosen = builder.icmp_signed("<", positions, repeated(builder, args[0], ROWS * WIDTH))
        return builder.select(chosen, args[1], args[2])

    return lanes(types.int32, lanes, lanes), generate


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _pairwise(combine: Combine) -> Any:
    @intrinsic
    def pairwise(_: Any, a: Any, b: Any) -> Any:
        return lanes(lanes, lanes), lambda _c, builder, _s, args: combine(builder, *args)

    return pairwise


def _half(side: int, stage: int) -> list[int]:
    """Half the lanes of two vectors: one by one, then in pairs, then in groups of four.

    A lane is quick to move within its group. Neighbouring lanes are never added, or LLVM would
    choose the horizontal addition, which is slow.
    """
    if stage > 1:
        return [four + at for four in range(4 * side, 2 * WIDTH, 8) for at in range(4)]
    order = (0, 1, WIDTH, WIDTH + 1) if stage else (0, WIDTH, 1, WIDTH + 1)
    return [four + 2 * side + at for four in range(0, WIDTH, 4) for at in order]


def _across(combine: Combine) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored, row, results = args
        starts = [builder.mul(builder.add(row, row.type(n)), row.type(WIDTH)) for n in range(WIDTH)]
        vectors = [builder.load(pointer_to(builder, stored, at, _ROW), align=4) for at in starts]
        for stage in range(WIDTH.bit_length() - 1):
            sides = [indices(_half(side, stage)) for side in (0, 1)]
            vectors = [
                combine(builder, *(builder.shuffle_vector(a, b, side) for side in sides))
                for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        builder.store(vectors[0], pointer_to(builder, results, row, _ROW), align=4)

    @intrinsic
    def across(_: Any, stored: Any, row: Any, results: Any) -> Any:
        """Reduce the stored lanes of `WIDTH` rows, into `results[row : row + WIDTH]`."""
        return types.none(types.uintp, types.intp, types.uintp), generate

    return across


def _define(symbol: Any, instruction: Combine) -> None:
    implementation = _pairwise(instruction)

    @overload(symbol)
    def for_lanes(a, b):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
        return (lambda a, b: implementation(a, b)) if a == b == lanes else None


maximum = _pairwise(_larger)
largest = _across(_larger)
total = _across(ir.IRBuilder.fadd)
# A product and a sum may become one instruction.
_define(operator.add, functools.partial(ir.IRBuilder.fadd, flags=["contract"]))
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, functools.partial(ir.IRBuilder.fmul, flags=["contract"]))
