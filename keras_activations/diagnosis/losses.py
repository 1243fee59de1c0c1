"""How the loss has gone, and what the best constant prediction would have scored."""

import collections
import math
from collections.abc import Callable

import numpy as np

from keras_activations.diagnosis.observation import Fault, LossFacts

STEPS_BEFORE_A_SPIKE = 10
SPIKE_DEVIATIONS = 10.0
_MOST_POINTS = 256
_TINY = 1e-12
_OF_PROBABILITIES = ("binarycrossentropy", "categoricalcrossentropy")

# Keras' losses that compare value with value: (target, prediction, Huber's delta).
_OF_VALUES: dict[str, Callable[[np.ndarray, np.ndarray, float], np.ndarray]] = {
    "meansquarederror": lambda y, p, _: (y - p) ** 2,
    "meanabsoluteerror": lambda y, p, _: abs(y - p),
    "meanabsolutepercentageerror": lambda y, p, _: 100 * abs(y - p) / np.maximum(abs(y), 1e-7),
    "meansquaredlogarithmicerror": lambda y, p, _: (np.log1p(y.clip(0)) - np.log1p(p.clip(0))) ** 2,
    "logcosh": lambda y, p, _: np.logaddexp(y - p, p - y) - math.log(2),
    "huber": lambda y, p, d: (
        np.minimum(abs(y - p), d) * (abs(y - p) - np.minimum(abs(y - p), d) / 2)
    ),
    "hinge": lambda y, p, _: (1 - y * p).clip(0),
    "squaredhinge": lambda y, p, _: (1 - y * p).clip(0) ** 2,
}


class LossCurve:
    """The losses of single batches, and Keras' means over epochs."""

    def __init__(self) -> None:
        self.first: float | None = None
        self.peak = -math.inf
        self.broke_at: int | None = None  # the step at which it was first seen to be non-finite
        self._batches: collections.deque[tuple[int, float]] = collections.deque(maxlen=_MOST_POINTS)
        self._epochs: collections.deque[tuple[int, float]] = collections.deque(maxlen=_MOST_POINTS)
        self._epoch_length = self._epoch_start = self.first_step = self.last_step = 0

    @property
    def steps(self) -> int:
        return 0 if self.first is None else self.last_step - self.first_step + 1

    def add_batch(self, step: int, loss: float) -> None:
        if self.first is None:
            self.first, self.first_step, self._epoch_start = loss, step, step
        self._batches.append((step, loss))
        self._note(step, loss)

    def add_epoch(self, end: int, loss: float) -> None:
        """`end`: the number of steps completed."""
        if self.first is not None:
            self._epoch_length, self._epoch_start = end - self._epoch_start, end
            self._epochs.append((end - 1, loss))
            self._note(end - 1, loss)

    @property
    def latest(self) -> float | None:
        """The level that the loss has reached."""
        if self.first is None:
            return None
        of_epochs, of_batches = (
            self._mean_of_last(self._epochs, 10),
            self._mean_of_last(self._batches, 3),
        )
        if of_epochs is not None and (of_batches is None or 3 * self._epoch_length <= self.steps):
            return of_epochs
        # A long epoch's mean lags behind, and a few batches are noisy. In doubt, it has learned.
        known = [value for value in (of_epochs, of_batches) if value is not None]
        return min(known, default=self._batches[-1][1])

    def spike(self, loss: float, baseline: Callable[[], float | None]) -> Fault | None:
        """Whether a batch's loss, not yet added, is a jump."""
        if self.first is None or len(self._batches) < STEPS_BEFORE_A_SPIKE:
            return None
        recent = [value for _, value in list(self._batches)[-50:]]
        level = sum(recent) / len(recent)
        if not (
            math.isfinite(loss) and loss - level > max(0.25 * abs(level), 0.1 * abs(self.first))
        ):
            return None
        deviation = float(np.std(recent))
        # Where batches differ widely, one hard batch is normal unless it is worse than the start.
        is_noisy = deviation > 0.25 * abs(level)
        if loss - level < SPIKE_DEVIATIONS * deviation or (
            is_noisy and loss < 2 * max(abs(self.first), baseline() or 0)
        ):
            return None
        what = f"The loss jumped from about {level:.3g} to {loss:.3g}"
        advice = "look at that batch's data, and try gradient clipping or a lower learning rate"
        return Fault("spike", "<loss>", loss, what, advice)

    def _note(self, step: int, loss: float) -> None:
        self.last_step = max(self.last_step, step)
        if math.isfinite(loss):
            self.peak = max(self.peak, loss)
        elif self.broke_at is None:
            self.broke_at = step

    def _mean_of_last(
        self, points: collections.deque[tuple[int, float]], part: int
    ) -> float | None:
        start = self.last_step - self.steps // part
        recent = sorted(loss for step, loss in points if step >= start)
        recent = recent[: len(recent) - len(recent) // 8]  # so that one spike does not decide
        return sum(recent) / len(recent) if recent else None


def constant_loss(loss: LossFacts, y: np.ndarray, weights: np.ndarray) -> float | None:
    """Of `(rows, units)` targets, with a weight for each row. None where it cannot be told."""
    if not loss.is_mean or loss.axis != -1 or not np.isfinite(y).all() or not weights.sum() > 0:
        return None
    if loss.name == "sparsecategoricalcrossentropy":
        kept = y[:, 0] != loss.ignored_class
        return _label_entropy(y[kept, 0], weights[kept]) if y.shape[1] == 1 else None
    if loss.name in _OF_PROBABILITIES:
        return float(_entropies(loss, np.average(_smoothed(loss, y), 0, weights)) * weights.mean())
    if (of_values := _OF_VALUES.get(loss.name or "")) is None:
        return None
    if "hinge" in (loss.name or "") and np.isin(y, (0, 1)).all():
        y = 2 * y - 1  # as Keras does
    # The best constant is one of these, or close to one.
    constants = [np.average(y, 0, weights), *np.quantile(y, (0.1, 0.25, 0.5, 0.75), axis=0)]
    with np.errstate(all="ignore"):
        scores = [np.mean(of_values(y, p, loss.delta) * weights[:, None]) for p in constants]
    return float(min(filter(math.isfinite, scores), default=0))


def least_loss(loss: LossFacts, y: np.ndarray, weights: np.ndarray) -> float:
    """Soft targets cost their own entropy, however well they are predicted."""
    if loss.name not in _OF_PROBABILITIES:
        return 0.0
    return float(np.mean(_entropies(loss, _smoothed(loss, y)) * weights))


def _smoothed(loss: LossFacts, y: np.ndarray) -> np.ndarray:
    return y * (1 - loss.smoothing) + loss.smoothing / (2 if loss.is_binary else y.shape[-1])


def _entropies(loss: LossFacts, p: np.ndarray) -> np.ndarray:
    return np.mean(_surprise(p) + _surprise(1 - p), -1) if loss.is_binary else _surprise(p).sum(-1)


def _label_entropy(labels: np.ndarray, weights: np.ndarray) -> float | None:
    _, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
    # With many classes seen just once there are more unseen, and the estimate is far too low.
    if not len(labels) or np.sum(counts == 1) > 0.1 * len(labels):
        return None
    return float(np.sum(_surprise(np.bincount(index, weights) / weights.sum())) * weights.mean())


def _surprise(p: np.ndarray) -> np.ndarray:
    return -p * np.log(np.maximum(p, _TINY))
