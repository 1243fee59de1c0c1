"""Records as rows of a Weights & Biases run."""

import math
from typing import Any

import numpy as np

from keras_activations import errors, tags
from keras_activations.records import Histogram, Record
from keras_activations.sinks.clients import import_client, series_name
from keras_activations.sinks.repeats import RepeatFilter

STEP_KEY = f"{tags.SCALAR_PREFIX}/step"


class WandB:
    """Logs to `run`, or to the run that `wandb.init` has made current when training starts.

    W&B drops a point whose step lies behind the run's own counter, which every logger moves.
    So rows carry no W&B step, and the charts use `activations/step` as their x axis.
    """

    def __init__(self, run: Any = None) -> None:
        wandb = import_client("wandb")
        if run is not None and not (hasattr(run, "log") and hasattr(run, "define_metric")):
            raise errors.bad_argument(
                "run", "a W&B run or None", run, "Pass what `wandb.init()` returned."
            )
        self.destination = ("wandb", id(run))
        self._histogram_type = wandb.Histogram
        self._chosen_run = run
        self._run: Any = None
        self._keys_with_axis: set[str] = set()
        self._repeats = RepeatFilter()

    def __repr__(self) -> str:
        return "WandB()"

    def open(self) -> None:
        wandb = import_client("wandb")
        run = wandb.run if self._chosen_run is None else self._chosen_run
        if run is None:
            raise RuntimeError(
                "The WandB sink needs a run, and none is active. Call `wandb.init()` before "
                "training, or pass one: `WandB(run)`."
            )
        run.define_metric(STEP_KEY, hidden=True)  # also refuses a run that has finished
        if run is not self._run:
            self._run, self._keys_with_axis = run, set()

    def write(self, record: Record) -> None:
        if self._run is None:
            self.open()
        record = self._repeats.new_part(record)
        values: dict[str, Any] = dict(record.scalars)
        for tag, histogram in record.histograms.items():
            buckets = _at_most(self._histogram_type.MAX_LENGTH, histogram)
            values[tag] = self._histogram_type(np_histogram=(buckets.counts, buckets.edges))
        for finding in record.findings:
            values[f"findings/{finding.kind}/{finding.path}"] = finding.message
        # W&B reads a star in a metric's name as a pattern.
        row = {
            series_name(record.phase, tag).replace("*", "\N{ASTERISK OPERATOR}"): value
            for tag, value in values.items()
        }
        # Key by key: a pattern such as `validation/*` would also take over the user's charts.
        for key in row:
            if key not in self._keys_with_axis:
                self._run.define_metric(key, step_metric=STEP_KEY)
                self._keys_with_axis.add(key)
        if row:
            self._run.log({**row, STEP_KEY: record.step})

    def flush(self) -> None:
        """W&B's own process uploads what it has been given."""


def _at_most(bins: int, histogram: Histogram) -> Histogram:
    """Joins neighbouring buckets, which keeps the counts exact."""
    edges, counts = np.asarray(histogram.edges), np.asarray(histogram.counts)
    starts = np.arange(0, len(counts), math.ceil(len(counts) / bins))
    return Histogram(np.append(edges[starts], edges[-1]), np.add.reduceat(counts, starts))
