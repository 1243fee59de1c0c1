"""The summary that is made for XLA: its values, its memory and what it compiles to."""

import functools
import math
import re

import keras
import numpy as np
import pytest
from distributions import PERCENTILES, distributions, worst_error
from fitting import BACKEND, assert_exact, only_on
from reference import assert_statistics, hard_tensors

import keras_activations as ka
from keras_activations.backends.current import tensors
from keras_activations.backends.protocol import array_ops
from keras_activations.summaries import compiler, reduce, together, trial
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.statistics import DEFAULT_STATISTICS, STATISTICS, needs_of

pytestmark = only_on("jax", "tensorflow")

EVERYTHING = trial.EVERYTHING
MONITOR = needs_of(STATISTICS[name] for name in (*DEFAULT_STATISTICS, "dead_fraction"))
MONITOR |= Needs(bins=64)


class Compiled:
    """A summary under XLA. On TensorFlow, `shape` may leave sizes unknown."""

    def __init__(self, needs, shape=None, before=lambda x: x):
        def words(x, mask=None):
            rows = reduce.as_rows(tensors, before(x), -1, mask)
            vector, self.packing = tensors.reduce(*rows, needs)
            return vector

        self.function = jit(words, shape)

    def __call__(self, *arrays):
        words = np.asarray(self.function(*arrays))
        summary, end = reduce.unpack(words, self.packing)
        assert end == len(words)
        return summary

    def hlo(self, x):
        if BACKEND == "jax":
            return self.function.lower(x).as_text("hlo")
        return self.function.experimental_get_compiler_ir(x, None)("hlo")


class Step:
    """Several tensors, each with a mask or None, as a step under XLA summarizes them."""

    def __init__(self, needs):
        def words(arrays):
            step = together.Together(tensors.compiler_of(arrays[0][0]), tensors.must_thin())
            for at, (x, mask) in enumerate(arrays):
                step.add(at, *reduce.as_rows(tensors, x, -1, mask), needs[at])
            self.names, vectors, self.packings = zip(*step.finish(), strict=True)
            return vectors

        self.function = jit(words)

    def __call__(self, arrays):
        vectors, found = map(np.asarray, self.function(arrays)), {}
        for names, words, packing in zip(self.names, vectors, self.packings, strict=True):
            start = 0
            for name in names:
                found[name], start = reduce.unpack(words, packing, start)
            assert start == len(words)
        return [found[at] for at in range(len(arrays))]

    def count(self, operation, arrays):
        """In the compiled code, where each call of a shared function stands by itself."""
        if BACKEND == "jax":
            text = self.function.lower(arrays).compile().as_text()
        else:
            text = self.function.experimental_get_compiler_ir(arrays)("optimized_hlo")
        return text.count(operation)


def jit(function, shape=None):
    if BACKEND == "jax":
        import jax

        return jax.jit(function)
    import tensorflow as tf

    specs = shape and [tf.TensorSpec(shape), tf.TensorSpec(shape[:1], tf.bool)]
    return tf.function(function, specs, autograph=False, jit_compile=True)


def stack_only(values, monkeypatch):
    """Tensors of up to that many values, four or more at a time."""
    monkeypatch.setattr(together, "_LARGEST_STACK", 4 * values)


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(type(tensors), "on_cpu", lambda self: False)


def assert_right(summary, values):
    found = {name: statistic.compute(summary) for name, statistic in STATISTICS.items()}
    saturated = found.pop("saturated_fraction")
    assert_statistics({name: v for name, v in found.items() if v is not None}, values)
    assert saturated == np.mean(np.isfinite(values) & ((values <= -2) | (values >= 3)))
    highs = np.where(np.isfinite(values), values, -np.inf).max(0)
    np.testing.assert_array_equal(summary.totals["unit_high"], highs)
    assert_exact(summary.histogram(64), values)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_hard_tensors(on_cpu, monkeypatch):
    """On a CPU they fill several blocks and groups of rows, and the last of each only in part."""
    monkeypatch.setattr(type(tensors), "on_cpu", lambda self: on_cpu)
    summarize = Compiled(EVERYTHING, (None, 21))
    mask = np.arange(37 * 13) % 11 != 3
    for values in hard_tensors().values():
        values = np.tile(values, (13, 1))
        assert_right(summarize(values, mask), values[mask])
    assert summarize(values, mask & False).size == 0
    assert summarize(np.nan * values, mask).finite == 0


