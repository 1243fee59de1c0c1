"""`ActivationMonitor`."""

import dataclasses
from collections.abc import Iterable, Sequence

from keras_activations import sinks as sink_types
from keras_activations.backends.protocol import scales_loss
from keras_activations.callbacks.base import Run
from keras_activations.callbacks.logger import Output, Summaries, SummaryLogger
from keras_activations.callbacks.stat_arguments import Stats, parse_stats, parse_tensors
from keras_activations.capture.layer_facts import layer_facts
from keras_activations.capture.layer_tree import Node, activation_of
from keras_activations.capture.selection import Selection, Selectors
from keras_activations.diagnosis.diagnoser import Diagnoser, needs_for
from keras_activations.diagnosis.observation import LayerFacts, Observation
from keras_activations.errors import bad_argument
from keras_activations.records import Finding, Record
from keras_activations.sinks import Sink
from keras_activations.sinks.folders import LogDir
from keras_activations.summaries import statistics
from keras_activations.summaries.needs import Needs


class ActivationMonitor(SummaryLogger):
    """Use this first: statistics and histograms of every layer, and word of what goes wrong.

    Args:
        interval: How often to log in training: 25 or "25ba" (batches), or "2ep" (epochs).
        ignore_module_types: Leaves out layers whose path or class name contains one of these
            strings, in any letter case.
        only_log_wandb: If a W&B sink is among `sinks`, write to it alone.
        layers: Which layers to watch: a layer, a path, a glob, a layer class, a predicate, or a
            list of these. None is every layer at every depth.
        exclude: Layers to leave out, in the forms that `layers` takes.
        log_dir: Event files go to `<log_dir>/activations/<phase>`.
        stats: "all", or a list of built-in names and of `{name: function}` mappings. A function
            uses `keras.ops` to turn a `(rows, units)` tensor into one value a row.
        tensors: Any of "input", "output", "preactivation", "output_grad" and "weight_grad".
        histograms: Whether every chosen tensor, inputs aside, also gets a histogram.
        bins: The most buckets that a histogram has.
        diagnose: Whether to look for faults during training; see `findings`.
        eval_batches: How many batches of a validation, test or predict pass are pooled into one
            point. 0 is none, None is all.
        sinks: Where to write instead of TensorBoard under `log_dir`.
        initial_step: The number of the first step, where the model does not know it.
    """

    def __init__(
        self,
        interval: int | str = "25ba",
        ignore_module_types: Iterable[str] | None = None,
        only_log_wandb: bool = False,
        *,
        layers: Selectors = None,
        exclude: Selectors = (),
        log_dir: LogDir = "logs",
        stats: Stats = statistics.DEFAULT_STATISTICS,
        tensors: str | Iterable[str] = ("input", "output"),
        histograms: bool = True,
        bins: int = 64,
        diagnose: bool = True,
        eval_batches: int | None = 1,
        sinks: Iterable[Sink] | None = None,
        initial_step: int | None = None,
    ) -> None:
        selection = Selection(layers, exclude, _ignored_words(ignore_module_types))
        super().__init__(selection, log_dir, interval, bins, eval_batches, sinks, initial_step)
        if only_log_wandb:
            self._sinks = [s for s in self._sinks if isinstance(s, sink_types.WandB)] or self._sinks
        self._statistics = parse_stats(stats)
        self._kinds = parse_tensors(tensors)
        self._histograms, self._diagnose = histograms, diagnose
        self._diagnoser = Diagnoser()
        self._diagnosed: object = None
        self._facts: dict[str, LayerFacts] = {}
        self._findings_before_fit = 0

    @property
    def findings(self) -> list[Finding]:
        """What has gone wrong in training the latest model, in the order of discovery."""
        self._await_jobs()
        return self._diagnoser.findings

    def _begin(self, run: Run) -> None:
        self._await_jobs()
        if run.phase == "train":
            if run.clock.model_token is not self._diagnosed:
                self._diagnoser, self._diagnosed = Diagnoser(), run.clock.model_token
            self._findings_before_fit = len(self.findings)
        super()._begin(run)

    def _outputs(
        self, run: Run, chosen: Sequence[Node], tree: Sequence[Node]
    ) -> dict[tuple[str, str], Output]:
        outputs: dict[tuple[str, str], Output] = {}
        owners = self._selection.weight_owners(chosen, tree)
        for kind in self._kinds:
            if run.phase == "train" or not kind.endswith("_grad"):
                nodes = owners if kind == "weight_grad" else chosen
                outputs |= {(node.path, kind): self._output(node, kind) for node in nodes}
        if self._diagnose and run.phase == "train":
            self._facts = layer_facts(self._model, tree)
            # The rules compare every output with what enters the first layer.
            examined = [(node.path, "input") for node in chosen[:1]]
            examined += [(node.path, "output") for node in chosen]
            examined += [key for key in outputs if key[1].endswith("_grad")]
            for path, kind in examined:
                output = outputs.get((path, kind), Output(Needs()))
                needs = output.needs | needs_for(kind, self._facts[path])
                outputs[path, kind] = output._replace(needs=needs)
        return outputs

    def _output(self, node: Node, kind: str) -> Output:
        wanted = dict(self._statistics)
        if kind.endswith("_grad"):
            wanted["total_norm"] = statistics.STATISTICS["total_norm"]
        bounds = statistics.SATURATION_BOUNDS.get(activation_of(node.layer) or "")
        if kind != "output" or bounds is None:
            wanted.pop("saturated_fraction", None)
        histogram = self._histograms and kind != "input"
        needs = dataclasses.replace(
            statistics.needs_of(wanted.values()),
            bins=self._bins if histogram else 0,
            saturation=bounds if "saturated_fraction" in wanted else None,
        )
        return Output(needs, histogram, tuple((name, s.compute) for name, s in wanted.items()))

    def _review(self, run: Run, summaries: Summaries, record: Record) -> None:
        if self._diagnose and run.phase == "train":
            tensors = [
                Observation(series.path, series.name, self._facts[series.layer], summary)
                for series, summary in summaries.items()
            ]
            has_gradients = any(kind.endswith("_grad") for kind in self._kinds)
            scaled_loss = has_gradients and scales_loss(self._model)
            record.findings.extend(self._diagnoser.examine(record.step, tensors, scaled_loss))

    def _end(self, run: Run) -> None:
        found = self.findings[self._findings_before_fit :] if run.phase == "train" else []
        if found and run.state.processes.is_chief:
            lines = [f"ActivationMonitor found {len(found)} problem{'s' * (len(found) > 1)}:"]
            lines += [f"- {finding.message}" for finding in found]
            print("\n".join(lines))
        super()._end(run)


def _ignored_words(words: Iterable[str] | None) -> list[str]:
    listed = [] if words is None else [words] if isinstance(words, str) else words
    if isinstance(listed, Iterable):
        listed = list(listed)
        if all(isinstance(word, str) and word for word in listed):
            return listed
    fix = "To leave out layers by class or in other ways, use `exclude`."
    raise bad_argument("ignore_module_types", "a list of non-empty strings", words, fix)
