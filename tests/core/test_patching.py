"""Patches of several threads overlap, and end in any order."""

import itertools
import types

import pytest

from keras_activations.patching import patched


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_the_latest_patch_that_is_left_holds_and_none_stays_behind(order):
    owner, left = types.SimpleNamespace(old="own"), [0, 1, 2]
    blocks = [patched([(owner, "old", at), (owner, "new", at)]) for at in left]
    for block in blocks:
        block.__enter__()
    for at in order:
        assert vars(owner) == {"old": left[-1], "new": left[-1]}
        blocks[at].__exit__(None, None, None)
        left.remove(at)
    assert vars(owner) == {"old": "own"}
