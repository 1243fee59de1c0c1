"""The kernel in a real fit: its trial, its fallback, and the way of its results to the host."""

import threading
import types

import keras
import numpy as np
import pytest
from fitting import assert_exact
from keras import layers
from kernel.on_device import only_interpreted, torch
from reference import statistics

import keras_activations as ka
from keras_activations.backends import current
from keras_activations.backends.torch import export
from keras_activations.backends.torch.kernel import devices, launch
from keras_activations.summaries import cells

TOKENS = np.array([[1, 2, 3, 0], [4, 5, 0, 0]] * 2)


@pytest.fixture(autouse=True)
def fresh_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_ACTIVATIONS_IN_GRAPH", "1")
    monkeypatch.setattr(export, "KERNEL", kernel := devices.TritonKernel())
    monkeypatch.setattr(current.tensors, "kernel", kernel)


@pytest.fixture
def no_general_code(monkeypatch):
    monkeypatch.setattr(current.tensors, "reduce", None)
    monkeypatch.setattr(current.tensors, "count_nonfinite", None)


def fit_and_check(*callbacks):
    """Two steps, which leave the weights as they are."""
    keras.utils.set_random_seed(0)
    words = layers.Embedding(6, 5, mask_zero=True, name="words", dtype="mixed_bfloat16")
    model = keras.Sequential([keras.Input((4,), dtype="int32"), words])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    memory = ka.sinks.Memory()
    monitor = ka.ActivationMonitor(1, tensors=["output"], sinks=[memory], diagnose=False)
    y = np.zeros((4, 4, 5))
    model.fit(TOKENS, y, 2, verbose=0, shuffle=False, callbacks=[monitor, *callbacks])

    values = words.get_weights()[0][1:].astype("bfloat16").astype("float32")
    assert [record.step for record in memory.records] == [0, 1]
    for record in memory.records:
        assert_exact(record.histograms["words/output"], values)
        for name in ("max", "average", "l2_norm", "kurtosis"):
            logged = record.scalars[f"activations/{name}/words/output_0"]
            assert logged == pytest.approx(statistics(values)[name], rel=1e-5)


def test_a_fit_is_logged_by_the_kernel_after_one_trial(no_general_code, monkeypatch):
    trials, try_summary = [], devices._try_summary
    monkeypatch.setattr(devices, "_try_summary", lambda *v: trials.append(v) or try_summary(*v))
    fit_and_check()
    assert [dtype for _, dtype, *_ in trials] == [torch.bfloat16]


def test_diagnosis_gradients_and_units_need_no_general_code(no_general_code):
    dense = layers.Dense(3, "tanh", kernel_initializer="ones", name="dense")
    model, memory = keras.Sequential([keras.Input((2,)), dense]), ka.sinks.Memory()
    model.compile("sgd", "mse")
    monitor = ka.ActivationMonitor(tensors=["output", "output_grad"], units=True, sinks=[memory])
    x = np.float32([[0.1, 0.2], [-1, 0.25]])
    model.fit(x, np.zeros((2, 3)), verbose=0, callbacks=[monitor])
    [sizes] = [
        v for tag, v in memory.records[0].vectors.items() if "abs_max/dense/output_0" in tag
    ][:1]
    np.testing.assert_allclose(sizes, [np.tanh(0.75)] * 3, 1e-3)


def test_the_guard_counts_with_the_kernel(no_general_code):
    model = keras.Sequential([keras.Input((3,)), layers.Lambda(keras.ops.log, name="log")])
    with pytest.raises(ka.NonFiniteError, match=r"layer 'log' \(2 values\)"):
        model.predict(np.float32([[1, 0, -1]]), verbose=0, callbacks=[ka.NaNGuard()])


def wrong_counts(monkeypatch):
    own = launch.summarize

    def summarize(*arguments):
        reduced = own(*arguments)
        table = reduced.words[-cells.table_for("float32", arguments[-1].bins).length :]
        table.copy_(table.roll(1))
        return reduced

    monkeypatch.setattr(launch, "summarize", summarize)


def no_compiler(monkeypatch):
    monkeypatch.setattr(launch, "by_rows", {})


def no_triton(monkeypatch):
    monkeypatch.setattr(devices, "_launch", lambda: __import__("triton.is_missing"))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [(wrong_counts, "other counts"), (no_compiler, "KeyError"), (no_triton, "ModuleNotFound")],
)
def test_a_kernel_that_fails_gives_way_with_one_warning(spoil, reason, monkeypatch):
    spoil(monkeypatch)
    with pytest.warns(ka.ActivationWarning, match=f"Triton kernel.*{reason}") as caught:
        fit_and_check()
        fit_and_check()
    assert [each.category for each in caught].count(ka.ActivationWarning) == 1


@pytest.fixture
def waits(monkeypatch):
    """The host stands in for CUDA. Each wait is noted, with its thread and the copies before it."""
    waits, to = types.SimpleNamespace(threads=[], copies=0, until=lambda: True), torch.Tensor.to

    class Event:
        def __init__(self, blocking): ...

        def record(self, stream):
            self.copies, waits.copies = waits.copies, 0

        def query(self):
            return False

        def synchronize(self):
            is_main = threading.current_thread() is threading.main_thread()
            waits.threads.append((is_main, self.copies, waits.until()))

    def copying(x, *args, **options):
        waits.copies += args == ("cpu",) and options == {"non_blocking": True}
        return to(x, *args, **options)

    monkeypatch.setattr(export, "_accelerators", lambda sent: {torch.device("cuda", 0)})
    monkeypatch.setattr(torch.Tensor, "to", copying)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    return waits


@only_interpreted
def test_one_copy_a_step_is_awaited_in_the_background_while_the_next_begins(waits):
    began = threading.Event()
    waits.until = lambda: began.wait(30)
    signal = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: batch == 1 and began.set()
    )
    fit_and_check(signal)
    assert waits.threads == [(False, 1, True)] * 2


@only_interpreted
def test_the_guard_waits_once_a_step(waits):
    fit_and_check(ka.NaNGuard())
    assert waits.threads == [(True, 1, True)] * 2


@only_interpreted
def test_whole_tensors_are_fetched_before_the_next_step_can_change_them(waits):
    fit_and_check(ka.DataCallback("words"))
    assert waits.threads == []
