"""The watched layers that a step has not called, and whether that is worth a warning."""

from collections.abc import Mapping

from keras_activations.backends.current import native
from keras_activations.backends.keras_private import was_called
from keras_activations.backends.protocol import Trace
from keras_activations.capture.layer_tree import Node, all_weights, is_built_in
from keras_activations.capture.manifest import Notes
from keras_activations.capture.request import Absence
from keras_activations.capture.taps import Taps

_IDLE = "it did not run as a layer: it is unused, or was fused away or compiled earlier"
_IN_KEPT_TRACE = (
    "JAX reuses an earlier trace of the function that calls it. Weights that such a function reads "
    "for itself do not train, so give `jax.checkpoint`, `keras.remat`, `jax.jit` and their like a "
    "new `lambda` in each call"
)


def note(taps: Taps, counts: Mapping[str, int], trace: Trace, notes: Notes) -> None:
    """`counts`: how often each path has been called."""
    idle = [node for node in taps.followed if not counts.get(node.path) and taps.of_call(node.path)]
    may_be_hidden = any(was_called(node.layer) and not _is_part(node) for node in idle)
    hidden = trace.layers_called() if may_be_hidden else set()
    for node in idle:
        for want in taps.of_call(node.path):
            is_guarded = want.form == "nonfinite_count"  # the next layers show its NaN
            if id(node.layer) in hidden and not _is_part(node):
                notes.absent.setdefault(want, Absence(_IN_KEPT_TRACE, is_routine=is_guarded))
            else:
                is_missed = not is_guarded and _must_run(node, taps.mode)
                notes.idle[want] = Absence(_IDLE, is_routine=bool(counts) and not is_missed)


def _is_part(node: Node) -> bool:
    """Keras' own layers skip their parts by design."""
    return node.parent is not None and is_built_in(node.parent.layer)


def _must_run(node: Node, mode: str) -> bool:
    """Not every layer runs in every phase."""
    computes = bool(all_weights(node.layer)) and not native.only_holds(node.layer)
    return mode == "train" and not _is_part(node) and computes
