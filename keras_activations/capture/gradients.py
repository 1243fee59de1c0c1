"""The gradients of one trace of the step, as they would be on one device without loss scaling."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

from keras_activations.backends.current import tensors
from keras_activations.capture.exporter import Exporter, Rows
from keras_activations.capture.plan import Plan
from keras_activations.capture.request import Series, Want


class Gradients:
    def __init__(self, plan: Plan, exporter: Exporter) -> None:
        self.loss_scale: Any = None
        self._plan, self._exporter = plan, exporter
        self._passes: collections.Counter[Series] = collections.Counter()
        self._reached: set[int] | None = None
        # This replica's shares of gradients, and by their `id` the sums that the optimizer made.
        self._shares: list[tuple[Series, Want, Any]] = []
        self._sums: dict[int, Any] = {}

    def numbered(self, series: Series) -> Series:
        """A step with several backward passes has gradients of different things."""
        self._passes[series] += 1
        number = self._passes[series]
        return series if number == 1 else series._replace(path=f"{series.path}/pass_{number}")

    def of_output(self, gradient: Any) -> Any:
        return tensors.global_output_gradient(self._unscaled(gradient))

    def watch_weights(self, weights: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """JAX gives a weight that the loss does not depend on a gradient of zeros."""
        reached = self._reached = self._reached or set()

        def note(key: int, gradient: Any, mask: None) -> None:
            reached.add(key)

        return [
            tensors.tap(value, None, functools.partial(note, id(weight)))
            for weight, value in zip(weights, values, strict=True)
        ]

    def before_update(self, gradients: Sequence[Any], weights: Sequence[Any]) -> None:
        for gradient, weight in zip(gradients, weights, strict=True):
            reached = self._reached is None or id(weight) in self._reached
            is_scale = getattr(weight, "overwrite_with_gradient", False)  # of a float8 layer
            if gradient is None or not reached or is_scale or id(weight) not in self._plan.weights:
                continue
            node, name = self._plan.weights[id(weight)]
            want = self._plan.wants[node.path]["weight_grad"]
            series = self.numbered(Series(node.path, node.path, "weight_grad", name))
            if want.summary and tensors.gradients_are_shares():
                self._shares.append((series, want, gradient))
            else:
                self._measure(series, want, gradient)

    def summed(self, shares: Sequence[Any], sums: Sequence[Any]) -> None:
        ours = {id(share) for _, _, share in self._shares}
        pairs = zip(shares, sums, strict=True)
        self._sums |= {id(share): total for share, total in pairs if id(share) in ours}

    def after_update(self) -> None:
        shares, sums, self._shares, self._sums = self._shares, self._sums, [], {}
        for series, want, share in shares:
            # An optimizer that clips, accumulates or unscales the shares sums something else.
            total = sums[id(share)] if id(share) in sums else tensors.sum_over_replicas(share)
            self._measure(series, want, total)

    def _measure(self, series: Series, want: Want, gradient: Any) -> None:
        if not want.summary or tensors.is_first_replica():  # the others hold the same values
            self._exporter.measure(series, self._unscaled(gradient), want, Rows())

    def _unscaled(self, gradient: Any) -> Any:
        values = tensors.values(gradient)
        values = tensors.frozen(gradient) if values is None else values
        if self.loss_scale is None:
            return values
        dtype = "float64" if tensors.dtype(values) == "float64" else "float32"
        return tensors.cast(values, dtype) / tensors.cast(self.loss_scale, dtype)
