"""Percentiles, limits and thinning."""

import numpy as np
import pytest

import keras_activations as ka
from keras_activations.report import bands, payload, scales, thinning
from keras_activations.report.layers import Tensor


def test_percentiles_are_within_a_bucket_of_the_values_own():
    rng = np.random.default_rng(0)
    samples = [rng.normal(size=5000), rng.exponential(100, size=3000), rng.uniform(size=900)]
    counted = [np.histogram(x, bins) for x, bins in zip(samples, (64, 40, 7), strict=True)]
    estimates = bands.percentiles([ka.Histogram(edges, counts) for counts, edges in counted])
    for x, (_, edges), estimate in zip(samples, counted, estimates.T, strict=True):
        exact = np.percentile(x, [0, 5, 25, 50, 75, 95, 100])
        assert estimate == pytest.approx(exact, abs=edges[1] - edges[0])
        assert (estimate[0], estimate[-1]) == (x.min(), x.max())


def test_percentiles_of_constant_and_huge_values():
    constant = ka.Histogram(np.array([0.1, 0.1]), np.array([7]))
    huge = ka.Histogram(np.array([-1.5e308, 1.5e308]), np.array([4]))
    estimates = bands.percentiles([constant, huge])
    assert estimates[:, 0].tolist() == [0.1] * 7
    assert estimates[[0, 3, 6], 1].tolist() == [-1.5e308, 0, 1.5e308]


@pytest.mark.parametrize(
    ("values", "limits"),
    [
        ([1, 2, 1e6, 3, 2], (1, 3)),
        ([1, 2, -1e6, 3, 2], (1, 3)),
        (list(range(100)), (0, 99)),
        ([0, 0, 0, 5, 0], (0, 5)),
        ([1, np.nan, np.inf, 2], (1, 2)),
        ([np.nan], None),
    ],
)
def test_the_typical_range_leaves_out_outliers_only(values, limits):
    assert scales.typical_range(np.array([values], float)) == limits


@pytest.mark.parametrize("window", [2, 3, 10])
def test_thinning_keeps_spikes_and_dips_on_a_slope(window):
    values = np.arange(101.0)[None]
    values[0, [20, 61, 90, 100]] = 50, np.inf, 50, 500
    thinned = thinning.keep_spikes(values, window)[0]
    assert thinned[np.array([20, 61, 90, 100]) // window].tolist() == [50, np.inf, 50, 500]


def test_thinning_invents_no_values():
    values = np.array([[np.nan, 4, np.nan, np.nan, 6]])
    np.testing.assert_array_equal(thinning.keep_spikes(values, 2), [[4, np.nan, 6]])


def test_thinned_bands_cover_every_step():
    rows = np.sort(np.random.default_rng(0).normal(size=(7, 12)), axis=0)
    thinned = thinning.keep_envelope(rows, 4)
    assert thinned[:3].tolist() == rows[:3].reshape(3, 3, 4).min(axis=2).tolist()
    assert thinned[4:].tolist() == rows[4:].reshape(3, 3, 4).max(axis=2).tolist()
    assert (np.diff(thinned, axis=0) >= 0).all()


def test_300_layers_of_1000_steps_fit_the_size_limit_and_validation_stays_whole():
    def stats(steps):
        return dict.fromkeys("abcdefghij", dict.fromkeys(steps, 1.0))

    by_phase = {"train": stats(range(1000)), "validation": stats(range(0, 1000, 50))}
    tensors = [Tensor(f"layer_{i}", "output_0", stats=by_phase) for i in range(300)]
    packed = payload.pack(tensors, list(by_phase))
    assert packed.windows == {"train": 2, "validation": 1}
    assert len(packed.values) + len(str(packed.contents)) < 9.5e6
