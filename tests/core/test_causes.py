"""The rules that name causes, given evidence that no model has produced."""

import math

import numpy as np
import pytest

from keras_activations import kinds
from keras_activations.diagnosis import causes, heads
from keras_activations.diagnosis.diagnoser import Diagnoser
from keras_activations.diagnosis.evidence import Evidence
from keras_activations.diagnosis.losses import LossCurve, constant_loss
from keras_activations.diagnosis.observation import (
    Head,
    LayerFacts,
    LossFacts,
    ModelFacts,
    Observation,
    WeightSample,
)
from keras_activations.diagnosis.progress import progress
from keras_activations.diagnosis.split import split
from keras_activations.summaries import host
from keras_activations.summaries.needs import Needs

RNG = np.random.default_rng(0)
MSE, BINARY = LossFacts("meansquarederror"), LossFacts("binarycrossentropy")
CATEGORICAL, SPARSE = (
    LossFacts("categoricalcrossentropy"),
    LossFacts("sparsecategoricalcrossentropy"),
)
LABELS = np.arange(60) % 3
ONE_HOT, SIGNED = np.eye(3)[LABELS], RNG.normal(size=(60, 1))
SHARES = RNG.dirichlet(np.ones(3), 60)


def summary(values):
    return host.summarize(
        np.asarray(values, "float32"), Needs(frozenset({"moments", "unit_magnitude"}))
    )


def evidence(activation=None, predicted=SIGNED, loss=MSE, y=SIGNED, final=1.0, **fields):
    """`final`: the last loss, as a share of the best constant prediction's."""
    layers = {"a": LayerFacts(), "b": LayerFacts(is_head=True)}
    facts = ModelFacts(layers, {None: loss}, linear_stack=fields.pop("linear_stack", ()))
    found = Evidence(facts, is_new_model=True, **{"highest_rate": 0.01, **fields})
    found.heads["output_0"] = Head("b", activation, summary(predicted))
    found.add_targets({"output_0": y}, None, in_validation=False)
    found.curve.add_batch(0, 1.2 * (baseline := found.baseline or 1))
    found.curve.add_batch(99, final * baseline)
    return found


@pytest.mark.parametrize(
    ("activation", "predicted", "loss", "y", "words"),
    [
        ("softmax", np.ones((60, 1)), BINARY, LABELS > 0, "one unit"),
        ("softmax", np.full((60, 1), 0.99999994), BINARY, LABELS > 0, "always predicts 1"),
        ("sigmoid", SHARES[:, :1], CATEGORICAL, LABELS > 0, "always zero"),
        ("relu", abs(SIGNED), MSE, SIGNED, "cannot reach"),
        ("sigmoid", SHARES[:, :1], BINARY, LABELS, "between 0 and 1"),
        ("linear", SHARES - 0.3, SPARSE, LABELS, "takes them for probabilities"),
        ("softmax", SHARES, SPARSE._replace(from_logits=True), LABELS, "from_logits=True"),
        ("softmax", SHARES, SPARSE, LABELS + 1, "from 1 to 3"),
        ("softmax", SHARES, SPARSE, LABELS / 255, "not whole numbers"),
        ("softmax", SHARES, CATEGORICAL, 1 - ONE_HOT, "several labels"),
        ("linear", SHARES, MSE, LABELS, "each target is one number"),
        ("softmax", SHARES, SPARSE._replace(ignored_class=-1), LABELS - 1, None),
        ("softmax", SHARES, CATEGORICAL, SHARES, None),
        ("sigmoid", SHARES, BINARY, 1 - ONE_HOT, None),
        ("sigmoid", SHARES, MSE, ONE_HOT + 0.02 * SIGNED, None),
        (None, SHARES, SPARSE, LABELS, None),
        ("relu", abs(SIGNED), LossFacts(), SIGNED, None),
    ],
)
def test_a_head_that_does_not_fit(activation, predicted, loss, y, words):
    fault = heads.misfit(*evidence(activation, predicted, loss, y).outputs)
    assert fault is None if words is None else words in fault.what


def weights(*gains):
    values = RNG.normal(size=400) / 10
    return {path: WeightSample(gain * values, 100) for path, gain in zip("ab", gains, strict=True)}


