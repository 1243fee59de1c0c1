"""JAX keeps its trace of a function that outlives the call, with the weights as constants."""

import weakref

import keras
import numpy as np
import pytest
from fitting import (
    BACKEND,
    Holder,
    affine,
    assert_describes,
    assert_same_weights,
    fit,
    logged,
    mlp,
    normal,
    our_warnings,
    sizes,
    still,
)
from keras import layers

import keras_activations as ka

if BACKEND != "jax":
    pytest.skip("applies to jax only", allow_module_level=True)
jax = pytest.importorskip("jax")

X, Y = normal(7, 2, 4), normal(7, 1)
TANH = layers.Activation("tanh")
TRANSFORMS = {
    "remat": keras.remat,
    "jit": jax.jit,
    "cond": lambda f: lambda x: jax.lax.cond(x.sum() < 1e9, f, f, x),
}


def model_with(transform, kept=None):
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
    assert "'kept' are missing" in warning and "do not train" in warning
    assert counts == [None, 4, None]


def test_so_is_one_beside_a_function_that_is_traced_anew():
    def make():
        return model_with(lambda kept: lambda x: keras.remat(kept)(jax.jit(lambda h: TANH(h))(x)))

    counts, [warning] = trained_both_ways(make, 3)
    assert counts == [None, None] and "'kept' are missing" in warning


def test_so_is_one_in_evaluate():
    callback = ka.ActivationHistogramCallback(sinks=[ka.sinks.Memory()])
    with pytest.warns(ka.ActivationWarning, match="'kept' are missing"):
        model_with(keras.remat).evaluate(X, Y, verbose=0, callbacks=[callback])


def test_a_layer_for_inference_alone_gives_no_warning():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.last = layers.Dense(1, name="dense"), layers.Activation("sigmoid")

        def call(self, x, training=False):
            return self.dense(x) if training else self.last(self.dense(x))

    with our_warnings() as warned:
        [record] = logged(still(Model()), X[:, 0], Y)
    assert list(sizes(record)) == ["dense/output"] and not warned


def test_nothing_of_ours_stays_in_a_helper():
    model = model_with(jax.jit, layers.Activation("tanh", name="kept"))
    with pytest.warns(ka.ActivationWarning, match="'kept' are missing"):
        records = logged(model, X, Y, fit_options={"batch_size": 4})
    assert sizes(records[1])["kept/output"] == 12  # of the short batch, which we have traced
    assert "callback" not in str(jax.make_jaxpr(jax.jit(model.kept))(X[:3, 0]))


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
    from keras_activations.backends.jax import private

    private._part_of_the_key.cache_clear()  # only its first use could cause that
    traces = []
    function = jax.jit(lambda x: traces.append(x))
    function(1.0)
    with pytest.warns(ka.ActivationWarning, match="'kept' are missing"):  # found by a new trace
        logged(model_with(keras.remat), X, Y)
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
