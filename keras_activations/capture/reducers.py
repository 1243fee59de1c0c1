"""The ways of turning a tensor into a summary. Each has a half in the step and one on the host."""

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from keras_activations.backends.current import tensors
from keras_activations.backends.protocol import Place, Tensor, Trace
from keras_activations.backends.protocol.tensors import Read
from keras_activations.capture import masks
from keras_activations.capture.layout import Layout
from keras_activations.capture.manifest import Piece, Pieces, Result
from keras_activations.capture.structure import shape_of
from keras_activations.summaries import fast, host, reduce, together
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.words import FLOAT32, Words

_VALUES_FOR_AN_EXPORT = 1 << 13  # a smaller tensor is quicker to copy than to send by itself


class Reducer:
    """Reduces in the step itself, on any device, so that only a few words leave it.

    One serves one trace. `repeats` is how often a loop is expected to run the calling code.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._unsent: dict[Hashable, tuple[_Words, list[Tensor]]] = {}  # by device

    def summarize(self, x: Tensor, needs: Needs, layout: Layout, repeats: int | None) -> Piece:
        packings = []

        def words_of(rows: Tensor, kept_rows: Tensor | None = None) -> Tensor:
            words, packing = tensors.reduce(rows, kept_rows, needs)
            packings.append(packing)
            return words

        mask = layout.mask
        if layout.per_example:
            x, mask = x[None], None if mask is None else mask[None]
        arrays = [
            each for each in reduce.as_rows(tensors, x, layout.axis, mask) if each is not None
        ]
        is_top = self._trace.place() is Place.TOP
        words = words_of(*arrays) if is_top else tensors.over_all_examples(words_of, *arrays)
        return self._send(Piece(needs), reduce.reader(packings[0]), words, repeats)

    def count_nonfinite(self, x: Tensor, repeats: int | None) -> Piece:
        if self._trace.place() is Place.TOP:
            words = tensors.count_nonfinite(x)
        else:
            words = tensors.over_all_examples(tensors.count_nonfinite, tensors.reshape(x, (-1,)))
        return self._send(Piece(), reduce.read_count, words, repeats)

    def number(self, x: Tensor) -> Piece:
        if not tensors.is_tensor(x):
            number = float(x)
            return Piece(finish=lambda: number)
        word = tensors.bitcast(tensors.cast(tensors.values(x), "float32"), "int32")
        return self._send(Piece(), _read_number, tensors.reshape(word, (1,)), None)

    def extend(self, piece: Piece, needs: Needs) -> bool:
        """Whether a summary that was asked for earlier will meet these needs too."""
        return piece.needs.covers(needs)

    def finish(self) -> None:
        """Send the step's words end to end, in one transfer from each device."""
        for label, words in self._unsent.values():
            self._trace.send(label, [tensors.concatenate(words)])
        self._unsent = {}

    def _send(self, piece: Piece, read: Read, words: Tensor, repeats: int | None) -> Piece:
        if self._trace.place() is Place.TOP:
            self._send_at_finish([piece], read, words)
        else:
            self._trace.send(_Words([piece], [read]), [words], repeats)
        return piece

    def _send_at_finish(self, pieces: list[Piece], read: Read, words: Tensor) -> None:
        label, vectors = self._unsent.setdefault(tensors.device(words), (_Words([], []), []))
        label.pieces += pieces
        label.reads += [read] * len(pieces)
        vectors.append(words)


