"""One consumer's place in a session: its layers, its requests, and what has gone wrong for it."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import TypeVar

import keras
import numpy as np

from keras_activations import errors
from keras_activations.capture.layer_tree import is_built, layer_tree
from keras_activations.capture.manifest import Reading
from keras_activations.capture.model_facts import model_facts
from keras_activations.capture.reducers import best_reducer
from keras_activations.capture.request import Failure, Request
from keras_activations.capture.selection import Selection
from keras_activations.diagnosis.observation import ModelFacts
from keras_activations.session.consumer import Action, Consumer, Layers, Run
from keras_activations.session.interval import Moment
from keras_activations.session.step import Step
from keras_activations.session.troubles import Troubles

Result = TypeVar("Result")


class Subscription:
    """It holds no layer, so a callback that an exception has left with one keeps no model alive."""

    def __init__(
        self, name: str, consumer: Consumer, selection: Selection, run: Run, model: keras.Model
    ) -> None:
        self.name, self.consumer, self.run = name, consumer, run
        self.reducer = best_reducer()
        self.troubles = Troubles(selection.is_explicit)
        self.has_answered_roll = False
        self.is_off = False  # another process lacks this callback, or set it up otherwise
        self._selection = selection
        self._layers: Layers | None = None
        self._layer_count = 0
        self._may_grow = False
        self._requests: dict[str, Request] = {}
        if is_built(model):
            self._choose_layers(model)

    @property
    def can_wait(self) -> bool:
        return self.consumer.can_wait and not self._may_grow

    def is_due(self, moment: Moment) -> bool:
        return not self.is_off and self.consumer.is_due(moment)

    def request(self, phase: str) -> Request | None:
        """None while the model has yet to be built."""
        if phase not in self._requests and self._layers is not None:
            self._requests[phase] = self.consumer.request(phase, self._layers)
        return self._requests.get(phase)

    def prepare(self, step: Step) -> tuple[Request, dict[Failure, str]]:
        """What to capture in a due step, and what has failed so far."""
        if self._layers is None:
            step.build_model()
            self._may_grow = not is_built(step.model)
            self._choose_layers(step.model)
        try:
            request = self.consumer.before(step, self.request(step.moment.phase) or Request())
        except Exception as error:
            return Request(), {Failure(): errors.describe(error)}
        return request.without(self.troubles.given_up), {}

    def receive(
        self, step: Step, request: Request, failures: Mapping[Failure, str], reading: Reading
    ) -> Action | None:
        """`request` and `failures` are as the step was started."""
        notes, moment = reading.notes, step.moment
        failures = {
            **{f: why for f, why in notes.failures.items() if request.suffers(f)},
            **failures,
        }
        self.run.scales_loss |= notes.scales_loss
        whole, kept = self._requests.get(moment.phase, request), request.without(failures)
        left = whole.without({*failures, *self.troubles.given_up})
        lost = frozenset(() if left is whole else whole.wants.keys() - left.wants.keys())
        try:
            action = self.consumer.receive(step, reading.share_of(kept, lost))
        except Exception as error:
            action, failures = None, {Failure(): errors.describe(error)}
        if failures and not self.consumer.may_skip_steps:
            reason = next(iter(failures.values()))
            raise RuntimeError(f"{self.name} could not look inside the model ({reason}).")
        self.troubles.count(moment, request, failures)
        self.troubles.note(notes, kept, moment.phase, step.shows_whole_model)
        if self._may_grow:
            self._look_for_new_layers(step)
        return action

    def receive_loss(self, step: Step, read: Callable[[], np.ndarray | None]) -> Action | None:
        """The consumer has held the step back for this, so it goes on even without a loss."""
        loss = self.safely("take the loss", lambda _: read())
        return self.safely("finish a step", lambda consumer: consumer.receive_loss(step, loss))

    def safely(self, what: str, work: Callable[[Consumer], Result]) -> Result | None:
        """For the consumer's work outside a step."""
        try:
            return work(self.consumer)
        except Exception as error:
            self.troubles.say(what, f"could not {what} ({errors.describe(error)}).")
            return None

    def new_warnings(self) -> list[str]:
        for topic, message in list(self.consumer.warnings.items()):
            self.troubles.say(topic, message)
        return self.troubles.take()

    def _choose_layers(self, model: keras.Model) -> None:
        tree = [] if self._selection.is_empty else layer_tree(model)
        chosen = self._selection.resolve(tree)
        owners = self._selection.weight_owners(chosen, tree)
        facts = functools.cache(functools.partial(_facts, weakref.ref(model)))
        self._layers = Layers([n.path for n in chosen], [n.path for n in owners], facts)
        self._layer_count, self._requests = len(tree), {}

    def _look_for_new_layers(self, step: Step) -> None:
        self._may_grow, known = False, self._layer_count
        self._choose_layers(step.model)
        if self._layer_count > known:
            self.troubles.say(
                "late layers",
                f"some layers were made during step {step.moment.step}, and are watched from the "
                "next due step on. Build the model before training to see them at once.",
            )


def _facts(model: "weakref.ref[keras.Model]") -> ModelFacts:
    return model_facts(model())
