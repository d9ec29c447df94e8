"""Tests of the status line and the leaderboards."""

import math
from dataclasses import replace

import pytest

from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.builder import build_report, load_run_report
from nextword_bench.report.findings import DivergenceFinding, Severity
from nextword_bench.report.status import build_status
from nextword_bench.report.terminal import print_report
from nextword_bench.report.verdict_messages import describe_verdict
from nextword_bench.report.verdict_tables import build_verdict_table
from nextword_bench.results.verdicts import Comparison, Verdict
from synthetic_runs import make_measurements, simulate_run, write_run


def report_latencies(path, **latencies_by_decoder):
    write_run(path, {name: make_measurements(values) for name, values in latencies_by_decoder.items()})
    return load_run_report(path)


def report_grids(path, *grids):
    return load_run_report(simulate_run(path / "run", *({"new_tokens": 2} | grid for grid in grids)))


def read_cells(leaderboard):
    return {column.heading: column.cells for column in leaderboard.columns}


def test_accuracy_without_interval_is_not_called_insignificant(tmp_path):
    grid = {"task": "suggest", "model": ["ngram2", "gpt2"]}
    report = load_run_report(simulate_run(tmp_path / "run", grid, samples=2))
    expected_text = "gpt2 has the highest top-3 accuracy, 46.0% (too little text for an interval)"
    assert build_status(report)[0].text == expected_text


@pytest.mark.parametrize(
    ("latencies", "expected_severity", "expected_text"),
    [
        ([50] * 6, Severity.SUCCESS, "cached is 2.00x faster than hf"),
        ([200] * 6, Severity.INFO, "hf is 2.00x faster than cached"),
        ([100] * 6, Severity.INFO, "cached is not clearly faster or slower than hf (1.00x)"),
        ([200] * 2, Severity.INFO, "hf ran at 2.00x the speed of cached (too few samples for an interval)"),
    ],
)
def test_status_line_names_faster_decoder(tmp_path, latencies, expected_severity, expected_text):
    report = report_latencies(tmp_path, hf=[100] * 6, naive=[900] * len(latencies), cached=latencies)
    assert build_status(report) == [
        (expected_severity, f"{expected_text}, with the same tokens"),
        (Severity.SUCCESS, "3 cases ok"),
    ]
    labels = report.leaderboards[0].columns[0]
    assert labels.cells[-1] == "naive"
    assert (Severity.SUCCESS in labels.severities) == (expected_severity is Severity.SUCCESS)


def test_faster_decoder_with_wrong_or_inexact_output_does_not_win(tmp_path):
    report = report_latencies(tmp_path, hf=[100] * 6, fast=[10] * 6, naive=[20] * 6, cached=[50] * 6)
    _, fast, naive, _ = report.groups[0].results
    fast.record.status, naive.record.agreement_level = "mismatch", "inexact"
    report = build_report(report.runs, None)
    assert [statement.text for statement in build_status(report)] == [
        "Wrong output in 1 case: fast",
        "cached is 2.00x faster than hf, with the same tokens",
        "4 cases: 2 ok, 1 mismatch, 1 inexact",
    ]
    (leaderboard,) = report.leaderboards
    assert read_cells(leaderboard) == {
        "decoder": ["cached", "hf", "naive", "fast"],
        "speed-up": ["2.00x", "1x", "5.00x", ""],
        "latency": ["50.0 ms", "100 ms", "20.0 ms", ""],
        "agreement": ["100%", "reference", "100%", "mismatch"],
        "memory": ["510 MB", "510 MB", "510 MB", ""],
    }
    assert leaderboard.bar_lengths == pytest.approx([0.4, 0.2, 1, 0])


def test_mismatch_is_not_attributed_to_correct_parameters(tmp_path):
    report = report_grids(tmp_path, {"decoder": ["hf", "m.py:f"], "param": ["bits=8", "bits=2"]})
    report.groups[0].results[-1].record.status = "mismatch"
    problem, highlight, _ = build_status(build_report(report.runs, None))
    assert problem.text == "Wrong output in 1 case: m.py:f (bits=2)"
    assert highlight.text.startswith("m.py:f (bits=8) is ")
    assert highlight.text.endswith("; m.py:f is wrong in 1 other case")


