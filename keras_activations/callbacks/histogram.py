"""`ActivationHistogramCallback`."""

from collections.abc import Iterable, Sequence

from keras_activations.callbacks.base import Run
from keras_activations.callbacks.logger import Output, SummaryLogger
from keras_activations.capture.layer_tree import Node
from keras_activations.capture.selection import Selection, Selectors
from keras_activations.sinks import Sink
from keras_activations.sinks.folders import LogDir
from keras_activations.summaries.needs import Needs


class ActivationHistogramCallback(SummaryLogger):
    """Use this to watch each layer's output distribution in TensorBoard, and nothing else.

    Args:
        layers: Which layers to watch: a layer, a path, a glob, a layer class, a predicate, or a
            list of these. None is every layer at every depth.
        log_dir: Event files go to `<log_dir>/activations/<phase>`.
        interval: How often to log in training: 25 or "25ba" (batches), or "2ep" (epochs).
        exclude: Layers to leave out, in the forms that `layers` takes.
        bins: The most buckets that a histogram has.
        eval_batches: How many batches of a validation, test or predict pass are pooled into one
            point. 0 is none, None is all.
        sinks: Where to write instead of TensorBoard under `log_dir`.
        initial_step: The number of the first step, where the model does not know it.
    """

    def __init__(
        self,
        layers: Selectors = None,
        *,
        log_dir: LogDir = "logs",
        interval: int | str = 1,
        exclude: Selectors = (),
        bins: int = 64,
        eval_batches: int | None = 1,
        sinks: Iterable[Sink] | None = None,
        initial_step: int | None = None,
    ) -> None:
        selection = Selection(layers, exclude)
        super().__init__(selection, log_dir, interval, bins, eval_batches, sinks, initial_step)

    def _outputs(
        self, run: Run, chosen: Sequence[Node], tree: Sequence[Node]
    ) -> dict[tuple[str, str], Output]:
        output = Output(Needs(bins=self._bins), histogram=True)
        return {(node.path, "output"): output for node in chosen}