def entering(values):
    return Observation("a", kinds.INPUT, "input_0", LayerFacts(), summary(values))


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"entering": entering(255 * SHARES)}, "input_scale"),
        ({"y": 1e4 * SIGNED}, "target_scale"),
        ({"largest_update": 0.1}, "too high"),
        ({"movement": 1e-5}, "too low"),
        ({"first_weights": weights(10, 1)}, "initializer"),
        ({"first_weights": weights(0, 1)}, "initializer"),
        ({"first_weights": weights(0.05, 0.05)}, "initializer"),
        ({"linear_stack": ("a", "b")}, "linear"),
        (
            {"first_weights": weights(1, 0), "entering": entering(SIGNED), "largest_update": 0.01},
            None,
        ),
        ({"movement": 1e-5, "is_warming_up": True}, None),
        ({"movement": 1e-5, "has_exploded": True}, None),
        ({"y": 1e4 * SIGNED, "final": 0.7}, None),  # noisy data
        ({"largest_update": 2.0, "final": 0.7}, None),
        ({"entering": entering(np.eye(2000)[:60])}, None),
        ({"entering": entering(255 * SHARES), "penalty": 1e-3}, "input_scale"),
        ({"first_weights": weights(0, 1), "movement": 1e-5}, "too low"),
        ({"y": 1e4 * SIGNED, "highest_rate": 0}, None),
        ({"y": 1e4 * SIGNED, "loss": LossFacts()}, None),
    ],
)
def test_a_cause_is_named_only_if_training_suffers(given, named):
    stuck, learning = evidence(**given), evidence(**{**given, "final": 0.3})
    found = [f"{f.kind} {f.what}" for f in causes.likely_causes(stuck, progress(stuck))]
    assert [named in each for each in found] == [True] * bool(named)
    assert causes.likely_causes(learning, progress(learning)) == []


@pytest.mark.parametrize(
    ("held_back", "is_split"), [(np.full(40, 3), True), (np.sort(LABELS), False)]
)
def test_validation_targets_that_are_unlike_the_training_ones(held_back, is_split):
    found = evidence("softmax", SHARES, SPARSE, LABELS, final=0.1, validation_loss=5.0)
    for batch in np.split(held_back, 4):
        found.add_targets({"output_0": batch}, None, in_validation=True)
    assert (split(found) is not None) == is_split


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [
        (MSE, SIGNED, SIGNED.var()),
        (LossFacts("meanabsoluteerror"), SIGNED, abs(SIGNED - np.median(SIGNED)).mean()),
        (SPARSE, LABELS[:, None], math.log(3)),
        (CATEGORICAL._replace(smoothing=0.2), ONE_HOT, math.log(3)),
        (BINARY, ONE_HOT, math.log(3) - 2 / 3 * math.log(2)),
        (SPARSE, np.arange(60)[:, None], None),  # most of the classes are yet to be seen
        (MSE._replace(is_mean=False), SIGNED, None),
    ],
)
def test_the_loss_of_the_best_constant(loss, y, expected):
    assert constant_loss(loss, y, np.ones(60)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("noise", "loss", "is_spike"), [(0.02, 2, True), (0.02, 1.1, False), (0.5, 7, False)]
)
def test_a_spike_stands_out_from_the_batches_before_it(noise, loss, is_spike):
    curve = LossCurve()
    for step, value in enumerate([4, *(1 + noise * (-1) ** np.arange(60))]):
        curve.add_batch(step, value)
    assert (curve.spike(loss, lambda: None) is not None) == is_spike


def test_soft_targets_are_judged_above_their_own_entropy():
    y = 0.5 + 0.1 * np.sign(SIGNED)
    entropy = -0.6 * math.log(0.6) - 0.4 * math.log(0.4)
    assert progress(evidence("sigmoid", y, BINARY, y, entropy / math.log(2))).is_good
    assert progress(evidence("sigmoid", y, BINARY, y, final=1.0)).is_stuck


def test_labels_without_weight_and_targets_that_are_missing():
    found = evidence("softmax", SHARES, SPARSE, LABELS)
    found.add_targets({"output_0": LABELS - 1}, 1.0 * (LABELS > 0), in_validation=False)
    assert heads.misfit(*found.outputs) is None
    found = evidence(y=np.where(SIGNED > 1, np.nan, SIGNED), final=np.nan, largest_update=1.0)
    assert causes.broken_loss(found).path == "<target>"
    assert causes.likely_causes(found, progress(found)) == []


@pytest.mark.parametrize(("late", "steps", "latest"), [(41, 42, 41), (41, 99, 51), (98, 130, 118)])
def test_a_label_that_comes_late_is_named_soon_or_at_the_end(late, steps, latest):
    diagnoser, head = Diagnoser(), LayerFacts(activation="softmax", is_head=True)
    diagnoser.meet(ModelFacts({"b": head}, {None: SPARSE}))
    seen, found = [Observation("b", kinds.OUTPUT, "output_0", head, summary(SHARES))], []
    for step in range(steps):
        if step in (0, late):
            diagnoser.evidence.add_targets({"output_0": LABELS + (step == late)}, None, False)
        diagnoser.add_loss(step, 1 / (1 + step), is_shared=False)
        found += diagnoser.examine(step, seen, seen, scaled_loss=False)
    [finding] = found if steps > late + 1 else found + diagnoser.conclude()
    assert "from 0 to 3" in finding.message and late <= finding.step <= latest