def test_infinite_divergence_is_shown(tmp_path):
    report = report_latencies(tmp_path, hf=[100] * 6, cached=[200] * 6)
    for result, divergence in zip(report.groups[0].results, [0, math.inf], strict=True):
        result.metrics["kl_divergence"] = Estimate(divergence)
    assert read_cells(report.leaderboards[0])["KL"] == ["0", "inf"]


def test_suggest_on_one_model_leads_with_speedup(tmp_path):
    grid = {"task": "suggest", "model": "gpt2", "decoder": ["cached", "fast"]}
    run_directory = simulate_run(tmp_path / "run", grid, baseline="cached", slowdown={"fast": 0.25})
    report = load_run_report(run_directory)
    speedup = report.groups[0].results[1]["speedup"]
    expected_text = f"gpt2, fast is {speedup:.2f}x faster than cached, with the same suggestions"
    assert build_status(report)[0].text == expected_text


def test_status_line_names_lossy_dtype(tmp_path):
    report = report_grids(tmp_path, {"task": "quality", "dtype": ["float32", "bfloat16"]})
    (group,) = report.groups
    group.results[1].metrics.update(kl_divergence=Estimate(0.25), top1_agreement=Estimate(0.9))
    headlines = [DivergenceFinding(group, group.results[1], None)]
    expected_text = "cached (bfloat16): KL divergence 0.250 from float32, top-1 agreement 90%"
    assert build_status(replace(report, group_headlines=headlines))[0].text == expected_text


def test_decoders_without_baseline_are_ranked_by_latency(tmp_path):
    report = report_latencies(tmp_path, cached=[100] * 6, fast=[25] * 6)
    assert build_status(report)[0].text == "fast takes 25.0 ms per call on gpt2"
    (leaderboard,) = report.leaderboards
    assert (leaderboard.columns[0].cells, leaderboard.bar_lengths) == (["fast", "cached"], [1, 0.25])


def test_speedup_that_differs_from_median_latencies_is_explained(tmp_path):
    report = report_latencies(tmp_path, hf=[10, 10, 10, 90, 90, 90, 90], cached=[10] * 4 + [90] * 3)
    assert "paired speed-up is more reliable" in report.leaderboards[0].notes[0]


def test_winner_and_problems_are_in_leading_leaderboards(tmp_path):
    report = report_grids(
        tmp_path,
        {"decoder": ["hf", "cached"], "batch": range(1, 8)},
        {"decoder": ["m.py:wrong"], "batch": 6},
        {"decoder": ["fast"], "batch": 7},
        {"task": "suggest", "model": ["ngram2", "lstm"]},
    )
    assert len(report.other_leaderboards) == 4
    assert [leaderboard.columns[0].cells for leaderboard in report.leading_leaderboards] == [
        ["fast", "cached", "hf"],
        ["cached", "hf"],
        ["cached", "hf", "m.py:wrong"],
        ["lstm", "ngram2"],
    ]


def test_long_leaderboard_keeps_baseline_and_problem(tmp_path):
    decoders = ["hf", "m.py:broken", *(f"m.py:f{index}" for index in range(10))]
    (leaderboard,) = report_grids(tmp_path, {"decoder": decoders}).leaderboards
    assert leaderboard.columns[0].cells[6:] == ["hf", "m.py:broken"]
    assert leaderboard.notes == ["4 more in the full table."]


def test_different_workloads_are_listed_without_ranking(tmp_path):
    (leaderboard,) = report_grids(tmp_path, {"batch": [4, 1]}).leaderboards
    assert (read_cells(leaderboard)["case"], leaderboard.bar_lengths) == (["batch 4", "batch 1"], [])


