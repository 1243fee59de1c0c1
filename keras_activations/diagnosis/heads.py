"""Whether an output layer, its loss and its targets fit together."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from keras_activations.diagnosis.evidence import Output
from keras_activations.diagnosis.observation import Fault, Head, Observation
from keras_activations.summaries.summary import Summary

# Shares of the targets. A few odd ones are noise in the data, and no fault of the design.
MANY = 0.1
# Of the targets' variance: error that no weights can remove, and that is worth a word.
UNREACHABLE_ERROR = 0.05

_RANGES = {
    "relu": (0, math.inf),
    "softplus": (0, math.inf),
    "exponential": (0, math.inf),
    "relu6": (0, 6),
    "sigmoid": (0, 1),
    "hard_sigmoid": (0, 1),
    "softmax": (0, 1),
    "tanh": (-1, 1),
    "softsign": (-1, 1),
    "elu": (-1, math.inf),
    "selu": (-1.76, math.inf),
}
_PROBABILITIES = ("softmax", "sigmoid", "hard_sigmoid")


def find_head(prediction: Observation, outputs: Sequence[Observation]) -> Head:
    """The layer that made a prediction is known by its values, in any kind of model."""
    same = [s for s in outputs if s.facts.is_leaf and _are_equal(s.summary, prediction.summary)]
    with_activation = [seen for seen in same if seen.facts.activation]
    makers = with_activation[-1:] or [seen for seen in same if seen.facts.has_kernel][-1:]
    seen = next(iter(makers or same), prediction)
    activation = seen.facts.activation or ("linear" if seen.facts.has_kernel else None)
    return Head(seen.path, activation, prediction.summary)


def _are_equal(a: Summary, b: Summary) -> bool:
    return (a.size, a.finite, a.low, a.high) == (b.size, b.finite, b.low, b.high)


def lone_softmax(head: Head) -> Fault | None:
    """Wrong whatever the loss and the targets are."""
    # On some processors TensorFlow divides inexactly, and gives 0.99999994.
    if head.activation != "softmax" or not 0.99 < head.summary.low <= head.summary.high:
        return None
    what = f"The output layer '{head.path}' is a softmax with one unit, so it always predicts 1"
    return Fault("head", head.path, 1, what, "use a sigmoid, or one unit for each class")


def misfit(output: Output) -> Fault | None:
    """What is wrong whatever the weights, and so is certain at the first step."""
    return lone_softmax(output.head) or _first(output, _misfits(output))


def refused_targets(output: Output) -> Fault | None:
    """The misfits for which a framework may end the step, before any value can be seen."""
    if not output.loss.is_cross_entropy or output.loss.axis != -1:
        return None
    return _first(output, _target_misfits(output, output.targets.rows))


def poor_fit(output: Output) -> Fault | None:
    """What may work, and is the likely cause if training does not."""
    return _first(output, _poor_fits(output))


def _first(output: Output, found: Iterator[tuple[float, str, str]]) -> Fault | None:
    for value, what, advice in found:
        layer = f"layer '{output.head.path}'"
        return Fault("head", output.head.path, value, what.replace("{layer}", layer), advice)
    return None


def _misfits(output: Output) -> Iterator[tuple[float, str, str]]:
    head, loss, y = output.head, output.loss, output.targets.rows
    if loss.name in ("poisson", "kldivergence") and head.summary.low < 0:
        what = "The output {layer} gives negative values, and the loss takes their logarithm"
        yield head.summary.low, what, "end it in a softplus or exponential, or a softmax for shares"
    # Under a mask, the padding's targets cannot be told from the others.
    if head.is_masked and not loss.takes_labels:
        y = y[:0]
    if loss.axis != -1 or not np.isfinite(y).all():
        return
    if loss.is_cross_entropy:
        yield from _target_misfits(output, y)
        yield from _probability_misfits(output, y)
    elif loss.is_regression and y.size:
        yield from _regression_misfits(output, y)


def _target_misfits(output: Output, y: np.ndarray) -> Iterator[tuple[float, str, str]]:
    head, loss = output.head, output.loss
    if not loss.is_binary and head.units == 1:
        what = "The output {layer} has one unit, so its categorical cross-entropy is always zero"
        yield 1, what, "use binary_crossentropy, or one unit for each class"
    allows_one_label = head.activation == "softmax" or not loss.is_binary
    if loss.takes_labels:
        y = y[y != loss.ignored_class]
        if (share := _share(y != np.round(y))) > MANY:
            what = f"{share:.0%} of the labels for {{layer}} are not whole numbers, which sparse"
            advice = "pass each class's number unscaled"
            yield share, f"{what} cross-entropy cuts down to a wrong class", advice
        if head.units and not head.is_masked and (share := _share((y < 0) | (y >= head.units))):
            what = f"The labels run from {y.min():g} to {y.max():g}, but the output {{layer}} has"
            advice = "number the classes from 0, with one unit for each"
            yield share, f"{what} {head.units} units, for the classes 0 to {head.units - 1}", advice
    elif (share := _share((y < -0.01) | (y > 1.01))) > MANY:
        what = f"The targets for {{layer}} run from {y.min():.3g} to {y.max():.3g}, but"
        advice = (
            "use sparse_categorical_crossentropy and one unit a class for classes' numbers, "
            "0 and 1 for two classes, or scaled targets or mse for quantities"
        )
        yield share, f"{what} cross-entropy needs them between 0 and 1", advice
    elif (share := _share(y.sum(1) > 1.5)) > MANY and allows_one_label:
        which = "a softmax" if head.activation == "softmax" else "categorical cross-entropy"
        what = f"{share:.0%} of the targets for {{layer}} have several labels, but {which}"
        yield share, f"{what} allows only one", "use a sigmoid with binary_crossentropy"


def _probability_misfits(output: Output, y: np.ndarray) -> Iterator[tuple[float, str, str]]:
    head, loss, summary = output.head, output.loss, output.head.summary
    right = "sigmoid" if loss.is_binary else "softmax"
    if loss.from_logits and head.activation in _PROBABILITIES:
        what = (
            f"The output {{layer}} ends in a {head.activation}, but the loss has from_logits=True"
        )
        advice = "remove the activation, or set from_logits=False"
        yield summary.high, f"{what} and takes those probabilities for logits", advice
    is_outside = summary.low < 0 or summary.high > 1.001
    is_unfit = head.activation in ("linear", *_RANGES) and head.activation not in _PROBABILITIES
    if not loss.from_logits and (is_outside or is_unfit):
        ending = f"is {head.activation} and " * bool(head.activation)
        what = f"The output {{layer}} {ending}gives values from {summary.low:.3g} to"
        advice = f"end it in a {right}, or in no activation with from_logits=True in the loss"
        yield (
            summary.high,
            f"{what} {summary.high:.3g}, but the loss takes them for probabilities",
            advice,
        )
    if loss.from_logits and loss.is_binary and head.activation == "relu":
        what = "The output {layer} is a relu, so no logit is negative and no prediction under 0.5"
        yield summary.low, what, "remove the activation"


def _regression_misfits(output: Output, y: np.ndarray) -> Iterator[tuple[float, str, str]]:
    head = output.head
    if head.units and head.units > 1 and output.targets.shape in ((), (1,)):
        what = f"The output {{layer}} has {head.units} units and each target is one number, so"
        advice = "use one unit for a quantity, or sparse_categorical_crossentropy for classes"
        yield head.units, f"{what} the loss pulls them all to that number", advice
    if head.activation in _RANGES:
        low, high = _RANGES[head.activation]
        beyond = y - np.clip(y, low, high)
        if (share := _share(beyond != 0)) > MANY and np.mean(
            beyond**2
        ) > UNREACHABLE_ERROR * y.var():
            what = f"The output {{layer}} is a {head.activation}, which cannot reach {share:.0%} of"
            advice = "remove the activation, or scale the targets into its range"
            yield (
                share,
                f"{what} the targets (they run from {y.min():.3g} to {y.max():.3g})",
                advice,
            )
    if head.activation == "softmax" and (share := _share(abs(y.sum(1) - 1) > 0.5)) > 0.5:
        what = (
            f"The output {{layer}} is a softmax and sums to 1, but {share:.0%} of the targets "
            "do not"
        )
        yield share, what, "use no activation for quantities, or a sigmoid for several labels"


def _poor_fits(output: Output) -> Iterator[tuple[float, str, str]]:
    head, loss, y = output.head, output.loss, output.targets.rows
    bounded = head.activation in _RANGES
    if head.activation == "relu" and head.summary.high == 0:
        yield (
            0,
            "The output {layer} is a relu that gives only zeros, and so no gradient",
            "remove the activation",
        )
    if "hinge" in (loss.name or "") and bounded and _RANGES[head.activation or ""][0] == 0:
        what = (
            f"The output {{layer}} is a {head.activation}, but a hinge loss needs negative values"
        )
        yield head.summary.low, what, "remove the activation, or use a cross-entropy"
    if loss.is_cross_entropy and loss.from_logits and bounded:
        yield (
            head.summary.high,
            f"The output {{layer}} limits its logits with a {head.activation}",
            "remove the activation",
        )
    if loss.is_cross_entropy and not loss.is_binary and head.activation == "sigmoid":
        what = "The output {layer} is a sigmoid, but the loss is for one class among several"
        yield head.summary.high, what, "use a softmax"
    are_classes = bool(np.isin(y, (0, 1)).all())
    if (
        loss.is_cross_entropy
        and not loss.takes_labels
        and loss.is_binary
        and head.activation == "softmax"
    ):
        what = "The output {layer} is a softmax, but the loss judges each unit on its own"
        yield head.summary.high, what, "use categorical_crossentropy, or a sigmoid"
    if are_classes and loss.name and not loss.is_cross_entropy and "hinge" not in loss.name:
        what = (
            "The targets for {layer} are classes, but the loss is one for quantities, which gives"
        )
        advice = "use a cross-entropy, after a sigmoid or a softmax"
        yield 1, f"{what} little gradient where a prediction is wrong", advice


def broadcast(output: Output) -> Fault | None:
    """Keras' own losses line up a column and a flat vector. A hand-written one may not."""
    head, targets = output.head, output.targets
    if output.loss.name or targets.shape or head.units != 1 or not head.summary.finite:
        return None
    spread = math.sqrt(head.summary.squared_deviations / head.summary.finite)
    if spread > 0.2 * targets.rows.std():
        return None
    return Fault(
        "head",
        head.path,
        spread,
        f"The output layer '{head.path}' gives nearly one value for all rows. Its shape is "
        "(rows, 1) and the targets' is (rows,), so your loss may compare every prediction with "
        "every target",
        "reshape the targets to (rows, 1)",
    )


def _share(flags: np.ndarray) -> float:
    return float(flags.mean()) if flags.size else 0.0
