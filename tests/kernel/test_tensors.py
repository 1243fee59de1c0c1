"""Tensors of any layout in memory, and what each costs: launches, reads and memory, as counts."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from core.test_summaries import assert_exact, found
from kernel.on_device import DEVICE, only_interpreted, read, torch
from reference import assert_statistics, hard_tensors
from torch.utils._python_dispatch import TorchDispatchMode

from keras_activations.backends.torch.kernel import by_units, devices, launch
from keras_activations.summaries.needs import Needs, RowFunction
from keras_activations.summaries.statistics import STATISTICS
from keras_activations.summaries.trial import EVERYTHING

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def kernel(monkeypatch):
    """Without its trials, which `test_fit.py` covers."""
    monkeypatch.setattr(devices, "_try_summary", lambda *_: None)
    monkeypatch.setattr(devices, "_try_count", lambda *_: None)
    yield (kernel := devices.TritonKernel())
    kernel.warn_of_failures()


@pytest.fixture
def work(monkeypatch):
    """What the interpreter is asked to do, and what PyTorch is outside it."""
    from torch.utils._python_dispatch import _disable_current_modes
    from triton.runtime import interpreter

    work = types.SimpleNamespace(launches=[], loads=[], operations=[], atomics=0)
    builder, call = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__
    load, atomic = builder.create_masked_load, builder.create_atomic_rmw

    def launching(self, *args, **kwargs):
        work.launches.append(self.fn.__name__)
        with _disable_current_modes():
            call(self, *args, **kwargs)

    def loading(self, pointers, mask, *rest, **more):
        work.loads.append(pointers.data[mask.data])
        return load(self, pointers, mask, *rest, **more)

    def adding(self, operation, pointers, values, mask, *rest):
        work.atomics += np.count_nonzero(mask.data)
        return atomic(self, operation, pointers, values, mask, *rest)

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if not function.is_view:
                work.operations.append((function.__name__.partition(".")[0], result.nbytes))
            return result

    def reads(x):
        addresses, storage = np.concatenate(work.loads), x.untyped_storage()
        inside = (addresses >= storage.data_ptr()) & (addresses < storage.data_ptr() + len(storage))
        return np.count_nonzero(inside) / x.numel()

    work.reads, work.counting = reads, Operations()
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launching)
    monkeypatch.setattr(builder, "create_masked_load", loading)
    monkeypatch.setattr(builder, "create_atomic_rmw", adding)
    return work


def normal(*shape, dtype=F32):
    values = np.random.default_rng(0).normal(0.5, 2, shape)
    values.flat[::7], values.flat[3:60:19] = 0, [np.nan, -np.inf, 1e-8]
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def flags(*shape):
    return torch.tensor(np.random.default_rng(1).random(shape) < 0.7, device=DEVICE)


def assert_describes(summary, x, axis=-1, mask=None):
    values = x.float().cpu().numpy()
    values = np.moveaxis(values, axis, -1) if values.ndim > 1 else values.reshape(-1, 1)
    values = (values if mask is None else values[mask.cpu().numpy()]).reshape(-1, values.shape[-1])
    statistics, finite = found(summary), np.ma.masked_invalid(values)
    saturated = np.sum((finite <= -2) | (finite >= 3)) / values.size
    assert statistics.pop("saturated_fraction") == saturated
    assert_statistics(statistics, values)
    assert_exact(summary, values, 64)
    totals = summary.totals
    np.testing.assert_array_equal(totals["unit_nonzero"], np.count_nonzero(values, 0))
    np.testing.assert_array_equal(totals["unit_finite"], finite.count(0))
    np.testing.assert_array_equal(totals["unit_low"], finite.min(0).filled(np.inf))
    np.testing.assert_array_equal(totals["unit_high"], finite.max(0).filled(-np.inf))
    magnitude = np.abs(finite).sum(0, "float64").filled(0)
    # As on every path, sums are in float32, scaled by the tensor's largest value.
    np.testing.assert_allclose(totals["unit_magnitude"], magnitude, 1e-5, 1e-37 * magnitude.max())


# The tensor, the axis of its units, its mask, and what must be copied first.
LAYOUTS = {
    "rows of several tiles": lambda: (normal(140, 72, dtype=BF16), -1, None, ""),
    "an odd width": lambda: (normal(3, 15, 67, dtype=F16), -1, flags(3, 15), ""),
    "few units": lambda: (normal(300, 3), -1, flags(300), ""),
    "long rows": lambda: (normal(3, 2051, dtype=BF16), -1, None, ""),
    "a vector": lambda: (normal(300), -1, flags(300), ""),
    "channels first": lambda: (normal(2, 9, 12, 12, dtype=BF16), 1, None, ""),
    "channels first, masked": lambda: (normal(2, 5, 40), -2, flags(2, 40), ""),
    "permuted": lambda: (normal(2, 5, 6, 7, dtype=F16).permute(0, 2, 3, 1), -1, flags(2), ""),
    "transposed": lambda: (normal(9, 30).T, -1, None, ""),
    "heads": lambda: (normal(2, 6, 3, 24, dtype=BF16), -1, flags(2, 6), ""),
    "time first": lambda: (normal(6, 4, 24).transpose(0, 1), -1, flags(4, 6), "mask"),
    "heads first": lambda: (normal(2, 3, 6, 24).transpose(1, 2), -1, flags(2, 6), "mask"),
    "a slice of the units": lambda: (normal(20, 72, dtype=BF16)[:, 3:27], -1, None, ""),
    "a slice of the tokens": lambda: (normal(3, 9, 24)[:, 2:], -1, flags(3, 7), ""),
    "broadcast": lambda: (normal(3, 1, 24).expand(3, 10, 24), -1, None, ""),
    "every other unit": lambda: (normal(9, 48, dtype=BF16)[:, ::2], -1, flags(9), "tensor"),
    "cropped": lambda: (normal(2, 5, 5, 8, dtype=F16)[:, 1:, 1:], -1, None, "tensor"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout(name, kernel):
    x, axis, mask, _ = LAYOUTS[name]()
    assert_describes(read(kernel.summarize(x, EVERYTHING, axis, mask)), x, axis, mask)
    assert read(kernel.count_nonfinite(x)) == int((~x.isfinite()).sum())


@only_interpreted
@pytest.mark.parametrize("name", LAYOUTS)
def test_two_launches_two_reads_and_no_wider_copy(name, kernel, work):
    x, axis, mask, copied = LAYOUTS[name]()
    kept = 1 if mask is None else mask.float().mean().item()
    with work.counting:
        kernel.summarize(x, EVERYTHING, axis, mask)
    rows = x.numel() // (x.shape[axis] if x.dim() > 1 else 1)
    copies = {"": [], "mask": [("clone", rows)], "tensor": [("clone", x.numel() * x.itemsize)]}
    assert work.operations[:-1] == copies[copied] and work.operations[-1][0] == "empty"
    assert work.launches == ["by_rows", "by_units"]
    assert work.reads(x) == pytest.approx(0 if copied == "tensor" else 2 * kept)


@only_interpreted
def test_statistics_of_rows_and_the_guards_count_take_one_read(kernel, work):
    x = normal(70, 72, dtype=BF16)
    kernel.summarize(x, STATISTICS["kurtosis"].needs, -1, None)
    assert work.reads(x) == 1
    assert read(kernel.count_nonfinite(x.T)) == 2
    assert work.reads(x) == 2 and work.launches[2:] == ["count_nonfinite"]


@only_interpreted
@pytest.mark.parametrize("relu", [False, True])
def test_few_values_take_an_atomic_addition_even_beside_outliers(relu, kernel, work):
    x = torch.tensor(np.random.default_rng(0).normal(size=(512, 64)), dtype=BF16)
    x[::50, 3] = 1e9
    cells = len(read(kernel.summarize(x.relu() if relu else x, Needs(bins=64), -1, None)).grid[0])
    assert work.atomics <= 3 * cells + 20 < x.numel() / 10  # three programs add their tables


def test_memory_and_programs_at_real_sizes(monkeypatch):
    """No shape is a reason to compile, beyond the choice among a few tiles."""
    variants, sizes, empty = set(), [], torch.empty

    class Launches:
        def __getitem__(self, grid):
            return lambda *args, **_: variants.add(args[-5:])

    monkeypatch.setattr(launch, "by_rows", {(n,): lambda *_, **__: None for n in range(1025)})
    monkeypatch.setattr(launch, "by_units", Launches())
    monkeypatch.setattr(launch, "_most_programs", lambda device: 1024)
    monkeypatch.setattr(launch, "_plan", launch.Plan)  # so that none is kept
    resnet = [(64, 112 >> at, 112 >> at, units << at) for at in range(5) for units in (64, 128)]
    tokens = [(8, length, units) for length in (1, 16, 999, 1024) for units in (768, 3072, 50257)]
    tensors = [empty(shape, dtype=BF16, device="meta") for shape in [*resnet, *tokens]]
    monkeypatch.setattr(torch, "empty", lambda n, **o: sizes.append(4 * n) or empty(n, **o))
    for x in tensors:
        x, _, shape = devices.arrange(x, -1, None)
        launch.summarize(x, None, shape, shape.tile(0), EVERYTHING)
        assert sizes[-1] <= 201 * 1024 + 24 * x.shape[-1]
    assert len(variants) == 3


def test_rows_that_grow_and_shrink_from_block_to_block(kernel):
    """Each row's moments follow its scale and its mean, since it is read only once."""
    rng, hard = np.random.default_rng(0), hard_tensors()
    blocks = [(0, 1e-30), (0, 1), (1000, 0.1), (-1e30, 1e29), (0, 0), (np.nan, 0), (5, 0)]
    rows = [
        np.concatenate([rng.normal(*blocks[at], 64) for at in order])
        for order in [(0, 1, 3), (3, 1, 0), (5, 2, 2), (4, 0, 5), (6, 5, 6), (2, 1, 2), (6, 6, 2)]
    ]
    rows += [hard[name].ravel()[:192] for name in ("narrow", "widest", "tiny")]
    for row in rows:
        x = torch.tensor(row[None], dtype=F32, device=DEVICE)
        assert_describes(read(kernel.summarize(x, EVERYTHING, -1, None)), x)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_value_of_a_short_float(dtype, kernel):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype).reshape(-1, 1024)
    x, _, shape = devices.arrange(x, -1, None)
    with np.errstate(all="ignore"):
        reduced = launch.summarize(x, None, shape, devices.Tile(8, 1024, True, 8), Needs(bins=64))
    values, grid = x.float().cpu().numpy().astype("float64"), read(reduced).grid
    values = np.sort(values[np.isfinite(values)])
    counts = values.searchsorted(grid.highs) - values.searchsorted(grid.lows)
    assert grid.counts.tolist() == counts.tolist() and counts.sum() == len(values)


