"""`ka.compare`: two models side by side, a batch at a time."""

import contextlib
import difflib
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras

from keras_activations import kinds
from keras_activations.backends import keras_private
from keras_activations.callbacks.arguments import checked_for_one_pass
from keras_activations.capture.layer_tree import Node, layer_tree
from keras_activations.capture.request import Captured, Request, Series, Want
from keras_activations.capture.selection import Selection, Selectors
from keras_activations.drivers.fit import ConsumerCallback
from keras_activations.drivers.one_pass import borrowed
from keras_activations.drivers.pairing import paired
from keras_activations.drivers.watch import Watch
from keras_activations.errors import bad_argument
from keras_activations.report.difference import Difference, Distance
from keras_activations.session.consumer import Consumer, Layers, Run
from keras_activations.session.interval import Interval

if TYPE_CHECKING:
    from keras_activations.session.step import Step

_PAIRS_EXAMPLE = 'pairs={"path in model_a": "path in model_b"}'


def compare(
    model_a: keras.Model,
    model_b: keras.Model,
    x: Any,
    *,
    layers: Selectors = None,
    pairs: Mapping[str, str] | None = None,
    batch_size: int = 32,
    tolerance: float = 1e-3,
) -> Difference:
    """Use this to find the layer where a ported, converted or quantized model goes wrong.

    Both models run as in `predict`, and are left as they were. Only one batch's outputs are held.

    Args:
        model_a: The model that is taken to be right.
        model_b: The other one. It gets the same inputs.
        x: Anything that `model.predict` takes. A dataset keeps its own batches.
        layers: Which layers of `model_a` to compare: a layer, a path, a glob, a layer class, a
            predicate, or a list of these. None is every layer at every depth.
        pairs: Paths in `model_b` by path in `model_a`, for layers that were renamed or moved. The
            rest are paired by path, or by position where only Keras' automatic names differ.
        batch_size: How many rows to compute at a time.
        tolerance: The relative error above which two layers differ.

    Example:

    >>> port = keras.models.clone_model(model)
    >>> port.set_weights(model.get_weights())
    >>> _ = port.get_layer("head").kernel.assign(-model.get_layer("head").kernel)
    >>> difference = ka.compare(model, port, x)
    >>> difference.first, difference.errors
    ('head', {'hidden': 0.0, 'head': 2.0})
    """
    for name, model in (("model_a", model_a), ("model_b", model_b)):
        _check_model(name, model)
    batch_size = checked_for_one_pass("compare", model_a, batch_size)
    if isinstance(tolerance, bool) or not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise bad_argument("tolerance", "a number of at least 0", tolerance, "The default is 1e-3.")
    selection, tree_a, tree_b = Selection(layers), layer_tree(model_a), layer_tree(model_b)
    if selection.is_empty:
        raise bad_argument("layers", "at least one layer", [], "Leave it out to compare them all.")
    given = _checked_pairs({} if pairs is None else pairs, tree_a, tree_b)
    partners = paired(tree_a, tree_b, given)
    paths_a = [node.path for node in selection.resolve(tree_a)]
    paths_a += [path for path in given if layers is None and path not in paths_a]
    if not (paths_b := [partners[path] for path in paths_a if path in partners]):
        raise _nothing_shared(paths_a, [node.path for node in tree_b])
    if layers is None:
        paths_b += [node.path for node in selection.resolve(tree_b)]
    batches = map(keras.utils.unpack_x_y_sample_weight, keras_private.batches(x, None, batch_size))
    if (first := next(batches, None)) is None:
        raise bad_argument("x", "at least one row", x, "There is nothing to compare on.")

    distances: dict[tuple[str, str], Distance] = {}
    calls_a: dict[str, None] = {}
    calls_b: dict[str, None] = {}
    with (
        borrowed(model_a, x),
        borrowed(model_b, x),
        _running("model_a", model_a, selection, paths_a) as run_a,
        _running("model_b", model_b, Selection(None), paths_b) as run_b,
    ):
        for inputs, _, _ in itertools.chain([first], batches):
            of_a = run_a(inputs)
            of_b = {series.path: value for series, value in run_b(inputs).items()}
            calls_a |= dict.fromkeys(series.path for series in of_a)
            calls_b |= dict.fromkeys(of_b)
            for series in (series for series in of_a if series.layer in partners):
                other = partners[series.layer] + series.path.removeprefix(series.layer)
                if other in of_b:
                    distance = distances.setdefault((series.path, other), Distance())
                    distance.add(of_a[series], of_b[other])
            del of_a, of_b  # before the next batch's are made
    if not distances:
        raise _nothing_shared(list(calls_a), list(calls_b))
    return Difference(distances, list(calls_a), list(calls_b), float(tolerance))


