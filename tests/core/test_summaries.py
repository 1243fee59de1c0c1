"""The fused kernel and the general code, against NumPy and SciPy."""

import functools
import pickle
import weakref

import numpy as np
import pytest
from distributions import PERCENTILES, distributions, worst_error
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from reference import assert_statistics, hard_tensors
from tensorboard.plugins.distribution.compressor import compress_histogram

from keras_activations.summaries import blocks, cells, fast, host, reduce, team
from keras_activations.summaries.array_ops import ArrayOps
from keras_activations.summaries.fast import summarize
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.statistics import STATISTICS, needs_of
from keras_activations.summaries.summary import histograms, merge
from keras_activations.summaries.words import Words

EVERYTHING = needs_of(STATISTICS.values()) | Needs(bins=64)
DISTRIBUTIONS = distributions()
quick = settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
tensors = st.one_of(
    arrays(dtype, array_shapes(min_dims=2, max_dims=2, max_side=20), elements=elements)
    for dtype, elements in [
        ("float32", st.floats(width=32)),
        ("float32", st.floats(-4, 4, width=32)),
        ("float16", st.floats(width=16)),
        ("float64", st.floats(-1e300, 1e300)),
    ]
)


@pytest.fixture(params=["kernel", "thinned", "openmp", "blocks", "torch", "general"], autouse=True)
def route(request, monkeypatch):
    assert host._kernel()
    if request.param in ("blocks", "torch", "general", "thinned"):
        monkeypatch.setattr(host, "_kernel", lambda: None)
    if request.param in ("general", "thinned"):
        monkeypatch.setattr(blocks, "summarize", lambda *_: None)
    if request.param == "blocks":
        monkeypatch.setattr(blocks, "_VALUES_IN_A_BLOCK", 1 << 13)
        monkeypatch.setattr(blocks, "_VALUES_IN_A_PART", 1 << 11)
    elif request.param == "torch":
        from keras_activations.backends.torch.passes import Passes

        monkeypatch.setattr(blocks, "_VALUES_IN_A_BLOCK", 1 << 16)
        monkeypatch.setattr(blocks, "_VALUES_IN_A_PART", 1 << 14)
        monkeypatch.setattr(host, "_in_blocks", lambda *task: blocks.summarize(*task[:2], Passes()))
    elif request.param == "general":
        monkeypatch.setattr(fast.loader(), "kernels", lambda: None)
    elif request.param == "thinned":  # as on an accelerator
        monkeypatch.setattr(reduce, "reduce", functools.partial(reduce.reduce, thinned=True))
    elif request.param == "openmp":
        import torch

        if not (entry := team.openmp_entry(torch._C.__file__)):
            pytest.skip("needs PyTorch with OpenMP, on Linux")
        request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(3)
        monkeypatch.setattr(summarize, "_VALUES_FOR_A_SHARE", 1)
        monkeypatch.setattr(summarize, "_ROWS_FOR_A_SHARE", 1)
        threads = team.Team(entry, 5)  # more shares than threads
        monkeypatch.setattr(
            host, "summarize", lambda *a, **k: host.start(host.Job(*a, **k), threads)()
        )
    return request.param


def found(summary):
    values = {name: statistic.compute(summary) for name, statistic in STATISTICS.items()}
    return {name: value for name, value in values.items() if value is not None}


def assert_exact(summary, values, bins):
    values = values[np.isfinite(values)].astype("float64")
    histogram = summary.histogram(bins)
    if not values.size:
        assert histogram is None
        return
    edges = histogram.edges
    assert len(histogram.counts) <= bins
    assert (edges[0], edges[-1]) == (values.min(), values.max())
    assert (np.diff(edges) > 0).all() or len(edges) == 2
    np.testing.assert_array_equal(histogram.counts, np.histogram(values, edges)[0])


@quick
@given(tensors, st.integers(1, 200))
def test_counts_are_exact_for_the_edges(values, bins):
    assert_exact(host.summarize(values, Needs(bins=bins)), values, bins)


