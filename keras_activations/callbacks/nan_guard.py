"""`NaNGuard`."""

import io
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_activations import errors
from keras_activations.backends import current
from keras_activations.backends.protocol import Processes, Terms, scales_loss
from keras_activations.callbacks.base import Run
from keras_activations.callbacks.watcher import Watcher
from keras_activations.capture import structure
from keras_activations.capture.interval import Moment
from keras_activations.capture.layer_tree import Node, unique
from keras_activations.capture.request import INPUT, LOSS, Captured, Request, Series, Want
from keras_activations.capture.selection import Selection, Selectors
from keras_activations.capture.stand_in import Step
from keras_activations.diagnosis.diagnoser import position_of
from keras_activations.records import Finding
from keras_activations.sinks.folders import LogDir, as_folder

_ACTIONS = ("raise", "stop", "warn")
_FOLDER = "nan_guard"


@dataclass
class _Guarding:
    processes: Processes
    snapshot: Any = None
    fired: bool = False


class NaNGuard(Watcher):
    """Use this to learn where a NaN or an infinity first arises, and to keep that batch.

    Args:
        layers: Which layers to check: a layer, a path, a glob, a layer class, a predicate, or a
            list of these. None is every layer. The data and the loss are always checked.
        log_dir: The batch is saved in `<log_dir>/nan_guard`.
        exclude: Layers to leave out, such as one that masks logits with infinity.
        action: "raise" a `NonFiniteError`, "stop" training, or "warn" once and go on. After a
            mere stop, `ModelCheckpoint` can overwrite a good file with NaN weights.
        restore_weights: Put back the model's and the optimizer's state from before the faulty
            step. Costs a copy of both on every step.
        initial_step: The number of the first step, where the model does not know it.

    Attributes:
        finding: Once the guard has fired, the `Finding` that says where.
        batch_path: Once the guard has fired, the `.npz` file that holds the batch.
    """

    def __init__(
        self,
        layers: Selectors = None,
        *,
        log_dir: LogDir = "logs",
        exclude: Selectors = (),
        action: str = "raise",
        restore_weights: bool = False,
        initial_step: int | None = None,
    ) -> None:
        super().__init__(Selection(layers, exclude), initial_step)
        if action not in _ACTIONS:
            fix = 'The default is "raise".'
            raise errors.bad_argument("action", f"one of {list(_ACTIONS)}", action, fix)
        self._folder = as_folder(log_dir)
        self._action, self._restore_weights = action, restore_weights
        self.finding: Finding | None = None
        self.batch_path: str | None = None

    def _begin(self, run: Run) -> None:
        if run.phase != "validation":
            self._folder.check_writable()
            self.finding = self.batch_path = None
            run.state = _Guarding(current.Processes(self._model))
        super()._begin(run)

    def _is_due(self, moment: Moment) -> bool:
        return moment.phase != "validation"

    def _gathers(self, run: Run) -> bool:
        return run.phase == "train"  # elsewhere, processes may have different numbers of batches

    def _terms(self, run: Run, first: Moment) -> Terms:
        return {"`action`": self._action, "`restore_weights`": str(bool(self._restore_weights))}

    def _request(self, run: Run, chosen: Sequence[Node], tree: Sequence[Node]) -> Request:
        want = Want(nonfinite_count=True, explicit=self._selection.is_explicit)
        checks = [(INPUT, "data"), (LOSS, "loss"), *((node.path, "output") for node in chosen)]
        if run.phase == "train" and not scales_loss(self._model):
            owners = self._selection.weight_owners(chosen, tree)
            checks += [(node.path, "weight_grad") for node in owners]
        return frozenset((path, kind, want) for path, kind in checks)

    def _before_step(self, run: Run, step: Step) -> None:
        if self._restore_weights and run.phase == "train":
            run.state.snapshot = step.call.snapshot()

    def _receive(self, run: Run, step: Step, captured: Captured) -> None:
        guarding: _Guarding = run.state
        snapshot, guarding.snapshot = guarding.snapshot, None
        counts = captured.nonfinite_counts
        ours = {series: n for series, n in counts.items() if series.layer in run.subscription.paths}
        first = _first_fault(ours)
        everyone = guarding.processes.gather(first) if self._gathers(run) else [first]
        if not (faults := [fault for fault in everyone if fault is not None]):
            return
        if snapshot is not None:
            step.call.restore(snapshot)
        if guarding.fired:
            return
        guarding.fired = True
        _, series, count = min(faults)
        saved = self._save_batch(step, guarding.processes.index)
        message = _sentence(series, count, step.moment)
        self.finding = Finding("nonfinite", series.path, step.moment.step, float(count), message)
        message += f" {saved}" + " The weights are as before this step." * (snapshot is not None)
        if self._action == "raise":
            raise errors.NonFiniteError(message, self.finding)
        if self._action == "stop":
            step.stop()
        errors.warn(f"NaNGuard: {message}" + " Stopping." * (self._action == "stop"))

    def _save_batch(self, step: Step, process: int) -> str:
        """Returns a sentence on where it is. Failing to save must not hide the fault."""
        try:
            arrays: dict[str, Any] = {}
            for field, value in structure.batch_fields(step.batch).items():
                for keys, array in structure.keyed_leaves(value, (field,)):
                    if array is not None:
                        arrays[unique("/".join(keys), arrays)] = _without_pickle(array)
            content = io.BytesIO()
            np.savez(content, **arrays)
            name = f"{step.moment.phase}_step_{step.moment.step}_process_{process}"
            folder = self._folder / _FOLDER
            self.batch_path = folder.write_file(f"{name}_{time.time_ns()}.npz", content.getvalue())
        except Exception as error:
            return f"The batch could not be saved ({errors.describe(error)})."
        return f"The batch is saved in {self.batch_path}."


def _first_fault(counts: dict[Series, int]) -> tuple[tuple[int, float], Series, int] | None:
    """In execution order: data, outputs, loss, then gradients from the loss backwards."""
    if not any(counts.values()):
        return None
    position = {series.path: at for at, series in enumerate(counts) if series.kind == "output"}

    def order(series: Series) -> tuple[int, float]:
        stage = ("data", "output", "loss", "weight_grad").index(series.kind)
        at = position_of(series.path, position)
        return stage, -at if series.kind == "weight_grad" else at

    return min((order(series), series, count) for series, count in counts.items() if count)


def _sentence(series: Series, count: int, moment: Moment) -> str:
    layer = f"{series.name} of layer '{series.path}'"
    where, advice = {
        "data": ("the input data", "look for missing values in the saved batch"),
        "output": (layer, "try a lower learning rate, and check the layer's arithmetic"),
        "loss": ("the loss", "check the targets' range, and logarithms or divisions in the loss"),
        "weight_grad": (layer, "check the next layers for a root, power or logarithm at zero"),
    }[series.kind]
    when = f"step {moment.step}" if moment.phase == "train" else f"batch {moment.index}"
    values = "1 value" if count == 1 else f"{count} values"
    return f"NaN or infinity first arose in {where} ({values}) at {moment.phase} {when}: {advice}."


def _without_pickle(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "O":
        return array.astype(bytes)
    # NumPy's format has no name for bfloat16 or float8.
    return array.astype(np.float32) if array.dtype.kind == "V" else array
