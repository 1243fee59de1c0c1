"""The metric behind `MetricDataCallback`. This module must stay quick and safe to import."""

from collections.abc import Callable
from typing import Any

import keras

Receiver = Callable[[Any, Any], None]


@keras.saving.register_keras_serializable(package="keras_activations")
class BatchDataMetric(keras.metrics.Metric):
    """Shows `y_true` and `y_pred` to its callback. Loaded from a file it has none, and is idle."""

    def __init__(self, name: str = "batch_data", dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.receiver: Receiver | None = None

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        if self.receiver is not None:
            self.receiver(y_true, y_pred)

    def result(self) -> dict[str, Any]:
        return {}  # adds nothing to the logs
