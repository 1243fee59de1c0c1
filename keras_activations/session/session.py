"""The one place that runs due steps, orders their reading, and turns faults into warnings."""

import atexit
import collections
import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import keras
import numpy as np

from keras_activations import backlog, errors
from keras_activations.backends import current
from keras_activations.capture.capture import StepNotTaken, Unread
from keras_activations.capture.optimizers import scale_loss
from keras_activations.capture.request import Failure, Request
from keras_activations.session import roll_call
from keras_activations.session.clock import Clock
from keras_activations.session.consumer import Action, Run
from keras_activations.session.interval import Moment
from keras_activations.session.step import Step
from keras_activations.session.subscription import Subscription

LeftOut = Mapping[Subscription, Sequence[Failure]]
Deliver = Callable[[], list[Action | None]]


class Session:
    """All that our callbacks on one model share. It does not keep the model alive."""

    def __init__(self) -> None:
        self.clock = Clock()
        # Keras' loops on several threads share the layers' wrappers and the second functions.
        self.turn = threading.RLock()
        self._model_token = object()
        self._runs: weakref.WeakKeyDictionary[Run, object] = weakref.WeakKeyDictionary()
        self._backlog = backlog.Backlog()
        self._awaited_until = 0.0  # no later step can have ended before this time
        self._warnings: collections.deque[str] = collections.deque()

    def run(self, model: keras.Model, mode: str, key: object, optimizers: Sequence[object]) -> Run:
        """The same for every callback that passes the same object as `key`."""
        self.catch_up()
        for run, its_key in list(self._runs.items()):
            if its_key is key and run.mode == mode:
                return run
        run = Run(mode, current.Processes(model), self._model_token)
        run.knows_optimizer, run.scales_loss = bool(optimizers), scale_loss(optimizers)
        self._runs[run] = key
        return run

    def call_roll(self, model: keras.Model, subscription: Subscription, first: Moment) -> None:
        """Once a run, at its first batch: the consumer stays off unless all processes agree."""
        if not subscription.has_answered_roll:
            subscription.has_answered_roll = True
            if objection := roll_call.objection(model, subscription, first):
                subscription.is_off = True
                errors.warn(f"{subscription.name}: {objection}")

    def take(self, step: Step, due: Sequence[Subscription]) -> None:
        """Run the step, whatever fails on our side, and see that each consumer gets its share."""
        requests, failures = {}, {}
        for subscription in due:
            requests[subscription], failures[subscription] = subscription.prepare(step)
        try:
            unread = _run(step, requests, failures)
        except Exception:
            self._backlog.wait()
            with self._collecting_warnings(due):
                for each in due:
                    each.safely("explain a failed step", lambda consumer: consumer.abandon(step))
            raise
        step.wall_time = time.time()
        if step.moment.phase == "train":
            self.clock.reach(step.moment.step + 1)
        if not due:
            return

        def read_and_deliver() -> list[Action | None]:
            with self._collecting_warnings(due):
                if (reading := unread.read()).was_awaited:
                    self._awaited_until = time.time()
                step.wall_time = max(step.wall_time, self._awaited_until)
                return [each.receive(step, requests[each], failures[each], reading) for each in due]

        size = None if any(failures.values()) else unread.waiting_bytes
        if size is not None and size <= backlog.MOST_BYTES and _can_wait(due):
            step.let_go()
            self._deliver_later(read_and_deliver, due, size)
        else:
            self._deliver_now(read_and_deliver)

    def give_loss(
        self, step: Step, due: Sequence[Subscription], loss: Callable[[], np.ndarray | None]
    ) -> None:
        def deliver() -> list[Action | None]:
            with self._collecting_warnings(due):
                return [each.receive_loss(step, loss) for each in due]

        if self._backlog and _can_wait(due):
            self._deliver_later(deliver, due, 0)  # behind its step
        else:
            self._deliver_now(deliver)

    def end_epoch(self, subscriptions: Sequence[Subscription], logs: Mapping[str, float]) -> None:
        self._backlog.wait()
        with self._collecting_warnings(subscriptions):
            for each in subscriptions:
                each.safely("end an epoch", lambda c: c.end_epoch(self.clock.completed, logs))
        self.issue_warnings()

    def end(self, subscriptions: Sequence[Subscription], phase: str, ends_run: bool) -> None:
        self._backlog.wait()
        step = self.clock.completed
        with self._collecting_warnings(subscriptions):
            for each in subscriptions:
                if phase != "train" and not each.is_off:
                    each.safely("end a pass", lambda consumer: consumer.end_pass(phase, step))
                if ends_run:
                    each.safely("finish", lambda consumer: consumer.close())
        self.issue_warnings()

    def catch_up(self) -> None:
        self._backlog.wait()
        self.issue_warnings()

    def issue_warnings(self, issue: Callable[[str], None] = errors.warn) -> None:
        """On the training thread, where the user's filters can act on them."""
        while self._warnings:
            issue(self._warnings.popleft())

    def _deliver_now(self, deliver: Deliver) -> None:
        self._backlog.wait()
        self._act(deliver())

    def _deliver_later(self, deliver: Deliver, due: Sequence[Subscription], size: int) -> None:
        def in_background() -> None:
            try:
                deliver()
            except Exception as error:
                names = " and ".join(subscription.name for subscription in due)
                self._warnings.append(f"{names}: a step is not logged ({errors.describe(error)}).")

        self._backlog.add(in_background, size)

    @contextlib.contextmanager
    def _collecting_warnings(self, subscriptions: Iterable[Subscription]) -> Iterator[None]:
        """Callbacks that have the same thing to say share one warning."""
        with errors.warnings_sent_to(self._warnings.append):
            yield
        names: dict[str, dict[str, None]] = {}
        for subscription in subscriptions:
            for message in subscription.new_warnings():
                names.setdefault(message, {})[subscription.name] = None
        self._warnings += (f"{' and '.join(who)}: {message}" for message, who in names.items())

    def _act(self, actions: Sequence[Action | None]) -> None:
        """The step is done, so an action that raises must not keep the others from theirs."""
        with contextlib.ExitStack() as stack:
            for action in filter(None, reversed([*actions, self.issue_warnings])):
                stack.callback(action)


