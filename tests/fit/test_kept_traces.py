"""JAX keeps its trace of a function that outlives the call, with the weights as constants."""

import weakref

import keras
import numpy as np
import pytest
from fitting import (
    Holder,
    affine,
    assert_describes,
    assert_same_weights,
    fit,
    logged,
    mlp,
    normal,
    only_on,
    our_warnings,
    sizes,
)
from keras import layers

import keras_activations as ka

pytestmark = only_on("jax")
jax = pytest.importorskip("jax")

X, Y = normal(7, 2, 4), normal(7, 1)
TRANSFORMS = {
    "remat": keras.remat,
    "jit": jax.jit,
    "cond": lambda f: lambda x: jax.lax.cond(x.sum() < 1e9, f, f, x),
}


def model_with(transform, kept=None):
    """Its RNN makes a nested trace of the harmless kind first."""
    held = {"rnn": layers.SimpleRNN(4, name="rnn"), "kept": kept or layers.Dense(4, name="kept")}
    model = Holder(lambda m, x: transform(m.kept)(m.rnn(x)), {}, **held)
    model.kept(model.rnn(X))
    return model


def trained_both_ways(make, interval):
    """Keras traces the batch of 3 before the fit, but not the short one of steps 2 and 5."""
    if keras.__version__.startswith("3.10."):
        pytest.skip("this Keras cannot train such a model without us either")
    plain, watched, options = make(), make(), {"batch_size": 3, "epochs": 2}
    watched.set_weights(plain.get_weights())
    fit(plain, X, Y, **options)
    with our_warnings() as warned:
        records = logged(watched, X, Y, fit_options=options, interval=interval)
    assert_same_weights(watched, plain)
    return [sizes(record).get("kept/output") for record in records], warned


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_layer_in_a_trace_from_before_the_fit_is_named_and_trains_as_without_us(transform):
    counts, [warning] = trained_both_ways(lambda: model_with(TRANSFORMS[transform]), 2)
    assert "'kept' are missing" in warning and "no weight trains" in warning
    assert counts == [None, 4, None]


def test_so_is_one_without_weights():
    model = model_with(keras.remat, layers.Activation("tanh", name="kept"))
    with pytest.warns(ka.ActivationWarning, match="'kept' are missing"):
        assert list(sizes(logged(model, X, Y)[0])) == ["rnn/output"]


class Rematerialized(layers.Dense):
    """As in Keras' documentation of `remat`."""

    def __init__(self):
        super().__init__(4, name="kept")
        self.function = keras.remat(self.project)

    def project(self, x):
        return x @ self.kernel

    def call(self, x):
        return self.function(x)


def with_stored_method():
    return model_with(lambda layer: layer, Rematerialized())


def test_the_plain_step_never_meets_our_tracers():
    assert trained_both_ways(with_stored_method, 2) == ([12, 4, 12], [])


def test_meeting_those_of_the_plain_step_costs_only_the_values():
    counts, [warning] = trained_both_ways(with_stored_method, 5)
    assert counts == [12] and "could not look inside train step 5" in warning


def test_a_new_function_in_each_call_is_captured():
    model = model_with(lambda layer: keras.remat(lambda x: layer(x)))
    expected = affine(model.kept, np.asarray(model.rnn(X)))
    assert_describes(logged(model, X, Y)[0].histograms["kept/output"], expected)


def test_the_users_functions_are_not_compiled_again():
    traces = []
    function = jax.jit(lambda x: traces.append(x))
    function(1.0)
    logged(model_with(lambda layer: keras.remat(lambda x: layer(x))), X, Y)
    function(1.0)
    assert len(traces) == 1


def test_no_second_copy_of_the_weights_is_in_memory_during_the_step():
    model, alive = mlp(), []
    arrays = [weakref.ref(weight.value) for weight in model.weights]

    def count_arrays(x):
        alive.append(sum(array() is not None for array in arrays))
        return keras.ops.sum(x, -1)

    logged(model, X[:, 0], Y, ka.ActivationMonitor, stats=[{"arrays": count_arrays}])
    assert alive[0] == 4 and alive[-1] == 0  # the first is the trial of the function
