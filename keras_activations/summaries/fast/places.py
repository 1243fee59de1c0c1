"""The two halves of counting sixteen values: finding their places in a table, and adding one there.

Adding is bound by the processor's stores. In the same loop, finding later values' places is free.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from keras_activations.summaries.fast.lanes import indices, pointer_to, repeated

WIDTH = 16
_WORD = ir.IntType(32)
_WORDS = ir.VectorType(_WORD, WIDTH)


@intrinsic
def find(_: Any, x: Any, at: Any, shift: Any, length: Any, places: Any, to: Any) -> Any:
    """Of `x[at : at + WIDTH]`, into `places[to:]`. Each lane's zeros go beyond `length`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x, at, shift, length, places, to = args
        zero, one, magnitude = (indices([n] * WIDTH) for n in (0, 1, 0x7FFFFFFF))
        shift, length = repeated(builder, shift, WIDTH), repeated(builder, length, WIDTH)
        bits = builder.load(pointer_to(builder, x, at, _WORDS), align=4)
        size = builder.and_(bits, magnitude)
        key = builder.select(builder.icmp_signed("<", bits, zero), builder.sub(zero, size), size)
        of_cell = builder.and_(builder.ashr(key, shift), builder.sub(length, one))
        of_zero = builder.add(length, indices(range(WIDTH)))
        found = builder.select(builder.icmp_signed("==", size, zero), of_zero, of_cell)
        builder.store(found, pointer_to(builder, places, to, _WORDS), align=4)

    address, index = types.uintp, types.intp
    return types.none(address, index, types.int32, types.int32, address, index), generate


@intrinsic
def count(_: Any, places: Any, at: Any, table: Any) -> Any:
    """Adds one to the table at each of `places[at : at + WIDTH]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        places, at, table = args
        for lane in range(WIDTH):
            place = builder.load(pointer_to(builder, places, builder.add(at, at.type(lane)), _WORD))
            counter = pointer_to(builder, table, builder.zext(place, at.type), _WORD)
            builder.store(builder.add(builder.load(counter), _WORD(1)), counter)

    return types.none(types.uintp, types.intp, types.uintp), generate
