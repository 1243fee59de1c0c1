"""Whether a callback may run, given its counterparts in the other processes.

Going on without agreement would hang the processes, or log a part of the batch as the whole.
"""

import keras

from keras_activations.backends.protocol import Processes, Terms
from keras_activations.capture.layer_tree import layer_tree
from keras_activations.capture.request import Request, fingerprint

WHAT_IS_DUE = "which steps are due (`interval`, or the step count)"
WHAT_IS_WATCHED = "what is watched (layers, their names, tensors or statistics)"


def program_terms(model: keras.Model, request: Request) -> Terms:
    """For processes that must all run one program, in which layers' names play no part."""
    places = {node.path: str(at) for at, node in enumerate(layer_tree(model))}
    return {WHAT_IS_WATCHED: fingerprint(request, places)}


def objection(processes: Processes, callback: str, phase: str, terms: Terms) -> str | None:
    """Why the callback must stay off. It is the same in every process."""
    absent, differing = processes.call_roll(f"{callback}/{phase}", terms)
    if absent:
        return (
            f"processes {list(absent)} did not start this callback in time, so it stays off in "
            f"phase {phase!r}. Pass the same callbacks in every process (only one writes), and "
            "start the job anew."
        )
    if differing:
        return (
            f"the processes differ in {' and in '.join(differing)}, so this callback stays off in "
            f"phase {phase!r}. Pass the same arguments in every process."
        )
    return None