@quick
@given(st.lists(tensors, min_size=2, max_size=4), st.integers(1, 200))
def test_merged_counts_are_exact_for_the_edges(parts, bins):
    merged = merge([host.summarize(part, Needs(bins=bins)) for part in parts], bins)
    assert_exact(merged, np.concatenate([part.ravel() for part in parts]), bins)


@pytest.mark.parametrize("name", hard_tensors())
def test_hard_tensors_whole_and_in_parts(name):
    values = hard_tensors()[name]
    parts = [host.summarize(part, EVERYTHING) for part in np.split(values, [1, 1, 20])]
    for summary in (host.summarize(values, EVERYTHING), merge(parts, 64)):
        assert_statistics(found(summary), values)
        assert_exact(summary, values, 64)


@pytest.mark.parametrize("name", hard_tensors())
def test_hard_tensors_long_enough_for_the_vector_loops(name):
    values = np.tile(hard_tensors()[name], (13, 1))
    summary = host.summarize(values, EVERYTHING)
    assert_statistics(found(summary), values)
    assert_exact(summary, values, 64)


@pytest.mark.parametrize(
    "sizes", [(0, 1e-20, 1e-19), (1e-35, 0, 1), (1, 100, 1e4), (1e4, 1, 0), (1, 1, np.inf)]
)
def test_a_range_that_changes_from_block_to_block(sizes):
    rng = np.random.default_rng(0)
    values = np.concatenate([size * rng.normal(1, size=(150, 500)) for size in sizes])
    values = values.astype("float32")
    summary = host.summarize(values, EVERYTHING)
    assert_exact(summary, values, 64)
    assert len(summary.histogram(64).counts) >= 32
    assert_statistics(found(summary), values)


@pytest.mark.parametrize("units", [1, 2, 15, 16, 17, 64, 700])
def test_any_row_length(units):
    values = np.random.default_rng(units).normal(3, size=(300, units)).astype("float32")
    summary = host.summarize(values, EVERYTHING)
    assert_statistics(found(summary), values)
    assert_exact(summary, values, 64)
    assert len(summary.histogram(64).counts) >= 32


def test_tensors_shared_between_threads():
    rng = np.random.default_rng(0)
    shapes = [(10, 3), (900, 1000), (0, 4), (40, 500)]
    values = [np.maximum(rng.normal(size=shape), 0).astype("float32") for shape in shapes]
    summaries = host.summarize_all([host.Job(tensor, EVERYTHING) for tensor in values])
    assert found(summaries.pop(2)) == {}
    for summary, tensor in zip(summaries, values[:2] + values[3:], strict=True):
        assert_statistics(found(summary), tensor)
        assert_exact(summary, tensor, 64)


def test_small_tensors_with_different_needs_do_not_mix():
    rng = np.random.default_rng(0)
    values = [rng.normal(at, size=(9 + at, 1 + 3 * at)).astype("float32") for at in range(7)]
    values[1][:], values[2][3, 1], values[4] = 5, np.nan, np.asfortranarray(values[4])
    needs = [EVERYTHING] * 3 + [Needs(), EVERYTHING, Needs(bins=7), EVERYTHING]
    summaries = host.summarize_all(list(map(host.Job, values, needs)))
    for summary, tensor, own in zip(summaries, values, needs, strict=True):
        assert (summary.low, summary.high) == (np.nanmin(tensor), np.nanmax(tensor))
        if own.bins:
            assert_exact(summary, tensor, own.bins)
            assert len(summary.histogram(4).counts) <= 4
        if own.parts:
            assert_statistics(found(summary), tensor)


