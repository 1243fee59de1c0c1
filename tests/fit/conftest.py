"""These tests run once for each backend, chosen by KERAS_BACKEND."""

import functools
import os

import keras
import pytest

# How the step is run, and where it is summarized.
WAYS = {
    "eager": ({"run_eagerly": True}, False),
    "graph": ({"jit_compile": False}, False),
    "xla": ({"jit_compile": True}, False),
    "eager-in-step": ({"run_eagerly": True}, True),
    "graph-in-step": ({"jit_compile": False}, True),
    "xla-in-step": ({"jit_compile": True}, True),
}


def _compile_options(request, monkeypatch):
    options, in_step = WAYS[request.param]
    # Tracing takes `torch.compile` seconds for each function, so only marked tests use it.
    if keras.backend.backend() == "torch" and not (
        "torch_compile" in request.keywords or os.environ.get("TORCH_COMPILE_ALL")
    ):
        options = {**options, "jit_compile": False}
    monkeypatch.setenv("KERAS_ACTIVATIONS_IN_GRAPH", str(int(in_step)))
    return options


@pytest.fixture(params=["graph", "xla-in-step"])
def way(request, monkeypatch):
    """Options for `compile`: as on a CPU, and as on an accelerator."""
    return _compile_options(request, monkeypatch)


@pytest.fixture(params=WAYS)
def every_way(request, monkeypatch):
    return _compile_options(request, monkeypatch)


@pytest.fixture(autouse=True)
def fresh_start(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    if keras.backend.backend() == "torch" and "inductor" not in request.keywords:
        import torch

        # Our code meets the tracer. Generating C++ behind it would add 20 s to each test.
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