def _can_wait(due: Sequence[Subscription]) -> bool:
    return all(each.can_wait for each in due)


def _run(
    step: Step,
    requests: Mapping[Subscription, Request],
    failures: Mapping[Subscription, dict[Failure, str]],
) -> Unread:
    """Tries less and less, and adds to `failures` what had to be left out."""
    unread, reason, tried = Unread(), "", set()
    for left_out in _fallbacks(requests):
        remaining = [request.without(left_out.get(each, ())) for each, request in requests.items()]
        if not (remaining := [request for request in remaining if request.wants]):
            # If this raises too, the fault is the user's, and reads as it would without us.
            step.run_plain()
            break
        if (key := frozenset(request.key for request in remaining)) not in tried:
            tried.add(key)
            try:
                unread = step.run_captured(remaining, next(iter(requests)).reducer)
                break
            except StepNotTaken as error:
                reason = reason or str(error)
    for subscription, lost in left_out.items():
        if requests[subscription].wants:
            failures[subscription].update(dict.fromkeys(lost, reason))
    return unread


def _fallbacks(requests: Mapping[Subscription, Request]) -> Iterator[LeftOut]:
    """What to leave out, from nothing to all, so that one consumer's fault spares the others."""
    yield {}
    all_needs = [needs for request in requests.values() for needs in request.wants.values()]
    functions = list(dict.fromkeys(function for needs in all_needs for function in needs.functions))
    for group in [*([function] for function in functions), functions]:
        yield {each: request.uses_of(group) for each, request in requests.items()}
    loggers = [each for each, r in requests.items() if any(w.form == "summary" for w in r.wants)]
    for subscriptions in [*([each] for each in requests), loggers, list(requests)]:
        yield dict.fromkeys(subscriptions, (Failure(),))


_sessions: weakref.WeakKeyDictionary[keras.Model, Session] = weakref.WeakKeyDictionary()


def session_of(model: keras.Model) -> Session:
    return _sessions.setdefault(model, Session())


@atexit.register
def _log_unissued_warnings() -> None:
    """Those of the last step of a `fit` that another callback has ended by raising."""
    for session in list(_sessions.values()):
        session.issue_warnings(logging.getLogger("keras_activations").warning)
