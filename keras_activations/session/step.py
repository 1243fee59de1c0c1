"""One batch's way through the model, as a driver offers it to the session."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_activations import errors
from keras_activations.backends.current import tensors
from keras_activations.backends.protocol import Restore, StepFunction
from keras_activations.capture.capture import Capture, StepNotTaken, Unread
from keras_activations.capture.model_facts import planned_heads, weight_samples
from keras_activations.capture.reducers import Reducer
from keras_activations.capture.request import BATCH_VALUES, Request
from keras_activations.diagnosis.observation import Head, WeightSample
from keras_activations.session.interval import Moment

Captures = dict[object, Capture]  # of one step function, the latest used last
_MOST_CAPTURES = 16


class Step(ABC):
    def __init__(self, moment: Moment, model: keras.Model, captures: Captures) -> None:
        self.moment, self.model, self._captures = moment, model, captures
        self.wall_time = 0.0
        # False while another step function may yet run the layers that this one leaves idle.
        self.shows_whole_model = True

    @abstractmethod
    def run_plain(self) -> None: ...

    def run_captured(self, requests: Sequence[Request], reducer: type[Reducer]) -> Unread:
        """Raises `StepNotTaken` if the step is still to be run."""
        key = id(self.model), frozenset(request.key for request in requests), reducer
        capture = self._captures.pop(key, None)
        if capture is None or capture.is_spoiled:
            try:
                capture = Capture(self._function(), Request.merged(requests), reducer)
            except Exception as error:
                raise StepNotTaken(errors.describe(error)) from error
        self._captures[key] = capture
        if len(self._captures) > _MOST_CAPTURES:
            del self._captures[next(iter(self._captures))]
        wants_batch = any(BATCH_VALUES in request.wants for request in requests)
        if wants_batch and tensors.can_change_in_place:
            self.batch  # noqa: B018
        unread = capture.run(*self._arguments(), self._keep)
        if wants_batch:
            self.batch  # noqa: B018  # copied while the device works
        return unread

    @cached_property
    def batch(self) -> dict[str, Any]:
        """The fields of `Batch` that the driver knows, in NumPy."""
        return {}

    @cached_property
    def rows(self) -> int:
        """Of the batch; 0 if that is not known."""
        return 0

    def let_go(self) -> None:  # noqa: B027
        """Of the batch and the model's state, since this step will wait to be read."""

    def targets(self) -> tuple[dict[str, np.ndarray], object]:
        """By their output's tensor name, and the sample weights."""
        return {}, None

    def weight_samples(self, is_first: bool) -> dict[str, WeightSample]:
        """Empty where the weights are not at hand. `is_first`: no step has been watched yet."""
        with self.model_in_use():
            return weight_samples(self.model)

    def planned_heads(self) -> dict[str, Head]:
        return planned_heads(self.model)

    def build_model(self) -> None:  # noqa: B027
        """Ahead of the step, where that can be done."""

    def model_in_use(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the model's variables can be read and assigned."""
        return contextlib.nullcontext()

    def save_state(self) -> Restore:
        """Copies everything that the step will change."""
        raise NotImplementedError("only `fit` holds the state")

    def stop(self) -> None:
        raise NotImplementedError("only Keras' own loops can be stopped")

    @abstractmethod
    def _function(self) -> StepFunction: ...

    @abstractmethod
    def _arguments(self) -> tuple[Sequence[object], Mapping[str, object]]: ...

    @abstractmethod
    def _keep(self, result: object) -> None: ...