class HostReducer(Reducer):
    """Leaves whole tensors to `summaries/host.py`, where they lie in host memory anyway."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._waiting: set[Piece] = set()
        self._small: dict[Hashable, list[tuple[Piece, Tensor]]] = {}  # those that are alike

    def summarize(self, x: Tensor, needs: Needs, layout: Layout, repeats: int | None) -> Piece:
        if needs.functions or self._trace.place() is not Place.TOP:
            return super().summarize(x, needs, layout, repeats)
        piece, mask = Piece(needs), layout.mask
        view, mask_view = tensors.host_view(x), None if mask is None else tensors.host_view(mask)
        if view is not None and (mask is None or mask_view is not None):
            # Now, while it is in the cache and before it is changed in place.
            piece.finish = host.start(host.Job(view, needs, layout.axis, mask_view), tensors.team())
            return piece
        self._waiting.add(piece)
        if mask is None and layout.axis == -1 and tensors.dtype(x) == "float32" and _is_small(x):
            likeness = shape_of(x), tensors.device(x)
            self._small.setdefault(likeness, []).append((piece, x))
        else:
            self._trace.send(_Whole([piece], layout.axis), [x] if mask is None else [x, mask])
        return piece

    def number(self, x: Tensor) -> Piece:
        view = tensors.host_view(tensors.values(x)) if tensors.is_tensor(x) else None
        return super().number(x if view is None else view.astype(np.float32).item())

    def extend(self, piece: Piece, needs: Needs) -> bool:
        if piece in self._waiting and not needs.functions:
            piece.needs |= needs
        return super().extend(piece, needs)

    def finish(self) -> None:
        small, self._small = self._small, {}
        for alike in small.values():
            pieces, arrays = zip(*alike, strict=True)
            if len(alike) == 1:  # a stack of one keeps TensorFlow from fusing its layer
                self._trace.send(_Whole(pieces, -1), arrays)
            else:
                self._trace.send(_Stack(pieces), [tensors.stack(arrays)])
        super().finish()


def _is_small(x: Tensor) -> bool:
    return bool(shape := shape_of(x)) and reduce.has_at_most(shape, _VALUES_FOR_AN_EXPORT)


class DeviceReducer(Reducer):
    """Offers each tensor to the backend's kernel for accelerators first, and then to XLA."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._together: together.Together[Piece] | None = None

    def summarize(self, x: Tensor, needs: Needs, layout: Layout, repeats: int | None) -> Piece:
        kernel = None if layout.per_example else tensors.kernel
        if found := kernel and kernel.summarize(x, needs, layout.axis, layout.mask):
            return self._send(Piece(needs), found.read, found.words, repeats)
        is_usual = not (tensors.is_eager or layout.per_example or needs.functions)
        if is_usual and self._trace.place() is Place.TOP:
            rows, kept_rows = reduce.as_rows(tensors, x, layout.axis, layout.mask)
            if together.suits(tensors, rows) and (compiler := tensors.compiler_of(rows)):
                self._together = self._together or together.Together(compiler, tensors.must_thin())
                self._together.add(piece := Piece(needs), rows, kept_rows, needs)
                return piece
        return super().summarize(x, needs, layout, repeats)

    def count_nonfinite(self, x: Tensor, repeats: int | None) -> Piece:
        if found := tensors.kernel and tensors.kernel.count_nonfinite(x):
            return self._send(Piece(), found.read, found.words, repeats)
        return super().count_nonfinite(x, repeats)

    def finish(self) -> None:
        waiting, self._together = self._together, None
        for pieces, words, packing in waiting.finish() if waiting else ():
            self._send_at_finish(pieces, reduce.reader(packing), words)
        super().finish()


def best_reducer() -> type[Reducer]:
    """The variable forces the way that accelerators take, for tests and measurements."""
    is_forced = os.environ.get("KERAS_ACTIVATIONS_IN_GRAPH", "0") not in ("", "0")
    if is_forced or not tensors.on_cpu():
        return DeviceReducer
    fast.loader().kernels()  # now, so that no step waits for them to load
    return HostReducer


@dataclass(eq=False)
class _Words(Pieces):
    pieces: list[Piece]
    reads: list[Read]
    has_fixed_size = True

    def results(self, arrays: list[np.ndarray]) -> list[Result]:
        words = Words(arrays[0])
        results = [read(words) for read in self.reads]
        words.finish()
        return results


def _read_number(words: Words) -> float:
    return float(words.take(1, FLOAT32).item())


@dataclass(eq=False)
class _Whole(Pieces):
    """A tensor, and perhaps its mask."""

    pieces: Sequence[Piece]
    axis: int

    def results(self, arrays: list[np.ndarray]) -> Iterator[Result]:
        x, *rest = arrays
        mask = next((mask for mask in rest if masks.fits(mask.shape, x.shape, self.axis)), None)
        yield host.Job(x, self.pieces[0].needs, self.axis, mask)


@dataclass(eq=False)
class _Stack(Pieces):
    """Tensors of one shape, along a new first axis."""

    pieces: Sequence[Piece]

    def results(self, arrays: list[np.ndarray]) -> Iterator[Result]:
        for x, piece in zip(arrays[0], self.pieces, strict=True):
            yield host.Job(x, piece.needs)
