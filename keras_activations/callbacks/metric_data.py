"""`MetricDataCallback`."""

import functools
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_activations import errors
from keras_activations.backends import current, keras_private
from keras_activations.backends.protocol import Cargo, Parcel
from keras_activations.callbacks.base import PhasedCallback, Run
from keras_activations.callbacks.batch_delivery import BatchDelivery, OnData
from keras_activations.callbacks.metric import BatchDataMetric
from keras_activations.capture.manifest import join_replicas
from keras_activations.capture.structure import take_apart
from keras_activations.records import Batch


class _Label(NamedTuple):
    output: str | None
    skeleton: Any


@dataclass
class _Progress:
    thread: threading.Thread
    next_index: int | None = None  # of the first batch not yet collected, while a step is running


class MetricDataCallback(BatchDelivery, PhasedCallback):
    """Use this to see `y_true` and `y_pred` with nothing patched: they come through a metric.

    ```python
    callback = ka.MetricDataCallback(on_data=print)
    model.compile("adam", "mse", metrics=[callback.metric])
    model.fit(x, y, callbacks=[callback])
    ```

    Args:
        on_data: Called with each `Batch`. You can override the method instead.
        phases: Any of "train", "validation" and "test". None is the phase of the call that gets
            the callback.
        initial_step: The number of the first step, where the model does not know it.

    Attributes:
        batch: The latest `Batch`.
    """

    def __init__(
        self,
        *,
        on_data: OnData | None = None,
        phases: str | Iterable[str] | None = None,
        initial_step: int | None = None,
    ) -> None:
        super().__init__(initial_step)
        self._set_up_delivery(on_data, phases)
        self._metrics: dict[str | None, BatchDataMetric] = {}
        self._channel = current.Channel()
        self._group_size = 1

    @property
    def metric(self) -> BatchDataMetric:
        """The metric to compile into a model with one output."""
        return self._metric(None)

    def metric_for(self, output: str) -> BatchDataMetric:
        """The metric for one of several outputs; `output` becomes its key in each batch."""
        if not isinstance(output, str):
            raise errors.bad_argument("output", "a string", output, "Use the output's name.")
        return self._metric(output)

    @property
    def y_true(self) -> Any:
        return self.batch and self.batch.y_true

    @property
    def y_pred(self) -> Any:
        return self.batch and self.batch.y_pred

    # Overridden, and empty, so that Keras calls them in order and on the training thread.
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.on_batch_end(batch, logs)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None: ...

    def _metric(self, output: str | None) -> BatchDataMetric:
        if output not in self._metrics:
            metric = self._metrics[output] = BatchDataMetric(f"batch_data_{len(self._metrics)}")
            metric.receiver = functools.partial(self._send, output)
        return self._metrics[output]

    def _begin(self, run: Run) -> None:
        if run.mode == "predict":
            raise ValueError(
                "Expected `MetricDataCallback` in `fit` or `evaluate`. Received: `predict`, which "
                "computes no metrics. Use `ka.DataCallback` there."
            )
        compiled = keras_private.compiled_metrics(self._model)
        if not any(metric is ours for metric in compiled for ours in self._metrics.values()):
            raise ValueError(
                "Expected the model to be compiled with this callback's metric. Received: a model "
                "without it. Call `model.compile(..., metrics=[callback.metric])`, or with several "
                'outputs `metrics={"a": [callback.metric_for("a")], ...}`.'
            )
        self._group_size = self._model.steps_per_execution
        run.state = _Progress(threading.current_thread())

    def _before_batch(self, run: Run, index: int) -> None:
        self._collect(run)
        # Open only for our own steps: another callback may evaluate the model in between.
        self._channel.expect(self._group_size * len(self._metrics))
        run.state.next_index = index

    def _after_batch(self, run: Run) -> None:
        # With `callbacks=callback`, not in a list, Keras calls this from a pool of threads.
        if threading.current_thread() is run.state.thread:
            self._collect(run)

    def _end_epoch(self, run: Run) -> None:
        self._collect(run)

    def _end(self, run: Run) -> None:
        self._collect(run)

    def _collect(self, run: Run) -> None:
        first, run.state.next_index = run.state.next_index, None
        if first is None:
            return
        replicas = self._channel.drain()
        self._channel.expect(0)
        batches = _by_batch(replicas)[: self._group_size]
        if run.phase == "train":
            run.clock.reach(run.moment(first).step + len(batches))
        for index, outputs in enumerate(batches if self._wants_phase(run.phase) else (), first):
            if outputs is None:
                errors.warn(
                    f"MetricDataCallback: batch {index} is missing, because it was larger than "
                    "XLA had room for. There is room from now on."
                )
                continue
            y_true, y_pred = outputs.get(None) or (
                {name: pair[at] for name, pair in outputs.items()} for at in (0, 1)
            )
            self.model  # noqa: B018  # on JAX this makes the weights readable, and safe from errors
            self._deliver(Batch(*run.moment(index), y_true=y_true, y_pred=y_pred))

    def _send(self, output: str | None, y_true: Any, y_pred: Any) -> None:
        if not keras_private.in_symbolic_scope():
            skeleton, arrays = take_apart((y_true, y_pred))
            self._channel.send(_Label(output, skeleton), arrays, Cargo.OWN_ROWS, self._group_size)


def _by_batch(replicas: list[list[Parcel]]) -> list[dict[str | None, Any] | None]:
    """For each batch, (y_true, y_pred) by output; None where it did not fit on its way out."""
    by_output: dict[str | None, list[list[tuple[Any, list[np.ndarray] | None]]]] = {}
    for parcels in replicas:
        seen: dict[str | None, int] = {}
        for label, arrays in parcels:
            at = seen[label.output] = seen.get(label.output, -1) + 1
            batches = by_output.setdefault(label.output, [])
            batches += [[]] * (at == len(batches))
            batches[at].append((label.skeleton, arrays))
    joined: list[dict[str | None, Any] | None] = []
    for parts_by_output in zip(*by_output.values(), strict=False):
        whole = all(arrays is not None for parts in parts_by_output for _, arrays in parts)
        pairs = zip(by_output, parts_by_output, strict=True)
        joined.append({name: join_replicas(parts) for name, parts in pairs} if whole else None)
    return joined
