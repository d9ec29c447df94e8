"""Reading a saved run."""

import shutil

import pytest

import nextword_bench as nb
from nextword_bench.results.reader import RunReader, read_measurements
from project_paths import STORED_DIRECTORY
from synthetic_runs import make_measurements, write_run


def test_measurements_round_trip(tmp_path):
    measurements = make_measurements([1.5, 2.25, 1e-3, 4e6], nats=float("inf"))
    run = write_run(tmp_path, {"hf": measurements})
    (record,) = run.cases
    reader = RunReader(tmp_path)
    assert read_measurements(tmp_path, run) == {(1, record.id): measurements.values}
    assert reader.get_case_values(record) == {
        metric: value for metric, value, sample, _ in measurements.values if sample is None
    }
    assert reader.get_sample_values(1, record.id, "ttft_ms") == {
        sample: value for metric, value, sample, _ in measurements.values if metric == "ttft_ms"
    }
    assert reader.get_sample_values(2, record.id, "ttft_ms") == {}


def test_results_without_row_count_must_contain_every_case(tmp_path):
    path = shutil.copytree(STORED_DIRECTORY / "run-1", tmp_path / "run") / "results.csv"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:5]))
    with pytest.raises(nb.UsageError, match="truncated"):
        nb.read(path.parent)


def test_crlf_checkout_is_read_unchanged(tmp_path):
    run = write_run(tmp_path, {"hf": make_measurements([100] * 6), "cached": make_measurements([50] * 6)})
    table, measurements = nb.read(tmp_path), read_measurements(tmp_path, run)
    for name in ("run.json", "samples.csv", "results.csv"):
        path = tmp_path / name
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert nb.read(tmp_path).equals(table)
    assert read_measurements(tmp_path, run) == measurements
