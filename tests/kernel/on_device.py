"""These tests run on CUDA, or without it under Triton's interpreter: see `make test-kernel`."""

import os

import pytest

from keras_activations.summaries.words import Words

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
torch = pytest.importorskip("torch")
pytest.importorskip("triton")
if os.environ.get("KERAS_BACKEND") != "torch" or not (IS_INTERPRETED or torch.cuda.is_available()):
    pytest.skip(
        "needs KERAS_BACKEND=torch, and CUDA or TRITON_INTERPRET=1", allow_module_level=True
    )

DEVICE = "cpu" if IS_INTERPRETED else "cuda"
only_interpreted = pytest.mark.skipif(not IS_INTERPRETED, reason="looks into the interpreter")


def read(reduced):
    words = reduced.words.cpu().numpy()
    result = reduced.read(own := Words(words))
    own.finish()
    assert own.at == len(words)
    return result
