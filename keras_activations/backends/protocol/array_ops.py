"""What a backend needs to summarize a tensor inside the step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_activations import errors
from keras_activations.backends.outside import outside_the_step
from keras_activations.summaries import array_ops, reduce, trial
from keras_activations.summaries.compiler import Compiler
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.reduce import Packing
from keras_activations.summaries.together import Together

# A compiled branch for finite values doubles the graph, which a smaller tensor does not repay.
VALUES_FOR_A_BRANCH = 1 << 17
_TRIAL_SHAPE = 4099, 67  # large enough for several blocks, groups and copies of the table
_trusted: dict[Compiler, bool] = {}


class ArrayOps(array_ops.ArrayOps, ABC):
    @abstractmethod
    def on_cpu(self) -> bool:
        """Whether whole tensors can be read from the host for free."""

    def reduce(self, x: Any, kept_rows: Any, needs: Needs) -> tuple[Any, Packing]:
        return reduce.reduce(self, x, kept_rows, needs, self.must_thin())

    def compiler_of(self, x: Any) -> Compiler | None:
        """If XLA will compile the step, and these rows can be summarized with its other tensors."""
        return None

    def trusted(self, compiler: Compiler, run: Callable[..., Any]) -> Compiler | None:
        """The compiler, unless it fails or gives another summary on this device at its first use.

        `run(function, *arrays)` compiles a function, and calls it with NumPy's arrays.
        """

        def summarize(values: np.ndarray, kept_rows: Any, needs: Needs) -> Any:
            packings = []

            def words(x: Any, kept: Any) -> Any:
                both: Together[int] = Together(compiler, thinned=not compiler.on_cpu)
                both.add(0, -x, ~kept, needs)  # a neighbour in the stack, which must leave no mark
                both.add(1, x, kept, needs)
                [(_, vector, packing)] = both.finish()
                packings.append(packing)
                return vector

            found = np.asarray(run(words, values, kept_rows))
            return reduce.unpack(found, packings[0], len(found) // 2)[0]

        if compiler not in _trusted:
            fault = outside_the_step(lambda: trial.difference(summarize, shape=_TRIAL_SHAPE))
            _trusted[compiler] = fault is None
            if fault is not None:
                errors.warn(
                    f"The summary that is made for XLA failed its check on this device: {fault}. "
                    "The general code takes its place, which is slower and needs more memory."
                )
        return compiler if _trusted[compiler] else None

    def must_thin(self) -> bool:
        """Whether a histogram's whole table of cells would cost too much to send."""
        return not self.on_cpu()

    def knowing_if_finite(self, x: Any, function: Callable[[bool], Any]) -> Any:
        return function(False)

    def count_nonfinite(self, x: Any) -> Any:
        """A vector of int32 words, for `reduce.read_count`."""

        def count(is_finite: bool) -> Any:
            if is_finite:
                return self.cast(self.full(2, 0), "int32")
            parts, pieces = [x], reduce.pieces_for(self, x)
            if pieces > 1:
                parts = [self.reshape(x, (-1,))[at::pieces] for at in range(pieces)]
            counts = [self.count(~self.xp.isfinite(part)) for part in parts]
            is_small = reduce.has_at_most(x.shape, reduce.VALUES_IN_A_PIECE)
            return reduce.pack_count(self, counts, is_small)

        return self.knowing_if_finite(x, count)
