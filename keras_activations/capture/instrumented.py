"""The second step function, which runs the real step and shows what happened in it."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from keras_activations import errors
from keras_activations.backends import current
from keras_activations.backends.protocol import Fetch, Port, StepCall
from keras_activations.capture import manifest
from keras_activations.capture.journal import Journal
from keras_activations.capture.plan import Plan
from keras_activations.capture.recorder import Recorder
from keras_activations.capture.request import Captured, Request, combine
from keras_activations.capture.wrappers import Audience, make_patches
from keras_activations.patching import patched

_CACHE_ATTRIBUTE = "_keras_activations_steps"
_CACHE_SIZE = 16
# Exports that wait take memory beside the next step's.
_MOST_WAITING_BYTES = 32 << 20


class Reading(NamedTuple):
    read: Callable[[], Captured | str]  # what the step showed, or why it showed nothing
    can_wait: bool = False

    @classmethod
    def failed(cls, reason: str) -> "Reading":
        return cls(lambda: reason)


class InstrumentedStep:
    def __init__(self, call: StepCall, requests: frozenset[Request], on_host: bool) -> None:
        self._plan = Plan(call.model, call.mode, combine(requests), on_host)
        self._audience = Audience()
        self._patches = make_patches(call.model, self._plan, self._audience)
        self._step = current.SecondStep(call, self._record, "output_grad" in self._plan.kinds)
        self._failure: str | None = None

    def run(self, call: StepCall, plain: Callable[..., Any], batch: Any) -> Reading:
        """Run the batch, one way or another. An asynchronous backend may still be at it."""
        if self._failure is not None:
            call.run_plain(plain, batch)
            return Reading.failed(self._failure)
        try:
            with patched(self._patches):
                fetch = self._step.run(call, batch)
        except Exception as error:
            if not self._step.can_retry(call, error):
                raise
            failure = errors.describe(error)
        else:
            return self._reading(fetch)
        # If this raises too, the fault is the user's, and reads as it would without us.
        call.run_plain(plain, batch)
        self._failure = failure
        return Reading.failed(failure)

    def _reading(self, fetch: Fetch) -> Reading:
        try:
            size = self._step.set_aside(fetch)
        except Exception as error:
            return Reading.failed(errors.describe(error))
        can_wait = size is not None and size <= _MOST_WAITING_BYTES
        return Reading(functools.partial(self._read, fetch), can_wait)

    def _read(self, fetch: Fetch) -> Captured | str:
        try:
            return self._failure or replace(manifest.read(fetch()), caveat=self._step.caveat)
        except Exception as error:
            return errors.describe(error)

    def _record(self, port: Port, run_step: Callable[[], Any], data: Any) -> tuple[Any, Any]:
        recorder = Recorder(self._plan, port)
        journal = Journal(self._plan) if port.needs_journal else None
        recorder.begin(data)
        audience = self._audience
        try:
            port.step_frame = sys._getframe()
            audience.observer, audience.port = journal or recorder, port
            result = run_step()
        finally:
            audience.observer = audience.port = port.step_frame = None
        if journal is not None:
            journal.replay(recorder)
        finished = recorder.finish(result)
        if recorder.failure is not None:
            self._failure = errors.describe(recorder.failure)
        return result, finished


def instrumented_step(
    call: StepCall, plain: Callable[..., Any], requests: frozenset[Request], on_host: bool
) -> InstrumentedStep:
    """Cached on Keras' own function, so that both end at a recompile or with the model."""
    owner = getattr(plain, "__func__", plain)
    cache = getattr(owner, _CACHE_ATTRIBUTE, None)
    if cache is None:
        cache = {}
        with contextlib.suppress(AttributeError):
            setattr(owner, _CACHE_ATTRIBUTE, cache)
    key = (id(call.model), requests, on_host)
    step = cache.pop(key, None) or InstrumentedStep(call, requests, on_host)
    cache[key] = step
    if len(cache) > _CACHE_SIZE:
        del cache[next(iter(cache))]
    return step