def test_strategies_are_ranked_by_bleu_and_their_decoders_by_speed(tmp_path):
    grid = {"task": "translate", "strategy": ["greedy", "num_beams=4"], "decoder": ["hf", "cached"]}
    by_bleu, *by_speed = report_grids(tmp_path, grid).leaderboards
    assert [column.cells for column in by_bleu.columns[:2]] == [["num_beams=4", "greedy"], ["39.0", "36.0"]]
    assert [leaderboard.columns[0].cells for leaderboard in by_speed] == [["cached", "hf"]] * 2


def test_terminal_leads_with_status_and_leaderboard(tmp_path, capsys):
    print_report(report_latencies(tmp_path, hf=[100] * 6, cached=[50] * 6))
    status_line, _, _, title, _, _, winner, *_ = capsys.readouterr().out.splitlines()
    assert status_line == "cached is 2.00x faster than hf, with the same tokens"
    assert title.startswith("gpt2 · greedy")
    assert winner.split()[:2] == ["cached", "2.00x"]


@pytest.mark.parametrize(
    ("kinds", "expected_severity", "expected_text"),
    [
        (["regressed", "regressed"], Severity.ERROR, "1 of 2 cases regressed: latency +20.0% in a"),
        (
            ["inconclusive", "inconclusive"],
            Severity.WARNING,
            "No regression found; 1 of 2 cases inconclusive",
        ),
        (
            ["accepted", "inconclusive"],
            Severity.WARNING,
            "No regression beyond those accepted found; 1 of 2 cases inconclusive",
        ),
        (["improved", "ok"], Severity.SUCCESS, "No regression; 1 of 2 cases improved"),
        (["accepted", "ok"], Severity.SUCCESS, "No regression beyond those accepted"),
        (
            ["base_failed", "ok"],
            Severity.ERROR,
            "The base failed in 1 of 2 cases, so a regression would go unseen",
        ),
    ],
)
def test_comparison_status_counts_cases(kinds, expected_severity, expected_text):
    verdicts = [
        Verdict(case="a", metric=metric, ratio=1.2, verdict=kind)
        for metric, kind in zip(("latency_ms", "ttft_ms"), kinds, strict=True)
    ]
    verdicts.append(Verdict(case="b", metric="latency_ms", verdict="ok"))
    report = build_report([], Comparison(base="x", new="y", strict=False, verdicts=verdicts))
    assert build_status(report)[0] == (expected_severity, expected_text)


def test_value_below_minimum_is_not_called_over_budget():
    verdict = Verdict(case="a", metric="top3 at least", base=0.3, new=0.2, verdict="regressed")
    report = build_report([], Comparison(base="x", new="y", strict=False, verdicts=[verdict]))
    assert build_status(report)[0].text == "1 case regressed: top-3 accuracy outside its budget in a"


@pytest.mark.parametrize(
    ("metric", "base", "new", "expected"),
    [
        ("agreement", 1, 0.9996, "agreement 1 to 0.9996"),
        ("agreement at least", 0.9998, 0.9996, "agreement at least 0.9998, and it is 0.9996"),
        ("latency_ms at most", 100, 100.25, "latency_ms at most 100, and it is 100.25"),
        ("latency_ms at most", 100, 123.45, "latency_ms at most 100, and it is 123"),
        ("latency_ms", 100.2, 100.4, "latency_ms 100 to 100"),
    ],
)
def test_value_is_not_rounded_to_its_budget_or_base(metric, base, new, expected):
    verdict = Verdict(case="a", metric=metric, base=base, new=new, verdict="regressed")
    assert describe_verdict(verdict) == expected


def test_failures_lead_verdict_table():
    verdicts = [
        Verdict(case="noisy", metric="latency_ms", verdict="inconclusive"),
        Verdict(case="wrong", metric="status", verdict="new", broken=True),
        Verdict(case="unchecked", metric="ttft_ms", verdict="missing"),
        Verdict(case="unchecked", metric="hits at least", base=1, verdict="missing", broken=True),
    ]
    labels = build_verdict_table(Comparison(base="x", new="y", strict=False, verdicts=verdicts)).columns[0]
    assert labels.cells == ["unchecked", "wrong", "noisy"]
    assert labels.severities == [Severity.ERROR, Severity.ERROR, Severity.WARNING]