@pytest.mark.parametrize("on_cpu", [True, False])
def test_tensors_that_are_summarized_together_keep_their_own_values(on_cpu, monkeypatch):
    monkeypatch.setattr(type(tensors), "on_cpu", lambda self: on_cpu)
    hard, mask = list(hard_tensors().values()), np.arange(37) % 11 != 3
    monkeypatch.setattr(together, "_MOST_TABLES", len(hard) // 2)
    stack_only(hard[0].size, monkeypatch)
    arrays = [(x, np.roll(mask, at)) for at, x in enumerate(hard)]
    arrays.insert(3, (np.tile(hard[0], (2, 1)), None))
    needs = [EVERYTHING] * len(arrays) + [Needs(bins=8), Needs(), MONITOR | Needs(bins=8)]
    *found, coarse, bare, _ = Step(needs)(arrays + [(hard[0], None)] * 3)
    for summary, (x, kept) in zip(found, arrays, strict=True):
        assert_right(summary, x if kept is None else x[kept])
    assert_exact(coarse.histogram(8), hard[0])
    assert (bare.grid, bare.totals, bare.high) == (None, {}, hard[0].max())


def test_a_step_thins_its_tables_once_and_counts_its_small_tensors_once(accelerator, monkeypatch):
    stack_only(100, monkeypatch)
    small, large = ([(keras.ops.zeros((rows, 10)), None)] * 3 for rows in (10, 11))
    step = Step([MONITOR, Needs(MONITOR.parts - {"unit_activity"}, 64)] * 3)
    assert step.count('custom_call_target="TopK"', small + large) == 1
    assert [len(names) for names in step.names] == [1, 1, 1, 3]


@only_on("jax")
@pytest.mark.parametrize(
    "values, tensors, stacks",
    [
        (1 << 22, 6, [4, 2]),
        (1 << 23, 5, [1] * 5),  # two would save too little
        (1 << 23, 64, [4] * 16),  # a sixteenth of the step
        (1 << 23, 160, [8] * 20),
        (1 << 25, 3, [1] * 3),
    ],
)
def test_a_stack_is_a_small_share_of_the_step(values, tensors, stacks, accelerator):
    import jax

    step, x = Step([Needs()] * tensors), jax.ShapeDtypeStruct((values // 64, 64), "float32")
    step.function.trace([(x, None)] * tensors)
    assert [len(names) for names in step.names] == stacks


@only_on("tensorflow")
@pytest.mark.parametrize("mask_rows, fits", [(4, True), (9, False)])
def test_a_mask_is_for_the_rows_that_there_are_and_not_for_their_room(mask_rows, fits, accelerator):
    import tensorflow as tf

    x, mask = hard_tensors()["normal"][:36].reshape(9, 4, -1), np.arange(mask_rows) != 1
    x[:, 0, 0] = [1, -1, -1, 1, 1, -1, -1, 1, -1]
    summarize = Compiled(EVERYTHING, before=lambda x: tf.boolean_mask(x, x[:, 0, 0] > 0))
    kept = x[[0, 4, 7] if fits else [0, 3, 4, 7]]
    assert_right(summarize(x, mask), kept.reshape(-1, x.shape[-1]))


@only_on("tensorflow")
def test_an_unknown_batch_size_does_not_need_the_private_name_for_padding(monkeypatch):
    from keras_activations.backends import checks
    from keras_activations.backends.tensorflow import padding

    monkeypatch.setattr(checks, "_passes", checks._passes.__wrapped__)
    monkeypatch.setattr(padding, "xla", object)
    values, mask = hard_tensors()["normal"], np.arange(37) % 2 == 0
    assert Compiled(Needs(), (None, 21))(values, mask).high == values[mask].max()


@pytest.mark.parametrize("shape", [(300_007, 1), (3, 50_257)])
def test_long_sums_do_not_drift(shape):
    values = 0.7 + np.random.default_rng(0).exponential(0.01, shape).astype("float32")
    assert_right(Compiled(EVERYTHING)(values), values)


def test_quantiles_from_many_copies_of_the_table(accelerator):
    summarize = Compiled(Needs(bins=64))
    for name, values in distributions().items():
        histogram = summarize(np.tile(values, (16, 1))).histogram(64)
        np.testing.assert_array_equal(
            histogram.counts, 16 * np.histogram(values.astype(float), histogram.edges)[0]
        )
        assert worst_error(histogram.quantiles(PERCENTILES), values) <= 1, name


def test_no_small_array_takes_every_value_on_an_accelerator(accelerator):
    x = keras.ops.zeros((1 << 14, 256), "bfloat16")
    [counters] = re.findall(r"= s\d+\[(\d+)\]\S* scatter\(", Compiled(MONITOR).hlo(x))
    assert int(counters) == 32 * 16_384


@only_on("jax")
def test_a_tpu_counts_with_no_scatter(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "tpu")
    monkeypatch.setattr(array_ops, "_TRIAL_SHAPE", (37, 21))
    summarize, values = Compiled(Needs(bins=64)), hard_tensors()["non-finite"]
    assert_exact(summarize(values).histogram(64), values)
    assert " scatter(" not in summarize.hlo(values)


@only_on("jax")
@pytest.mark.parametrize(
    "shape, dtype, needs",
    [
        ((64, 56, 56, 64), "float32", MONITOR),
        ((64 * 56 * 56, 64), "bfloat16", MONITOR),  # a CPU's XLA copies it to reshape it
        ((7, 1021, 768), "float32", EVERYTHING),
    ],
)
def test_temporary_memory_is_less_than_the_tensor(shape, dtype, needs):
    import jax

    x = jax.ShapeDtypeStruct(shape, dtype)
    for lowered in (Compiled(needs).function.lower(x), Step([needs]).function.lower([(x, None)])):
        temporary = lowered.compile().memory_analysis().temp_size_in_bytes
        assert temporary < math.prod(shape) * x.dtype.itemsize


def test_tensors_of_one_shape_share_their_traced_code(monkeypatch):
    tensors.compiler(*[1] * (BACKEND == "jax"))
    tallies, tally = [], compiler.Compiler.tally
    monkeypatch.setattr(compiler.Compiler, "tally", lambda *a: tallies.append(a) or tally(*a))

    def with_two_more(x):
        for more in (x + 1, x + 2):
            tensors.reduce(more, None, MONITOR)
        return x

    Compiled(MONITOR, before=with_two_more).hlo(x := keras.ops.zeros((13, 17)))
    assert len(tallies) == 1
    stack_only(0, monkeypatch)
    Step([MONITOR] * 3)([(x, None)] * 3)
    assert len(tallies) == 2


@pytest.mark.parametrize("fault", ["has other counts", "no such operation"])
def test_a_device_that_gets_it_wrong_has_the_general_code(fault, monkeypatch):
    def tally(self, index_of, x, kept_rows, length):
        if fault == "no such operation":
            raise RuntimeError(fault)
        return self.ops.full(length, 0)

    if BACKEND == "jax":
        monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr(array_ops, "_trusted", {})
    monkeypatch.setattr(compiler.Compiler, "tally", tally)
    # Each fault has a shape of its own, since traces are kept.
    small = functools.partial(trial.difference, needs=Needs(bins=8), shape=(37, len(fault)))
    monkeypatch.setattr(trial, "difference", lambda summarize, shape: small(summarize))
    values = hard_tensors()["normal"]
    with pytest.warns(ka.ActivationWarning, match=fault) as caught:
        for rows in (values, values[:5]):
            summary = Compiled(Needs(bins=8 * (len(rows) > 5)))(rows)
            assert (summary.high, summary.finite) == (rows.max(), rows.size)
            if len(rows) > 5:
                assert_exact(summary.histogram(8), rows)
    assert len(caught) == 1
