"""Every planted fault is named at its layer, and no healthy network gets a finding."""

import runpy
from pathlib import Path

import pytest

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "diagnosis.py"))
CASES = BENCHMARK["FAULTY"] | BENCHMARK["HEALTHY"]


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    found = BENCHMARK["findings"](CASES[name], epochs=3)
    assert BENCHMARK["is_right"](CASES[name], found), found
