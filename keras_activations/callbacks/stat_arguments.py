"""The `stats` and `tensors` arguments of `ActivationMonitor`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_activations import errors, tags
from keras_activations.errors import bad_argument
from keras_activations.summaries.needs import RowFunction
from keras_activations.summaries.statistics import STATISTICS, Statistic, user_statistic

Functions = Mapping[str, Callable[[Any], Any]]
Stats = str | Functions | Iterable[str | Functions]


def parse_stats(stats: Stats) -> dict[str, Statistic]:
    is_list = isinstance(stats, Iterable) and not isinstance(stats, str | Mapping)
    parsed: dict[str, Statistic] = {}
    for entry in stats if is_list else [stats]:
        if isinstance(entry, Mapping):
            parsed |= {name: _own_statistic(name, function) for name, function in entry.items()}
        elif isinstance(entry, str) and (entry == "all" or entry in STATISTICS):
            parsed |= STATISTICS if entry == "all" else {entry: STATISTICS[entry]}
        else:
            expected = f'"all", or a list of names from {list(STATISTICS)}'
            fix = 'Give a function of your own with its name: stats=["max", {"range": function}].'
            raise bad_argument("stats", expected, entry, fix)
    return parsed


def _own_statistic(name: str, function: Callable[[Any], Any]) -> Statistic:
    if not isinstance(name, str) or not name or "/" in name or name in STATISTICS:
        expected = "a mapping from new names, without a slash"
        raise bad_argument("stats", expected, name, f"These are taken: {list(STATISTICS)}.")
    expected = "a mapping to functions that turn a (rows, units) tensor into one value a row"
    rows = np.linspace(1, 2, 6 * 64, dtype="float32").reshape(6, 64)
    try:
        shape = tuple(function(keras.ops.convert_to_tensor(rows)).shape)
    except Exception as error:
        fix = f"Write it with `keras.ops`; on a trial tensor it gave {errors.describe(error)}."
        raise bad_argument("stats", expected, {name: function}, fix) from error
    if shape not in ((6,), (6, 1)):
        fix = f"It gave shape {shape} for 6 rows; reduce over `axis=-1`."
        raise bad_argument("stats", expected, {name: function}, fix)
    return user_statistic(RowFunction(name, function))


def parse_tensors(tensors: str | Iterable[str]) -> tuple[str, ...]:
    is_list = isinstance(tensors, Iterable) and not isinstance(tensors, str)
    kinds: tuple[Any, ...] = tuple(tensors) if is_list else (tensors,)
    if not kinds or any(kind not in tags.KINDS for kind in kinds):
        expected = f"one or more of {list(tags.KINDS)}"
        raise bad_argument("tensors", expected, tensors, 'The default is ("input", "output").')
    return kinds
