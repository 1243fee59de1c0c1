"""Summaries of arrays that are already in host memory."""

import numpy as np

from keras_activations.summaries import reduce
from keras_activations.summaries.array_ops import ArrayOps
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.summary import Summary

_NUMPY = ArrayOps()


def summarize(
    values: np.ndarray, needs: Needs, axis: int = -1, mask: np.ndarray | None = None
) -> Summary:
    """`axis` is the feature axis. `mask` covers the leading axes; False marks padding."""
    x, kept_rows = reduce.as_rows(_NUMPY, values, axis, mask)
    with np.errstate(all="ignore"):
        return reduce.unpack(*reduce.reduce(_NUMPY, x, kept_rows, needs))[0]