def _check_model(name: str, model: keras.Model) -> None:
    if not isinstance(model, keras.Model):
        fix = "Put a lone layer into `keras.Sequential([layer])`."
        raise bad_argument(name, "a `keras.Model`", model, fix)
    if not (model.built or model.weights):
        fix = "It has no weights yet: call it once, and load them."
        raise bad_argument(name, "a model that is built", model, fix)


def _checked_pairs(pairs: object, tree_a: Sequence[Node], tree_b: Sequence[Node]) -> dict[str, str]:
    if not isinstance(pairs, Mapping):
        raise bad_argument("pairs", "a dict or None", pairs, f"For example {_PAIRS_EXAMPLE}.")
    for name, tree, named in (("model_a", tree_a, pairs), ("model_b", tree_b, pairs.values())):
        paths = [node.path for node in tree]
        for path in (path for path in named if path not in paths):
            nearest = difflib.get_close_matches(str(path), paths, 5, cutoff=0)
            fix = f"{name} has no such layer. Its nearest paths are {nearest}."
            raise bad_argument(
                "pairs", "a dict from paths in model_a to paths in model_b", path, fix
            )
    return dict(pairs)


def _nothing_shared(paths_a: Sequence[str], paths_b: Sequence[str]) -> ValueError:
    return ValueError(
        f"The models share no layer that can be compared: those of model_a begin {paths_a[:5]}, "
        f"and those of model_b {paths_b[:5]}. Say which belong together, as in {_PAIRS_EXAMPLE}."
    )


@contextlib.contextmanager
def _running(
    name: str, model: keras.Model, selection: Selection, paths: Sequence[str]
) -> Iterator[Callable[[Any], Mapping[Series, Any]]]:
    """Gives a function from a batch to the outputs of these layers."""

    def forward(x: Any) -> None:
        with keras.StatelessScope():  # keeps every change from the variables
            model(x, training=False)

    def run(x: Any) -> Mapping[Series, Any]:
        try:
            step(x)
        except Exception as error:
            error.add_note(f"This was raised by {name} in `ka.compare`. Both models must take `x`.")
            raise
        outputs, keeper.outputs = keeper.outputs, {}
        return outputs

    keeper = _Keeper(paths)
    with Watch(model, [_Keeping(name, selection, keeper)], []) as watch:
        step = watch.step(forward, phase="predict")
        yield run


class _Keeper(Consumer):
    """Keeps the outputs of the latest batch."""

    may_skip_steps = False

    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__()
        self.outputs: Mapping[Series, Any] = {}
        self._paths = paths

    def interval(self, phase: str) -> Interval:
        return Interval(1)

    def request(self, phase: str, layers: Layers) -> Request:
        return Request.of(Want(path, kinds.OUTPUT, "values") for path in self._paths)

    def receive(self, step: "Step", captured: Captured) -> None:
        self.outputs = captured.values


class _Keeping(ConsumerCallback):
    def __init__(self, name: str, selection: Selection, keeper: _Keeper) -> None:
        super().__init__(selection, initial_step=None)
        self._name, self._keeper = name, keeper

    def _consumer(self, run: Run) -> _Keeper:
        return self._keeper

    def _own_name(self) -> str:
        return f"compare ({self._name})"
