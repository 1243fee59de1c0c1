"""Several threads that use one model, as those of a web server do."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from fitting import assert_unwrapped, mlp, mlp_values, normal, only_on, our_warnings

import keras_activations as ka

BATCHES = 12


def at_once(work, model):
    """`work(x, hidden, head)` on three threads, each with its own rows and their true values."""
    start, weights = threading.Barrier(3), model.get_weights()

    def run(seed):
        x = normal(4 * BATCHES, 4, seed=seed)
        start.wait()
        work(x, *mlp_values(weights, x))

    with our_warnings() as messages, ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    assert not messages
    assert_unwrapped(model)
    x = normal(3, 4)
    assert_close(model.predict(x, verbose=0), mlp_values(weights, x)[1])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_each_thread_gets_the_activations_of_its_own_rows():
    model = mlp()

    def work(x, hidden, _):
        assert_close(ka.get_activations(model, x, batch_size=4)["hidden"], hidden)

    at_once(work, model)


def test_each_thread_inspects_and_compares_its_own_rows():
    model, other = mlp(), mlp()
    other.set_weights(model.get_weights())

    def work(x, hidden, _):
        histogram = ka.inspect(model, x, batch_size=4).histograms["hidden/output"]
        assert histogram.counts.sum() == hidden.size
        assert_close(histogram.edges[-1], hidden.max())
        assert ka.compare(model, other, x, batch_size=4).first is None

    at_once(work, model)


def test_a_dataset_may_get_activations_itself_on_its_workers_threads():
    model, x = mlp(), normal(8, 4)
    head = keras.Sequential([keras.Input((5,)), keras.layers.Identity(name="same")])

    class Features(keras.utils.PyDataset):
        num_batches = 2

        def __getitem__(self, at):
            return (ka.get_activations(model, x[4 * at : 4 * at + 4])["hidden"],)

    found = ka.get_activations(head, Features(workers=2))
    assert_close(found["same"], mlp_values(model.get_weights(), x)[0])


# On JAX, Keras' own `predict` fails on a second thread.
@only_on("tensorflow", "torch")
def test_each_threads_callback_gets_every_batch_of_its_own():
    model = mlp()
    model.predict(normal(4, 4), verbose=0, callbacks=[ka.DataCallback("hidden")])

    def work(x, hidden, head):
        batches = []
        callbacks = [ka.DataCallback("hidden", on_data=batches.append), GivesWay()]
        assert_close(model.predict(x, 4, verbose=0, callbacks=callbacks), head)
        assert_close(np.concatenate([batch.outputs["hidden"] for batch in batches]), hidden)

    at_once(work, model)


class GivesWay(keras.callbacks.Callback):
    def on_predict_batch_begin(self, batch, logs=None):
        threading.Event().wait(0.001)


@only_on("tensorflow", "torch")
@pytest.mark.parametrize("tensor", ["output", "output_grad"])
def test_a_prediction_in_the_middle_of_get_activations_leaves_both_right(tensor):
    x, predictions, own_thread = normal(8, 4), [], threading.get_ident()

    class Interrupted(keras.layers.Identity):
        def call(self, inputs):
            if is_armed and threading.get_ident() == own_thread:
                with ThreadPoolExecutor(1) as pool:
                    predictions.append(pool.submit(model.predict, x[:3], verbose=0).result())
            return inputs + 0

    is_armed, inner = False, mlp()
    model = keras.Sequential([keras.Input((4,)), inner, Interrupted(name="last")])
    is_armed, head = True, mlp_values(inner.get_weights(), x)[1]
    objective = (lambda y: y * y / 2) if tensor == "output_grad" else None  # whose gradient is y
    found = ka.get_activations(model, x, "last", batch_size=4, tensor=tensor, objective=objective)
    assert_close(found["last"], head)
    assert_close(predictions, [head[:3]] * 2)


def test_a_model_that_ignores_force_keeps_its_own_step_function():
    class Stubborn(keras.Sequential):
        def make_predict_function(self, force=False):
            return super().make_predict_function()

    model, x = Stubborn([keras.Input((4,)), *mlp().layers]), normal(4, 4)
    model.predict(x, verbose=0)
    function, (hidden, head) = model.predict_function, mlp_values(model.get_weights(), x)
    assert_close(ka.get_activations(model, x)["hidden"], hidden)
    assert model.predict_function is function
    assert_close(model.predict(x, verbose=0), head)