@pytest.mark.parametrize("strides", [(2**30 + 8, 1), (1, 2**30 + 8)])
def test_offsets_beyond_32_bits(strides, kernel):
    x = torch.empty(2**31 + 32, dtype=BF16, device=DEVICE).as_strided((3, 3), strides)
    x.copy_(torch.arange(9).reshape(3, 3))  # the rest is never touched, and takes no memory
    assert_describes(read(kernel.summarize(x, EVERYTHING, -1, None)), x)


def test_a_job_never_takes_more_tiles_than_it_can_count(kernel, monkeypatch):
    assert by_units.MOST_TILES_IN_A_JOB << 16 < 2**31
    monkeypatch.setattr(launch, "MOST_TILES_IN_A_JOB", 1)
    monkeypatch.setattr(launch, "_plan", launch.Plan)
    x = normal(130, 24)
    assert_describes(read(kernel.summarize(x, EVERYTHING, -1, None)), x)


def test_a_tensor_without_a_value_that_counts(kernel):
    x = torch.full((4, 3), torch.nan, device=DEVICE)
    for mask, size in [(None, 12), (torch.zeros(4, dtype=torch.bool), 0)]:
        summary = read(kernel.summarize(x, EVERYTHING, -1, mask))
        assert (summary.size, summary.finite, summary.grid) == (size, 0, None)
        assert (summary.low, summary.high) == (np.inf, -np.inf)


def test_what_is_left_to_the_general_code(kernel):
    x = torch.ones((4, 3), device=DEVICE)
    cases = [(x.double(), Needs()), (x[:0], Needs()), (x[:1, :1].expand(2**16, 2**16), Needs())]
    cases += [(x, Needs(bins=257)), (x, Needs(functions=(RowFunction("own", len),)))]
    assert [kernel.summarize(tensor, needs, -1, None) for tensor, needs in cases] == [None] * 5


def test_the_kernels_compile_for_ampere_and_hopper(tmp_path):
    cases = ["90,bf16,32,64,1,8", "80,fp16,128,8,0,1,mask,ranges"]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-W", "error", Path(__file__).with_name("ahead_of_time.py"), *cases]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert [facts["vector loads"] for facts in results[cases[0]].values()] == [True] * 3
    for facts in (facts for case in cases for facts in results[case].values()):
        assert facts["spilled"] <= 64 and facts["shared"] <= 16 * 1024, results
        assert facts["specialized"] == [], results
