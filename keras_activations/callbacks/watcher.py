"""The base of the callbacks that look inside the step."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

import keras

from keras_activations import backlog, errors
from keras_activations.backends import current
from keras_activations.backends.protocol import Terms
from keras_activations.callbacks import roll_call
from keras_activations.callbacks.base import PhasedCallback, Run
from keras_activations.capture import stand_in
from keras_activations.capture.interval import Moment
from keras_activations.capture.layer_tree import Node, layer_tree
from keras_activations.capture.plan import summarizes_on_host
from keras_activations.capture.request import Captured, Request
from keras_activations.capture.selection import Selection
from keras_activations.capture.stand_in import Step


class Watcher(PhasedCallback):
    """Subclasses say which steps are due and what they want, and receive what was captured."""

    def __init__(self, selection: Selection, initial_step: int | None) -> None:
        super().__init__(initial_step)
        self._selection = selection
        self._told_of: set[object] = set()
        self._jobs: collections.deque[backlog.Job] = collections.deque()

    def __getstate__(self) -> dict[str, Any]:
        self._await_jobs()
        return {**super().__getstate__(), "_jobs": collections.deque()}

    def _await_jobs(self) -> None:
        for job in list(self._jobs):
            job.wait()

    def _finish_jobs(self, only_done: bool = False) -> None:
        while self._jobs and (self._jobs[0].is_done or not only_done):
            self._jobs[0].wait()
            self._jobs.popleft().issue_warnings()

    def _is_due(self, moment: Moment) -> bool:
        raise NotImplementedError

    def _request(self, run: Run, chosen: Sequence[Node], tree: Sequence[Node]) -> Request:
        raise NotImplementedError

    def _before_step(self, run: Run, step: Step) -> None: ...

    def _while_step_runs(self, run: Run, step: Step) -> None: ...

    def _receive(self, run: Run, step: Step, captured: Captured) -> None:
        raise NotImplementedError

    def _gathers(self, run: Run) -> bool:
        """Whether it trades with its counterparts in other processes."""
        return False

    def _terms(self, run: Run, first: Moment) -> Terms:
        """What its counterparts in other processes must have in common with it."""
        return {}

    def _can_wait(self, run: Run) -> bool:
        """Whether `_receive` leaves the model, the user's code and other processes alone."""
        return False

    def _warn_once(self, topic: object, message: str) -> None:
        if topic not in self._told_of:
            self._told_of.add(topic)
            errors.warn(f"{type(self).__name__}: {message}")

    def _begin(self, run: Run) -> None:
        stand_in.clear_away(self._model, run.mode)
        self._finish_jobs()
        if run.phase != "validation":
            self._told_of = set()
        run.subscription = _Subscription(self, run)
        if run.phase == "validation":
            run.is_off = self._runs["train"].is_off
        elif run.phase != "train":
            self._call_roll(run, run.moment(0))

    def _call_roll(self, run: Run, first: Moment) -> None:
        run.has_called_roll = True
        processes = current.Processes(self._model)
        if processes.count == 1 or not (self._gathers(run) or processes.share_tensors):
            return
        terms = self._terms(run, first)
        if processes.share_tensors and (request := run.subscription.request) is not None:
            terms |= roll_call.program_terms(self._model, request)
        if objection := roll_call.objection(processes, type(self).__name__, run.phase, terms):
            run.is_off = True
            self._warn_once("roll call", objection)

    def _before_batch(self, run: Run, index: int) -> None:
        # Not in `_begin`: until now, a backup or another callback may have set the step count.
        if run.phase == "train" and not run.has_called_roll:
            self._call_roll(run, run.moment(index))
        if run.is_off:
            return
        self._finish_jobs(only_done=True)
        model, subscription = self._model, run.subscription
        size = model.steps_per_execution
        must_count = size > 1 and run.mode == "train"
        if must_count or any(self._is_due(run.moment(index + at)) for at in range(size)):
            subscription.await_step()
            stand_in.subscribe(model, run.mode, index, subscription)

    def _end_epoch(self, run: Run) -> None:
        run.subscription.awaited = False  # the last batch to begin may find the data used up
        self._finish_jobs()

    def _end(self, run: Run) -> None:
        stand_in.clear_away(self._model, run.mode)
        self._finish_jobs()


class _Subscription:
    """One watcher's part in the steps of one run."""

    def __init__(self, watcher: Watcher, run: Run) -> None:
        self._watcher, self._run = watcher, run
        self.on_host = summarizes_on_host()
        self.awaited = False
        self.request: Request | None = None
        self.paths: set[str] = set()
        self._layer_count = 0
        self._may_grow = False
        if _is_built(watcher._model):
            self._resolve()

    def await_step(self) -> None:
        if self.awaited:
            self._watcher._warn_once(
                "no step",
                "a batch went by without Keras' step function being called, so nothing was "
                "captured. Train with `fit` or `train_on_batch`.",
            )
        self.awaited = True

    def moment(self, index: int) -> Moment:
        return self._run.moment(index)

    def is_due(self, moment: Moment) -> bool:
        self.awaited = False
        return self._watcher._is_due(moment)

    def before(self, step: Step) -> Request:
        if self.request is None:
            model = step.call.model
            # On TensorFlow, Keras leaves building to the first step. If this cannot be done
            # ahead, as for a model with no `call`, `after` picks up the late layers.
            if not _is_built(model):
                with contextlib.suppress(Exception):
                    x = keras.utils.unpack_x_y_sample_weight(step.batch)[0]
                    step.call.build(x)
            self._may_grow = not _is_built(model)
            self._resolve()
        self._watcher._before_step(self._run, step)
        assert self.request is not None
        return self.request

    def meanwhile(self, step: Step) -> None:
        self._watcher._await_jobs()  # in order, and never more than one step behind
        self._watcher._while_step_runs(self._run, step)

    @property
    def can_wait(self) -> bool:
        return self._watcher._can_wait(self._run) and not self._may_grow

    def expect(self, job: backlog.Job) -> None:
        self._watcher._jobs.append(job)

    def after(self, step: Step) -> None:
        watcher, captured = self._watcher, step.captured
        if isinstance(captured, str):
            watcher._warn_once(
                "failure",
                f"could not look inside {step.moment.phase} step {step.moment.step} ({captured}). "
                "Training goes on, without the layers' values for such steps.",
            )
            captured = Captured()
        watcher._receive(self._run, step, captured)
        if captured.caveat is not None:
            watcher._warn_once("caveat", captured.caveat)
        for path, reason in captured.missed.items():
            if path in self.paths:
                message = f"values of layer {path!r} are missing, because {reason}."
                watcher._warn_once(("missed", path), message)
        if self._may_grow:
            self._may_grow, known = False, self._layer_count
            self._resolve()
            if self._layer_count > known:
                watcher._warn_once(
                    "late layers",
                    f"some layers were made during step {step.moment.step}, and are watched from "
                    "the next due step on. Build the model before `fit` to see them at once.",
                )

    def _resolve(self) -> None:
        watcher = self._watcher
        tree = [] if watcher._selection.is_empty else layer_tree(watcher._model)
        self._layer_count = len(tree)
        self.request = watcher._request(self._run, watcher._selection.resolve(tree), tree)
        self.paths = {path for path, _, _ in self.request}


def _is_built(model: keras.Model) -> bool:
    return bool(model.built) and all(node.layer.built for node in layer_tree(model))
