"""The `compare` command, the verdict rules that it shares with `guard`, and the exports."""

import json
import subprocess
import sys
from typing import NamedTuple
from xml.etree import ElementTree

import pandas as pd
import pytest

from nextword_bench.cli.main import main
from nextword_bench.config.thresholds import RegressionLimits
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.results import exports
from nextword_bench.results.reader import read_measurements, read_run
from nextword_bench.results.verdicts import classify_time_ratio, compare_metrics
from synthetic_runs import make_measurements, simulate_run, write_run


class CompareResult(NamedTuple):
    exit_code: int
    table: pd.DataFrame
    output: str

    @property
    def verdicts(self):
        """The last case's verdicts by metric."""
        return dict(zip(self.table.metric, self.table.verdict, strict=True))


def make_samples(time_factor=1.0, **case_values):
    return make_measurements([time_factor * (100 + sample / 10) for sample in range(8)], **case_values)


@pytest.fixture
def run_compare(tmp_path, capsys):
    """A function that writes two runs from their measurements by decoder, and compares them."""

    def compare_measurements(base, new, *flags, base_settings=None, **new_settings):
        write_run(tmp_path / "base", base, **(base_settings or {}))
        write_run(tmp_path / "new", new, **new_settings)
        directories = [str(tmp_path / "base"), str(tmp_path / "new")]
        exit_code = main(["compare", *directories, "--out", str(tmp_path / "out"), *flags])
        return CompareResult(
            exit_code, pd.read_csv(tmp_path / "out" / "verdicts.csv"), capsys.readouterr().out
        )

    return compare_measurements


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [
        ((1.06, 1.01, 1.11), "regressed"),
        ((1.06, 0.99, 1.09), "inconclusive"),
        ((1.04, 1.02, 1.06), "ok"),
        ((1.00, 0.90, 1.11), "inconclusive"),
        ((0.90, 0.85, 0.95), "improved"),
        ((0.90, 0.80, 1.02), "ok"),
        ((2.00,), "inconclusive"),
    ],
)
def test_time_ratio_classification(ratio, expected):
    assert classify_time_ratio(Estimate(*ratio), 0.05) == expected


@pytest.mark.parametrize(
    ("metric", "base", "new", "expected"),
    [
        ("top3", 0.30, 0.28, "regressed"),
        ("top3", 0.30, 0.32, "improved"),
        ("perplexity", 100, 103, "regressed"),
        ("tokens_fed", 47, 632, "regressed"),
        ("model_memory_mb", 400, 480, "regressed"),
        ("decode_memory_mb", 0, 0.3, "ok"),
        ("decode_memory_mb", 0, 3, "regressed"),
        ("forward_calls", 16, None, "missing"),
    ],
)
def test_metric_verdict_follows_direction_and_noise_floor(metric, base, new, expected):
    new_values = {} if new is None else {metric: new}
    (verdict,) = compare_metrics("case", {metric: base}, new_values, RegressionLimits())
    assert verdict.verdict == expected


@pytest.mark.parametrize(
    ("time_factor", "flags", "expected_verdict", "expected_exit_code"),
    [
        (1.0, [], "inconclusive", 0),
        (1.5, [], "inconclusive", 0),
        (1.5, ["--strict"], "inconclusive", 1),
        (2.5, [], "regressed", 1),
        (1.0, ["--drift", "3%"], "ok", 0),
        (1.1, ["--drift", "3%"], "regressed", 1),
    ],
)
def test_time_regresses_only_beyond_drift(
    run_compare, time_factor, flags, expected_verdict, expected_exit_code
):
    result = run_compare({"cached": make_samples()}, {"cached": make_samples(time_factor)}, *flags)
    assert (result.exit_code, result.verdicts["latency_ms"]) == (expected_exit_code, expected_verdict)


@pytest.mark.parametrize(
    ("decoder", "expected_advice"),
    [("cached", "time hf beside it in both runs to cancel the drift, use"), ("hf", "use")],
)
def test_unadjusted_time_states_next_step(run_compare, decoder, expected_advice):
    output = run_compare({decoder: make_samples()}, {decoder: make_samples()}).output
    expected_note = (
        f"noise and drift between the runs could hide a slowdown of 101%; {expected_advice} `guard`, "
        "or on a quiet machine lower --drift from 100%"
    )
    assert expected_note in output