@pytest.mark.parametrize("route", ["kernel", "general", "thinned"], indirect=True)
def test_a_steps_summaries_are_read_together_and_keep_their_own_counts():
    odd = [np.full((3, 2), value, "float32") for value in (np.nan, 7, 0)]
    parts = [*hard_tensors().values(), *odd, hard_tensors()["normal"].astype(float), *odd[::-1]]
    with np.errstate(all="ignore"):
        packed = [
            reduce.reduce(ArrayOps(), x, None, Needs(bins=(64, 200)[at % 3 == 0]))
            for at, x in enumerate(parts)
        ]
    words = Words(vector := np.concatenate([own for own, _ in packed]))
    summaries = [reduce.reader(packing)(words) for _, packing in packed]
    words.finish()
    assert words.at == len(vector)
    for histogram, summary, values in zip(histograms(summaries, 64), summaries, parts, strict=True):
        assert_exact(summary, values, 64)
        alone = summary.histogram(64)
        np.testing.assert_equal(histogram and vars(histogram), alone and vars(alone))
        for array in vars(histogram).values() if histogram else ():
            assert array.base is None or np.size(array.base) <= 65


@pytest.mark.parametrize("route", ["kernel"], indirect=True)
def test_a_key_gives_its_float32():
    values = np.array([0, 1e-45, 1e-39, 2**-126, 0.1, 1, 3e38, np.inf], "float32")
    for value, key in zip(values.tolist(), values.view("int32").tolist(), strict=True):
        assert (cells.float32_value(key), cells.float32_value(-key)) == (value, -value)


def test_a_histogram_holds_on_to_no_more_than_buckets():
    values = np.random.default_rng(0).normal(size=(300, 50)).astype("float32")
    histogram = host.summarize(values, EVERYTHING).histogram(64)
    for array in (histogram.edges, histogram.counts):
        assert (array.base if isinstance(array.base, np.ndarray) else array).size <= 130


@pytest.mark.parametrize("last", [1, np.nan])
def test_the_values_are_let_go(last):
    values = np.ones((64, 8), "float32")
    values[-1] = last
    assert host.summarize(values, EVERYTHING).size == 512
    reference = weakref.ref(values)
    del values
    assert reference() is None


def test_mask_and_channel_axis():
    values = np.random.default_rng(0).normal(size=(3, 4, 5)).astype("float32")
    mask = np.arange(5) < np.array([[5], [2], [0]])
    summary = host.summarize(values, EVERYTHING, axis=-2, mask=mask)
    assert_statistics(found(summary), values.transpose(0, 2, 1)[mask])


def test_only_what_is_asked_for_is_computed():
    summary = host.summarize(np.ones((2, 3), "float32"), STATISTICS["abs_max"].needs)
    assert (summary.totals, summary.grid) == ({}, None)


def counted(values, bins=64):
    return host.summarize(values, Needs(bins=bins))


def assert_within_the_bound(summary, values):
    assert_exact(summary, values, 64)
    assert worst_error(summary.histogram(64).quantiles(PERCENTILES), values) <= 1


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_quantiles_whole_and_in_parts(name):
    values = DISTRIBUTIONS[name]
    assert_within_the_bound(counted(values), values)
    # The outliers are in the first part alone.
    assert_within_the_bound(merge([counted(part) for part in np.split(values, 8)], 64), values)


def test_a_long_column_does_not_drift(monkeypatch):
    monkeypatch.setattr(blocks, "_VALUES_IN_A_BLOCK", 1 << 18)
    values = np.full((1 << 17, 2), 0.7, "float32")
    totals = host.summarize(values, Needs(frozenset({"unit_magnitude"}))).totals
    np.testing.assert_allclose(totals["unit_magnitude"], values.sum(0, float), rtol=1e-6)


@pytest.mark.parametrize("name", ["normal", "relu", "gelu", "log-normal", "tanh"])
def test_quantiles_of_a_few_hundred_values(name, route):
    if (route, name) == ("thinned", "log-normal"):
        pytest.skip("a limit that docs/monitoring.md states")
    for values in np.split(DISTRIBUTIONS[name][:64], 16):
        assert_within_the_bound(counted(values), values)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_quantiles_as_tensorboard_reads_them(name):
    histogram = counted(DISTRIBUTIONS[name]).histogram(64)
    rows = np.stack([histogram.edges[:-1], histogram.edges[1:], histogram.counts], axis=1)
    points, estimates = np.array(compress_histogram(rows)[1:-1]).T
    estimates[np.abs(estimates) < 1e-38] = 0  # it spreads zeros over their bucket
    assert worst_error(estimates, DISTRIBUTIONS[name], points / 10_000) <= 1


