"""Activations out of hand-written JAX code."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from keras_activations import errors, kinds
from keras_activations.backends.jax.callback_pieces import cut
from keras_activations.backends.plain_jax.store import ArrayStore
from keras_activations.capture.request import Series
from keras_activations.consumers.entry import Entry
from keras_activations.records import Record
from keras_activations.sinks import Sink, TensorBoard
from keras_activations.sinks.folders import LogDir
from keras_activations.sinks.outlet import Outlet
from keras_activations.summaries import host, statistics, summary

Array = TypeVar("Array")

_TENSOR = "output_0"
# Saturation depends on the activation function, which an array does not tell.
_STATISTICS = tuple(name for name in statistics.STATISTICS if name != "saturated_fraction")


class ActivationLogger:
    """Use where printing or plotting a value inside `jit`, `grad` or `vmap` shows a tracer.

    >>> import jax
    >>> import jax.numpy as jnp
    >>> from keras_activations.jax import ActivationLogger
    >>> logger = ActivationLogger()
    >>> layer = lambda x: logger("hidden", jnp.tanh(x))
    >>> _ = jax.jit(jax.vmap(layer))(jnp.ones((8, 3)))
    >>> [array.shape for array in logger.activations["hidden"]]
    [(8, 3)]

    Args:
        log_dir: where `write` puts TensorBoard files. A function, such as `ka.new_run("logs")`,
            is called once, when the logger is made.
        stats: names of the statistics that `write` computes, or `"all"`.
        bins: the most buckets in a histogram.
        max_bytes: the most that is held. Arrays beyond it are dropped, with a warning at the
            next read, until `write` or `reset` makes room.
        ordered: keep several calls with one name in program order. JAX refuses that in a
            computation on several devices, so the default is to do so when it has only one.
        sinks: where `write` sends its record, in place of TensorBoard under `log_dir`.
    """

    def __init__(
        self,
        log_dir: LogDir | None = None,
        *,
        stats: str | Iterable[str] = statistics.DEFAULT_STATISTICS,
        bins: int = 64,
        max_bytes: int = 256 * 2**20,
        ordered: bool | None = None,
        sinks: Sequence[Sink] | None = None,
    ) -> None:
        chosen = {name: statistics.STATISTICS[name] for name in _stat_names(stats)}
        self._entry = Entry(chosen, errors.whole_number("bins", bins, 1, "Try bins=64."))
        self._store = ArrayStore(
            errors.whole_number("max_bytes", max_bytes, 1, "Try max_bytes=2**30 for 1 GiB.")
        )
        if ordered is not None and not isinstance(ordered, bool):
            raise errors.bad_argument("ordered", "True, False or None", ordered, "Leave it out.")
        self._ordered = ordered
        self._senders: dict[str, Callable[[Any], Any]] = {}
        self._names_warned_of: set[str] = set()
        if sinks is None:
            self._outlet = None if log_dir is None else Outlet([TensorBoard(log_dir)])
        elif isinstance(sinks, list | tuple) and sinks and all(isinstance(s, Sink) for s in sinks):
            self._outlet = Outlet(sinks)
        else:
            expected = "a list of objects with `write(record)` and `flush()`"
            raise errors.bad_argument("sinks", expected, sinks, "Try [ka.sinks.Memory()].")

    def __call__(self, name: str, value: Array) -> Array:
        """Gather `value` under `name` each time this line is executed, and return it."""
        if not isinstance(name, str) or not name:
            raise errors.bad_argument("name", "a string", name, 'Try logger("hidden_1", h).')
        if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int) or (
            jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.extended)
        ):
            fix = "Log each array of a list or dict under a name of its own."
            raise errors.bad_argument("value", "an array of numbers", value, fix)
        if name not in self._senders:
            ordered = jax.device_count() == 1 if self._ordered is None else self._ordered
            self._senders[name] = _sender(functools.partial(self._store.add, name), ordered)
        # A side branch that nothing depends on and no tangent enters leaves gradients as they are.
        self._senders[name](jax.lax.stop_gradient(value))
        return value

    @property
    def activations(self) -> dict[str, list[np.ndarray]]:
        """By name, one array for each execution. Waits for the steps this thread has started."""
        jax.effects_barrier()
        arrays, loss = self._store.read(forget=False)
        if loss is not None:
            errors.warn(loss)
        return arrays

    def write(self, step: int, *, wait: bool = True) -> None:
        """Write histograms and statistics of what was gathered, pooled by name, and forget it.

        With `wait=False` the sinks work in the background; call `flush` after the last step.
        """
        if self._outlet is None:
            raise ValueError(
                "This ActivationLogger has nowhere to write. Make it with "
                '`ActivationLogger("logs")` or with `sinks=`, or read `activations` and then '
                "call `reset()`."
            )
        if isinstance(step, jax.core.Tracer):
            raise TypeError("`write` runs on the host: call it outside `jit`, after the step.")
        if isinstance(step, jax.Array | np.ndarray) and step.ndim == 0:
            step = step.item()
        step = errors.whole_number("step", step, 0, "Pass the number of steps done so far.")
        jax.effects_barrier()
        arrays, loss = self._store.read(forget=True)
        record = Record("train", step, time.time())
        notices = [loss] + [self._describe(*named, record) for named in arrays.items()]
        if record.scalars or record.histograms:
            self._outlet.write(record)
        if wait:
            self._outlet.flush()
        for notice in filter(None, notices):
            errors.warn(notice)

    def flush(self) -> None:
        """Wait until the sinks have everything that was written with `wait=False`."""
        if self._outlet is not None:
            self._outlet.flush()

    def reset(self) -> None:
        """Forget what was gathered, including the values of steps that are still running."""
        jax.effects_barrier()
        self._store.read(forget=True)

    def _describe(self, name: str, arrays: list[np.ndarray], record: Record) -> str | None:
        """Add one name's series to the record. Returns a warning, if there is cause for one."""
        floats = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
        if not floats:
            dtype = arrays[0].dtype
            return self._once(name, f"{name!r} is not written: it holds {dtype}, not floats.")
        parts = [host.summarize(array, self._entry.needs) for array in floats if array.size]
        pooled = summary.merge(parts, self._entry.bins)
        series = Series(name, name, kinds.OUTPUT, _TENSOR, alone=True)
        self._entry.write(series, pooled, pooled.histogram(self._entry.bins), record)
        if pooled.finite == pooled.size:
            return None
        return self._once(
            name,
            f"{name!r} holds NaN or infinity at step {record.step}: {pooled.size - pooled.finite} "
            f"of {pooled.size} values. They are left out of its histogram and statistics.",
        )

    def _once(self, name: str, notice: str) -> str | None:
        if name in self._names_warned_of:
            return None
        self._names_warned_of.add(name)
        return notice


def _sender(receive: Callable[..., None], ordered: bool) -> Callable[[Any], Any]:
    """A function that hands its argument to `receive(shape, pieces)` on the host.

    `jax.debug.callback` alone fires once for each example under `vmap`, and again when
    `jax.checkpoint` recomputes. Inside `custom_vmap` it does neither.
    """

    @jax.custom_batching.custom_vmap
    def send(value: Any) -> tuple[()]:
        jax.debug.callback(functools.partial(receive, value.shape), cut(value), ordered=ordered)
        return ()

    @send.def_vmap
    def send_batch(size: int, batched: list[bool], values: Any) -> tuple[Any, Any]:
        return send(values), ()  # through `send` again, for an enclosing `vmap`

    return send


def _stat_names(stats: str | Iterable[str]) -> list[str]:
    if isinstance(stats, str):
        names = list(_STATISTICS) if stats == "all" else [stats]
    else:
        names = list(stats) if isinstance(stats, Iterable) else [stats]
    if not all(name in _STATISTICS for name in names):
        fix = f"Choose from {', '.join(_STATISTICS)}."
        raise errors.bad_argument("stats", '"all" or a list of names', stats, fix)
    return names
