"""The export in pytest-benchmark's format."""

import json

import numpy as np
import pytest
from pytest_benchmark.stats import Stats

from nextword_bench.results.exports import export_pytest_benchmark
from nextword_bench.results.reader import read_measurements
from synthetic_runs import make_measurements, write_run


@pytest.mark.parametrize("sample_count", [1, 2, 3, 6, 7, 8, 9, 30])
def test_statistics_match_pytest_benchmark(tmp_path, sample_count):
    latencies = np.random.default_rng(sample_count).lognormal(size=sample_count).tolist()
    run = write_run(tmp_path, {"hf": make_measurements(latencies)})
    (benchmark,) = json.loads(export_pytest_benchmark(run, read_measurements(tmp_path, run)))["benchmarks"]
    expected = Stats()
    expected.data = benchmark["stats"]["data"]
    fields = set(Stats.fields) - {"hd15iqr"}  # pytest-benchmark may take it from above the outlier threshold
    assert {name: benchmark["stats"][name] for name in fields} == pytest.approx(
        {name: getattr(expected, name) for name in fields}
    )