@settings(quick, max_examples=60)
@given(
    st.sampled_from(["normal", "relu", "gelu", "log-normal", "softmax", "tanh", "narrow"]),
    st.floats(-20, 20),
    st.lists(st.floats(width=32), max_size=5),
)
def test_quantiles_at_any_scale_beside_any_outliers(name, decades, outliers):
    values = DISTRIBUTIONS[name] * np.float32(10**decades)
    values[0, : len(outliers)] = outliers
    summary = counted(values)
    assert_exact(summary, values, 64)
    estimates = summary.histogram(64).quantiles(PERCENTILES)
    assert worst_error(estimates, values[np.isfinite(values)]) <= 1


@pytest.mark.parametrize("scales", [(1, 1e-3), (1e-6, 1e-3, 1), (1, 1, 1, 1e4)])
def test_parts_of_very_different_scales(scales, route):
    parts = [DISTRIBUTIONS["normal"][: 60 + at] * scale for at, scale in enumerate(scales)]
    merged, values = merge([counted(part) for part in parts], 64), np.concatenate(parts)
    assert_exact(merged, values, 64)
    if route != "thinned":  # there, each part has kept only the edges that it needs itself
        assert merged.histogram(64) == counted(values).histogram(64)
        assert_within_the_bound(merged, values)


@pytest.mark.parametrize("bins", [16, 64, 200])
@pytest.mark.parametrize("name", ["normal", "narrow"])
def test_buckets_are_even_without_outliers(name, bins):
    edges = counted(DISTRIBUTIONS[name], bins).histogram(bins).edges
    assert len(edges) > bins / 2 and len(set(np.diff(edges[1:-1]))) == 1


def test_a_relus_zeros_have_a_bucket_of_their_own_and_the_others_are_even():
    values = DISTRIBUTIONS["relu"]
    histogram = counted(values).histogram(64)
    assert histogram.counts[0] == np.count_nonzero(values == 0)
    assert len(histogram.counts) > 32 and len(set(np.diff(histogram.edges[2:-1]))) == 1
    assert histogram.quantiles(0.3) == 0


def test_the_bulk_keeps_its_picture_beside_an_outlier():
    edges = counted(DISTRIBUTIONS["normal, one outlier"]).histogram(64).edges
    assert np.diff(edges[np.abs(edges) <= 2]).max() <= 0.25


@pytest.mark.parametrize("name", ["relu, outliers", "cauchy", "narrow"])
def test_one_summary_serves_callbacks_with_different_bins(name):
    summary = counted(DISTRIBUTIONS[name], 200)
    assert_within_the_bound(summary, DISTRIBUTIONS[name])
    for bins in (1, 2, 3, 10, 200):
        assert_exact(summary, DISTRIBUTIONS[name], bins)


def test_a_summary_travels_between_processes_in_few_bytes():
    summary = counted(DISTRIBUTIONS["residual"])
    message = pickle.dumps(summary)
    assert pickle.loads(message).histogram(64) == summary.histogram(64)
    assert len(message) < 5000


def test_a_tensor_too_large_for_32_bits_is_taken_in_pieces(monkeypatch):
    monkeypatch.setattr(reduce, "VALUES_IN_A_PIECE", 200)
    sizes, merge_parts = [], host.merge
    monkeypatch.setattr(
        host,
        "merge",
        lambda parts, bins: sizes.extend(p.size for p in parts) or merge_parts(parts, bins),
    )
    values = hard_tensors()["constant rows"]
    summary = host.summarize(values, EVERYTHING)
    assert_statistics(found(summary), values)
    assert_exact(summary, values, 64)
    assert sum(size for size in sizes if size <= 200) == values.size