@pytest.mark.parametrize(("time_factor", "expected"), [(1.0, "ok"), (1.3, "regressed")])
def test_reference_case_cancels_drift(run_compare, time_factor, expected):
    base = {"hf": make_samples(), "cached": make_samples()}
    new = {"hf": make_samples(1.2), "cached": make_samples(1.2 * time_factor)}
    assert run_compare(base, new).verdicts["latency_ms"] == expected


def test_different_machines_are_compared_on_counters_only(run_compare):
    base, new = {"cached": make_samples(tokens_fed=60)}, {"cached": make_samples(9, tokens_fed=600)}
    result = run_compare(base, new, machine="Other")
    assert result.exit_code == 1
    assert (result.verdicts["latency_ms"], result.verdicts["tokens_fed"]) == ("inconclusive", "regressed")
    assert "Test CPU and is now Other" in result.output


@pytest.mark.parametrize(
    ("setting", "value"),
    [("threads", 1), ("strategy", "num_beams=4"), ("prompt_tokens", 8), ("new_tokens", 8)],
)
def test_runs_without_common_case_fail_and_name_differing_setting(run_compare, tmp_path, setting, value):
    result = run_compare({"cached": make_samples(9)}, {"cached": make_samples()}, **{setting: value})
    assert result.exit_code == 1
    assert f"has it with {setting} = {value}" in result.output
    assert result.output.splitlines()[-1].startswith("Nothing was compared")
    assert sorted(result.table.verdict) == ["missing", "new"]
    assert result.table.ratio.isna().all()
    assert ElementTree.parse(tmp_path / "out" / "junit.xml").find(".//failure") is not None


@pytest.mark.parametrize("status", ["failed", "mismatch"])
@pytest.mark.parametrize(("flags", "expected_exit_code"), [([], 0), (["--strict"], 1)])
def test_base_failure_fails_only_under_strict(tmp_path, capsys, status, flags, expected_exit_code):
    base, new = (simulate_run(tmp_path / name, {"decoder": ["cached", "naive"]}) for name in ("base", "new"))
    run = read_run(base)
    run.cases[1].status = status
    (base / "run.json").write_bytes(run.to_json())
    arguments = ["compare", base, new, "--drift", "0%", "--out", tmp_path / "out", *flags]
    assert main(list(map(str, arguments))) == expected_exit_code
    table = pd.read_csv(tmp_path / "out" / "verdicts.csv")
    assert table.verdict[table.verdict != "ok"].tolist() == ["base_failed"]
    assert "base failed" in capsys.readouterr().out.splitlines()[-1]


def test_suite_sets_thresholds_and_budgets(run_compare):
    limits = {"thresholds": {"model_memory_mb": "50%"}, "at_most": {"model_memory_mb": 600}}
    base, new = {"cached": make_samples()}, {"cached": make_samples(model_memory_mb=650)}
    result = run_compare(base, new, base_settings=limits, **limits)
    assert result.verdicts["model_memory_mb"] == "ok"
    assert result.verdicts["model_memory_mb at most"] == "regressed"


@pytest.mark.slow
def test_join_adds_verdicts_once_and_preserves_run_data(tmp_path):
    base, new = tmp_path / "base", tmp_path / "new"
    write_run(base, {"cached": make_samples()})
    write_run(new, {"cached": make_samples()})
    original_files = {path: path.read_bytes() for path in new.iterdir()}
    exit_codes = [
        main(["compare", str(base), str(new), flag, str(new)]) for flag in ("--out", "--join", "--join")
    ]
    assert exit_codes == [2, 0, 2]
    assert all(path.read_bytes() == data for path, data in original_files.items())
    page = (new / "index.html").read_text()
    assert "Verdicts" in page
    assert "Task: generate" in page


@pytest.mark.slow
def test_pytest_benchmark_reads_export(tmp_path):
    run = write_run(tmp_path, {"cached": make_samples()})
    export_file = tmp_path / "export.json"
    export_file.write_bytes(exports.export_pytest_benchmark(run, read_measurements(tmp_path, run)))
    command = [
        sys.executable,
        "-m",
        "pytest_benchmark",
        "compare",
        export_file.name,
        "--columns=median,rounds",
    ]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert f"{run.cases[0].id} 100.3500 8" in " ".join(output.split())
    assert len(json.loads(export_file.read_text())["benchmarks"][0]["stats"]["data"]) == 8
