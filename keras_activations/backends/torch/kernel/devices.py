"""Which tensors the kernels take, and the trial that they must pass on each device."""

import collections
import functools
import importlib
import os
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from keras_activations import errors
from keras_activations.backends.protocol.tensors import Kernel, Reduced
from keras_activations.backends.torch.kernel.geometry import Tile, arrange, dense
from keras_activations.summaries import trial
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.summary import Summary
from keras_activations.summaries.words import Words

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Counts and indices have 32 bits. Offsets into the tensor have 64.
_MOST_VALUES, _MOST_ROWS, _MOST_UNITS = 2**32 - 1, 2**31 - 2**12, 2**28
_MOST_BINS = 256  # the table of cells grows with them, and is sent whole


class TritonKernel(Kernel):
    def __init__(self) -> None:
        self._passed: set[Hashable] = set()
        self._failed: set[torch.device] = set()
        self._unsaid: collections.deque[str] = collections.deque()

    def summarize(self, x: Any, needs: Needs, axis: int, mask: Any) -> Reduced | None:
        if needs.functions or needs.bins > _MOST_BINS or not self._takes(x):
            return None
        units = x.shape[axis] if x.dim() > 1 else 1
        if units > _MOST_UNITS or x.numel() // units > _MOST_ROWS:
            return None
        x, mask, shape = arrange(x, axis, None if mask is None else mask.to(x.device))
        tile = shape.tile(x.data_ptr())
        variant = x.device, x.dtype, tile, mask is not None, "unit_range" in needs.parts

        def run() -> Reduced | None:
            is_known = needs.parts <= _launch().reading.PARTS
            return _launch().summarize(x, mask, shape, tile, needs) if is_known else None

        return self._once_tried(x.device, variant, lambda: _try_summary(*variant), run)

    def count_nonfinite(self, x: Any) -> Reduced | None:
        if not self._takes(x):
            return None
        variant = x.device, x.dtype
        return self._once_tried(
            x.device, variant, lambda: _try_count(*variant), lambda: _launch().count(dense(x))
        )

    def warn_of_failures(self) -> None:
        """Not from inside a step, where a warning that is made an error would cost its values."""
        while self._unsaid:
            errors.warn(self._unsaid.popleft())

    def _takes(self, x: Any) -> bool:
        # A subclass, or a tensor that is being traced, may have no memory of its own.
        if torch.compiler.is_compiling() or type(x) is not torch.Tensor or x.is_neg():
            return False
        is_served = x.is_cuda or (x.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")
        fits = x.dtype in _DTYPES and 0 < x.numel() <= _MOST_VALUES
        return is_served and fits and x.device not in self._failed

    def _once_tried(
        self,
        device: torch.device,
        variant: Hashable,
        try_out: Callable[[], str | None],
        run: Callable[[], Reduced | None],
    ) -> Reduced | None:
        """Each variant is a program of its own, so each has its trial."""
        try:
            # Triton launches on the current device. Its interpreter computes in NumPy.
            with torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore"):
                if not (reason := None if variant in self._passed else try_out()):
                    self._passed.add(variant)
                    return run()
        except torch.OutOfMemoryError:
            raise  # the general code needs far more
        except Exception as error:
            reason = errors.describe(error)
        self._failed.add(device)
        self._unsaid.append(
            f"The Triton kernel for summaries does not work on {device} ({reason}). The general "
            "code takes its place: it logs the same values, but takes more time and memory."
        )
        return None


@functools.cache
def _launch() -> Any:
    return importlib.import_module(f"{__package__}.launch")


def _try_summary(
    device: torch.device, dtype: torch.dtype, tile: Tile, masked: bool, ranges: bool
) -> str | None:
    def summarize(values: np.ndarray, kept: np.ndarray | None, needs: Needs) -> Summary:
        x = torch.from_numpy(values).to(device, dtype)
        mask = None if kept is None else torch.from_numpy(kept).to(device)
        x, mask, shape = arrange(x if tile.by_row else x.T.contiguous().T, -1, mask)
        return _read(_launch().summarize(x, mask, shape, tile, needs))

    parts = _launch().reading.PARTS - (set() if ranges else {"unit_range"})
    size = tile.rows + 5, tile.units + 8  # so that tiles are joined both ways, and some are short
    needs = replace(trial.EVERYTHING, parts=parts, bins=_MOST_BINS)  # some cells miss the windows
    return trial.difference(summarize, needs, size, masked)


def _try_count(device: torch.device, dtype: torch.dtype) -> str | None:
    values, _ = trial.sample(100, 99)
    found = _read(_launch().count(torch.from_numpy(values).to(device, dtype)))
    right = np.count_nonzero(~np.isfinite(values))
    return None if found == right else f"it counts {found} non-finite values among {right}"


def _read(reduced: Reduced) -> Any:
    found = reduced.read(words := Words(reduced.words.cpu().numpy()))
    words.finish()
    return found


KERNEL = TritonKernel()
