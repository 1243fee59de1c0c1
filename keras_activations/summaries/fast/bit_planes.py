"""Counting 64 buckets without incrementing memory for each value.

The six bits of each value's bucket go into six bit strings. A bucket's count is then the number of
ones in the AND of those strings or their complements: 512 values an instruction, with AVX-512.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from keras_activations.summaries.fast.compiling import CACHED_VALUES
from keras_activations.summaries.fast.lanes import place, repeated

BITS = 6
WORD = 64  # values in each word of a plane
WORDS_AT_ONCE = 8
PLANE_WORDS = 64

_VALUES_IN_A_CACHE_LINE = 16
_FLOATS = ir.VectorType(ir.FloatType(), WORD)
_WORDS = ir.VectorType(ir.IntType(WORD), WORDS_AT_ONCE)


def pay_here() -> bool:
    """They give the right counts on any processor, but slowly without this instruction."""
    try:
        return bool(binding.get_host_cpu_features().get("avx512vpopcntdq"))
    except RuntimeError:  # LLVM cannot read the features on every system
        return False


def _call(builder: Any, name: str, value: Any) -> Any:
    signature = ir.FunctionType(value.type, [value.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [value])


def _prefetch(builder: Any, pointer: Any) -> None:
    """Into the second-level cache. A place beyond the array does no harm."""
    for_reading, locality, is_data = map(ir.IntType(32), (0, 2, 1))
    arguments = [builder.bitcast(pointer, cgutils.voidptr_t), for_reading, locality, is_data]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, arguments)


@intrinsic
def split(_: Any, values: Any, at: Any, scale: Any, first: Any, planes: Any, word: Any) -> Any:
    """Fill one word of each plane from `WORD` values. `scale` must be 1 or more."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values, at, scale, first, planes, word = args
        x = builder.load(place(builder, values, at, _FLOATS), align=4)
        for line in range(0, WORD, _VALUES_IN_A_CACHE_LINE):  # the next block arrives meanwhile
            ahead = builder.add(at, at.type(CACHED_VALUES + line))
            _prefetch(builder, place(builder, values, ahead, ir.FloatType()))
        x = builder.fmul(x, repeated(builder, scale, WORD))
        bucket = _call(builder, f"llvm.floor.v{WORD}f32", x)
        index = builder.fsub(bucket, repeated(builder, first, WORD))
        # In a float of this size, bits 1 to 6 are the index. LLVM would test a bit 0 slowly.
        bits = builder.fadd(index, _FLOATS(2.0**22))
        bits = builder.bitcast(bits, ir.VectorType(ir.IntType(32), WORD))
        bits = builder.trunc(bits, ir.VectorType(ir.IntType(8), WORD))
        for bit in range(BITS):
            flags = builder.icmp_unsigned(
                "!=", builder.and_(bits, bits.type(2 << bit)), bits.type(0)
            )
            at = builder.add(word, word.type(bit * PLANE_WORDS))
            builder.store(builder.bitcast(flags, word.type), place(builder, planes, at, word.type))

    arguments = (types.uintp, types.int64, types.float32, types.float32, types.uintp, types.int64)
    return types.none(*arguments), generate


@intrinsic
def tally(_: Any, planes: Any, word: Any, totals: Any) -> Any:
    """Add `WORDS_AT_ONCE` words of the planes to as many totals for each bucket."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        planes, word, totals = args

        def members(bits: range) -> list[Any]:
            """For each setting of these bits, the values that have it."""
            groups = [_WORDS(-1)]
            for bit in bits:
                at = builder.add(word, word.type(bit * PLANE_WORDS))
                ones = builder.load(place(builder, planes, at, _WORDS), align=8)
                sides = (builder.not_(ones), ones)
                groups = [builder.and_(group, side) for side in sides for group in groups]
            return groups

        lows, highs = members(range(BITS // 2)), members(range(BITS // 2, BITS))
        for bucket in range(1 << BITS):
            both = builder.and_(highs[bucket // len(lows)], lows[bucket % len(lows)])
            count = _call(builder, f"llvm.ctpop.v{WORDS_AT_ONCE}i{WORD}", both)
            total = place(builder, totals, word.type(bucket * WORDS_AT_ONCE), _WORDS)
            builder.store(builder.add(builder.load(total, align=8), count), total, align=8)

    return types.none(types.uintp, types.int64, types.uintp), generate
