"""`DataCallback`."""

from collections.abc import Iterable, Sequence

from keras_activations.backends.current import tensors
from keras_activations.backends.protocol import Terms
from keras_activations.callbacks.base import Run
from keras_activations.callbacks.batch_delivery import BatchDelivery, OnData
from keras_activations.callbacks.roll_call import WHAT_IS_DUE
from keras_activations.callbacks.watcher import Watcher
from keras_activations.capture.interval import Moment, parse_interval
from keras_activations.capture.layer_tree import Node
from keras_activations.capture.request import BATCH, Captured, Request, Want
from keras_activations.capture.selection import Selection, Selectors
from keras_activations.capture.stand_in import Step
from keras_activations.capture.structure import batch_fields
from keras_activations.records import Batch


class DataCallback(BatchDelivery, Watcher):
    """Use this to see in Python what a step saw: its data, predictions and layer values.

    Args:
        layers: The layers whose inputs and outputs to include: a layer, a path, a glob, a layer
            class, a predicate, or a list of these. None is every layer.
        on_data: Called with each due `Batch`. You can override the method instead.
        interval: 25 or "25ba" (batches), or "2ep" (epochs). Outside training, batches are
            counted from 0 in each pass.
        phases: Any of "train", "validation", "test" and "predict". None is the phase of the call
            that gets the callback.
        initial_step: The number of the first step, where the model does not know it.

    Attributes:
        batch: The latest `Batch`.
    """

    def __init__(
        self,
        layers: Selectors = (),
        *,
        on_data: OnData | None = None,
        interval: int | str = 1,
        phases: str | Iterable[str] | None = None,
        initial_step: int | None = None,
    ) -> None:
        super().__init__(Selection(layers), initial_step)
        self._set_up_delivery(on_data, phases)
        self._interval = parse_interval(interval)

    def _is_due(self, moment: Moment) -> bool:
        return self._wants_phase(moment.phase) and self._interval.is_due(moment)

    def _terms(self, run: Run, first: Moment) -> Terms:
        phases = [run.phase, "validation"] if run.phase == "train" else [run.phase]
        wanted = [phase for phase in phases if self._wants_phase(phase)]
        return {WHAT_IS_DUE: self._interval.schedule_from(first), "`phases`": str(wanted)}

    def _request(self, run: Run, chosen: Sequence[Node], tree: Sequence[Node]) -> Request:
        want = Want(values=True, explicit=self._selection.is_explicit)
        of_layers = [(node.path, kind, want) for node in chosen for kind in ("input", "output")]
        return frozenset([(BATCH, BATCH, want), *of_layers])

    def _before_step(self, run: Run, step: Step) -> None:
        if tensors.can_change_in_place:
            run.state = batch_fields(step.batch)

    def _while_step_runs(self, run: Run, step: Step) -> None:
        if not tensors.can_change_in_place:
            run.state = batch_fields(step.batch)

    def _receive(self, run: Run, step: Step, captured: Captured) -> None:
        fields, run.state = run.state, None
        layers: dict[str, dict[str, object]] = {"input": {}, "output": {}}
        for series, value in captured.values.items():
            if series.layer == BATCH:
                fields["y_true" if series.kind == "y" else series.kind] = value
            elif series.layer in run.subscription.paths:
                layers[series.kind][series.path] = value
        batch = Batch(*step.moment, **fields, inputs=layers["input"], outputs=layers["output"])
        with step.call.model_in_use():
            self._deliver(batch)
