"""How findings are reported. `tests/system/test_diagnosis_set.py` measures the rules."""

import keras
import numpy as np
import pytest
from fitting import fit, normal, sequential
from keras import layers

import keras_activations as ka

X, Y = normal(400, 4), normal(400, 1, seed=1)


def sick(**options):
    bias = keras.initializers.Constant([-100, -100, -100, 100])
    stack = layers.Dense(4, bias_initializer=bias), layers.ReLU(name="relu"), layers.Dense(1)
    return sequential((4,), *stack, optimizer=keras.optimizers.SGD(0.0), **options)


def test_a_finding_is_reported_once_everywhere_whatever_stats_holds(way, capsys):
    monitor = ka.ActivationMonitor(1, stats=["max"], tensors=["input"])
    fit(sick(**way), X, Y, monitor, batch_size=100, epochs=2)
    [finding] = monitor.findings
    assert (finding.kind, finding.path, finding.step, finding.value) == ("dead", "relu", 0, 0.75)
    assert "75%" in finding.message and "'relu'" in finding.message
    assert capsys.readouterr().out.count(finding.message) == 1
    log = ka.load("logs")
    assert log.findings == [finding]
    assert all("/max/" in tag and "input" in tag for tag in log.scalars["train"])


@pytest.mark.parametrize(("batch_size", "rows"), [(200, 400), (10, 250)])
def test_too_few_steps_or_rows_are_no_evidence(batch_size, rows):
    monitor = ka.ActivationMonitor(1)
    fit(sick(), X[:rows], Y[:rows], monitor, batch_size=batch_size)
    assert monitor.findings == []


def test_diagnose_off():
    monitor = ka.ActivationMonitor(1, diagnose=False)
    fit(sick(), X, Y, monitor, batch_size=100)
    assert monitor.findings == []


@pytest.mark.parametrize("is_head", [True, False])
def test_a_confident_head_is_healthy_and_a_saturated_hidden_layer_is_not(is_head):
    inputs = keras.Input((4,))
    large = keras.initializers.RandomNormal(stddev=100)
    confident = layers.Dense(3, "sigmoid", kernel_initializer=large, name="s")(inputs)
    other = layers.Dense(3)(layers.Dense(3)(inputs if is_head else confident))
    model = keras.Model(inputs, [confident, other] if is_head else other)
    model.compile("sgd", ["mse", "mse"] if is_head else "mse")
    y, monitor = np.ones((400, 3)), ka.ActivationMonitor(1)
    fit(model, X, [y, y] if is_head else y, monitor, batch_size=400)
    assert [(f.kind, f.path) for f in monitor.findings] == ([] if is_head else [("saturated", "s")])


def test_an_exploding_gradient_is_named_where_it_starts():
    amplify = layers.Lambda(lambda x: 1e6 * x - keras.ops.stop_gradient(1e6 * x - x))
    stack = layers.Dense(4), layers.Dense(4, name="before"), amplify, layers.Dense(1)
    monitor = ka.ActivationMonitor(tensors=["weight_grad"])
    fit(sequential((4,), *stack), X, Y, monitor, batch_size=400)
    assert [(f.kind, f.path) for f in monitor.findings] == [("exploding", "before")]


@pytest.mark.parametrize(("initial_step", "kinds"), [(0, ["saturated"]), (1000, [])])
def test_a_trained_layer_may_be_more_saturated_than_a_new_one(initial_step, kinds):
    bias = keras.initializers.Constant([100, 100, -100, 0])
    tanh = layers.Dense(4, "tanh", kernel_initializer="zeros", bias_initializer=bias)
    monitor = ka.ActivationMonitor(1, initial_step=initial_step)
    fit(sequential((4,), tanh, layers.Dense(1)), X, Y, monitor, batch_size=400)
    assert [finding.kind for finding in monitor.findings] == kinds
