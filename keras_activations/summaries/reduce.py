"""A tensor reduced to one vector of 32-bit words, and that vector read back as a summary."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_activations.summaries import counting
from keras_activations.summaries.array_ops import ArrayOps
from keras_activations.summaries.compiler import Compiler
from keras_activations.summaries.fused import FusedRows
from keras_activations.summaries.measures import PARTS, ROW_PARTS, Rows, Total
from keras_activations.summaries.needs import Needs, RowFunction
from keras_activations.summaries.summary import Summary, merge
from keras_activations.summaries.words import INT32, Words

# A larger tensor is taken in pieces, so that every count fits into 32 bits.
VALUES_IN_A_PIECE = 1 << 30
_LONGEST_ROW = 2**31 - 1
_COUNT_SPLIT = 1 << 16
_WIDE = np.float64, np.int64  # for numbers, and for counts
_PARTS_OF_KERNELS = ROW_PARTS | {"unit_activity", "unit_magnitude", "unit_range", "float16_range"}


class Field(NamedTuple):
    name: str
    is_count: bool
    power: int
    by_unit: bool  # one number for each unit, not a single one


class Packing(NamedTuple):
    """What a reduced vector holds. Known while tracing, so it never leaves the device."""

    dtype: str
    fields: tuple[Field, ...]
    wide: bool  # counts take two words
    layout: counting.Layout | None


def as_rows(ops: ArrayOps, x: Any, axis: int, mask: Any) -> tuple[Any, Any]:
    """`x` as `(rows, units)`, and the mask as one flag a row."""
    # In a graph it is widened where it is read, so that a compiler stores no copy.
    if ops.is_eager and ops.dtype(x) not in ("float32", "float64"):
        x = ops.cast(x, "float32")
    if len(x.shape) < 2:
        mask = None if mask is None else ops.reshape(mask, (-1,))
        return ops.with_fixed_sizes(ops.reshape(x, (-1, 1)), mask)
    x, mask = ops.with_fixed_sizes(x if axis == -1 else ops.move_to_end(x, axis), mask)
    *leading, units = ops.shape(x)
    kept_rows = None if mask is None else ops.row_mask(mask, x)
    return ops.reshape(x, (math.prod(leading), units)), kept_rows


def suits_a_kernel(rows: np.ndarray, needs: Needs) -> bool:
    """Whether the faster code on the host knows this dtype, size and need."""
    is_known = rows.dtype == np.float32 and not needs.functions and needs.parts <= _PARTS_OF_KERNELS
    return bool(is_known and 0 < rows.size <= VALUES_IN_A_PIECE)


def has_at_most(shape: Iterable[int | None], values: int) -> bool:
    """Only sizes that are known while tracing are sure to fit together when the step runs."""
    return math.prod(size or math.inf for size in shape) <= values


def pieces_for(ops: ArrayOps, x: Any) -> int:
    return 1 if ops.wide else max(-(-math.prod(x.shape) // VALUES_IN_A_PIECE), 1)


def reduce(
    ops: ArrayOps,
    x: Any,
    kept_rows: Any,
    needs: Needs,
    thinned: bool = False,
    shares: int = 1,
    compiler: Compiler | None = None,
) -> tuple[Any, Packing]:
    """`thinned`: a histogram takes a few hundred bytes, in place of its whole table of cells.

    `shares`: this many vectors, of equal shares of a tensor, will be joined and read as one.
    `compiler`: XLA will compile this.
    """
    if pieces_for(ops, x) == 1:
        return _reduce_piece(ops, x, kept_rows, needs, thinned, shares, compiler)
    rows, units = x.shape
    if units > _LONGEST_ROW:
        raise OverflowError(f"a row of {units:,} values is too long to summarize")
    count = -(-rows // max(VALUES_IN_A_PIECE // units, 1))
    vectors = []
    for at in range(count):  # rows by turns, so that those on several devices stay where they are
        kept = None if kept_rows is None else kept_rows[at::count]
        vector, packing = _reduce_piece(
            ops, x[at::count], kept, needs, thinned, count * shares, compiler
        )
        vectors.append(vector)
    return ops.concatenate(vectors), packing


def _reduce_piece(
    ops: ArrayOps,
    x: Any,
    kept_rows: Any,
    needs: Needs,
    thinned: bool,
    pieces: int,
    compiler: Compiler | None,
) -> tuple[Any, Packing]:
    packings = []

    def words(t: Rows) -> Any:
        layout = counting.layout_for(t.dtype, needs.bins, thinned) if needs.bins else None
        vectors, fields = pack_totals(t, needs, pieces)
        grid = [] if layout is None else counting.pack(t, layout)
        packings.append(Packing(t.dtype, fields, ops.wide, layout))
        return ops.concatenate(vectors + grid)

    if compiler is not None and 0 not in tuple(x.shape):
        vector = words(FusedRows(compiler, x, kept_rows))
    elif kept_rows is not None:
        vector = words(Rows(ops, x, kept_rows, False))
    else:
        vector = ops.knowing_if_finite(x, lambda is_finite: words(Rows(ops, x, None, is_finite)))
    return vector, packings[0]


def _totals(t: Rows, needs: Needs) -> dict[str, Total]:
    parts = {name: total for part in sorted(needs.parts) for name, total in PARTS[part](t).items()}
    totals = {
        "units": Total(t.ops.constant(t.ops.shape(t.x)[1], t.finite)),
        "rows": Total(t.rows),
        "finite": Total(t.finite),
        "low": Total(t.range[0]),
        "high": Total(t.range[1]),
        "exponent": Total(t.exponent),
        **parts,
    }
    if needs.saturation:
        below, above = needs.saturation
        x = t.only_usable(t.x, (below + above) / 2)
        totals["saturated"] = Total(t.total((x <= below) | (x >= above)))
    if needs.functions:
        totals |= _user_totals(t, needs.functions)
    return totals


def _user_totals(t: Rows, functions: tuple[RowFunction, ...]) -> dict[str, Total]:
    # A function cannot be told to skip values.
    whole = t.row_count >= t.ops.constant(t.ops.shape(t.x)[1], t.row_count)
    x = t.ops.cast(t.only_usable(t.x), "float32")
    totals = {"whole_rows": Total(t.total(whole))}
    for function in functions:
        values = t.ops.cast(t.ops.call(function.function, x), t.dtype)
        total = t.total(t.where(whole, t.ops.reshape(values, (-1,)), 0))
        totals[function.total] = Total(total)
    return totals


def pack_totals(t: Rows, needs: Needs, pieces: int = 1) -> tuple[list[Any], tuple[Field, ...]]:
    """The single counts, the other single numbers, and then the totals for each unit."""
    ops, dtypes = t.ops, (t.dtype, count_dtype(t.ops.wide))
    totals = t.finished(_totals(t, needs))
    # Not in the packing: in a vectorized map, that is made for a single example.
    totals["pieces"] = Total(ops.constant(pieces, t.finite))
    fields = [
        Field(name, "int" in ops.dtype(value), power, len(value.shape) > 0)
        for name, (value, power) in totals.items()
    ]
    counts = [field for field in fields if field.is_count and not field.by_unit]
    numbers = [field for field in fields if not field.is_count and not field.by_unit]
    of_units = [field for field in fields if field.by_unit]
    vectors = [
        t.vector([totals[field.name].value for field in group], dtypes[group is counts])
        for group in (counts, numbers)
    ]
    vectors += [ops.cast(totals[field.name].value, dtypes[field.is_count]) for field in of_units]
    return [ops.words(vector) for vector in vectors], (*counts, *numbers, *of_units)


def count_dtype(wide: bool) -> str:
    return "int64" if wide else "int32"


def unpack(words: np.ndarray, packing: Packing, start: int = 0) -> tuple[Summary, int]:
    """The summary that begins at `start`, and where the next one begins."""
    summary = reader(packing)(own := Words(words, start))
    own.finish()
    return summary, own.at


@functools.lru_cache(maxsize=256)
def reader(packing: Packing) -> Callable[[Words], Summary]:
    """Takes the next summary, whose grid comes with `Words.finish`."""
    layout, dtypes = packing.layout, (np.dtype(packing.dtype), np.dtype(count_dtype(packing.wide)))
    counts, numbers = (
        [field.name for field in packing.fields if field.is_count == of and not field.by_unit]
        for of in (True, False)
    )
    of_units = [
        (f.name, dtypes[f.is_count], _WIDE[f.is_count]) for f in packing.fields if f.by_unit
    ]
    scaled = [field.name for field in packing.fields for _ in range(field.power)]

    def read_piece(words: Words) -> Summary:
        values = dict(zip(counts, words.take(len(counts), dtypes[True]).tolist(), strict=True))
        values.update(zip(numbers, words.take(len(numbers), dtypes[False]).tolist(), strict=True))
        for name, dtype, wide in of_units:
            values[name] = words.take(values["units"], dtype).astype(wide)
        scale = 2.0 ** values["exponent"]
        for name in scaled:
            values[name] *= scale
        summary = _to_summary(values)
        if layout is not None:
            span = words.take(3, np.dtype(layout.table.key)).tolist()
            words.take_grid(summary, layout, packing.wide, *span)
        return summary

    def read(words: Words) -> Summary:
        parts = [read_piece(words)]
        while len(parts) < parts[-1].totals.pop("pieces"):
            parts.append(read_piece(words))
        if len(parts) == 1:
            return parts[0]
        words.finish()
        return merge(parts, layout.table.bins if layout else 0)

    return read


def pack_count(ops: ArrayOps, counts: Sequence[Any], is_small: bool = False) -> Any:
    """The sum of some counts as two words, without an integer that is wider than they are.

    `is_small`: there is one count, which fits a word. To split it would take two more kernels.
    """
    if is_small:
        low, high = counts[0], counts[0] * 0
    else:
        low = sum(count % _COUNT_SPLIT for count in counts)
        high = sum(count // _COUNT_SPLIT for count in counts)
    return ops.concatenate([ops.words(ops.cast(part, "int32")) for part in (low, high)])


def read_count(words: Words) -> int:
    low, high = words.take(2, INT32).tolist()
    return int(low + high * _COUNT_SPLIT)


def _to_summary(values: dict[str, Any]) -> Summary:
    summary = Summary(values.pop("rows") * values.pop("units"), values.pop("finite"))
    low, high, _ = values.pop("low"), values.pop("high"), values.pop("exponent")
    if summary.finite:
        summary.low, summary.high = low, high
    if "centre" in values:
        correction = values.pop("deviations") / max(summary.finite, 1)
        summary.mean = values.pop("centre") + correction
        spread = values.pop("squared_deviations") - summary.finite * correction * correction
        summary.squared_deviations = max(spread, 0.0)
    if "unit_nonzero" in values:
        values["nonzero"] = int(values["unit_nonzero"].sum())
    summary.totals = values
    return summary
