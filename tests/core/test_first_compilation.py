"""Training never waits for Numba."""

import threading

import numba
import numpy as np
import pytest

import keras_activations as ka
from keras_activations.summaries import fast, host
from keras_activations.summaries.needs import Needs


@pytest.fixture
def loader(monkeypatch):
    loader = fast.Loader()
    monkeypatch.setattr(fast, "loader", lambda: loader)
    return loader


def test_the_general_code_serves_until_another_process_has_compiled(loader, monkeypatch):
    kernels, is_done, uncached = fast.compiled(), threading.Event(), numba.njit(lambda: 1)
    monkeypatch.setattr(fast, "compiled", lambda: (is_done.is_set() or uncached()) and kernels)
    monkeypatch.setattr(fast, "_compile_in_another_process", is_done.wait)
    values = np.random.default_rng(0).normal(size=(40, 8)).astype("float32")
    before = host.summarize(values, Needs(bins=64)).histogram(64)
    assert loader.kernels() is None and loader.is_usable and not uncached.signatures

    is_done.set()
    loader._compiler.join()
    assert loader.kernels() is kernels
    assert host.summarize(values, Needs(bins=64)).histogram(64) == before


def test_a_broken_numba_gives_one_warning(loader, monkeypatch):
    monkeypatch.setattr(fast, "compiled", lambda: 1 / 0)
    with pytest.warns(ka.ActivationWarning, match="Numba is installed but unusable") as caught:
        assert loader.kernels() is None and loader.kernels() is None
    assert len(caught) == 1 and not loader.is_usable
