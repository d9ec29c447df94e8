"""Tests of which findings a report has, and of their order and severity. No wording is involved."""

import pytest

from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.builder import build_report, load_run_report
from nextword_bench.report.findings import (
    AccuracyFinding,
    CaseProblem,
    ComparisonOutcome,
    ComparisonSummary,
    NothingMeasured,
    Severity,
    SpeculationFinding,
    SpeedupDecline,
    SpeedupDirection,
    SpeedupFinding,
    classify_speedup,
)
from nextword_bench.results.merge import group_shards
from nextword_bench.results.reader import RunReader
from nextword_bench.results.verdicts import Comparison, Verdict
from synthetic_runs import simulate_run


def make_verdict(kind, case="c", **fields):
    return Verdict(case=case, metric="latency_ms", verdict=kind, **fields)


def make_comparison(*verdicts):
    return Comparison(base="a", new="b", strict=False, verdicts=list(verdicts))


def test_problems_precede_headline_of_every_group(tmp_path):
    report = load_run_report(
        simulate_run(
            tmp_path / "run",
            {"decoder": ["hf", "cached", "fast", "m.py:f", "m.py:broken", "m.py:wrong"], "new_tokens": 2},
            {"task": "suggest", "model": ["ngram2", "lstm"]},
        )
    )
    mismatch, failure, *highlights = [report.headline, *report.findings]
    assert [type(mismatch), type(failure)] == [CaseProblem, CaseProblem]
    assert [mismatch.results[0].label, failure.results[0].label] == ["m.py:wrong", "m.py:broken"]
    assert [(type(finding), finding.result.label) for finding in highlights] == [
        (SpeedupFinding, "fast"),
        (AccuracyFinding, "lstm"),
        (SpeculationFinding, "fast"),
        (SpeedupFinding, "cached"),
        (SpeedupFinding, "m.py:f"),
    ]
    assert (mismatch.severity, highlights[0].severity) == (Severity.ERROR, Severity.SUCCESS)
    assert not report.passed


def test_speedup_decline_precedes_highlights(tmp_path):
    grid = {"decoder": ["hf", "cached"], "new_tokens": 2}
    earlier = simulate_run(tmp_path / "earlier", grid, day=1)
    later = simulate_run(tmp_path / "later", grid, day=2, slowdown={"cached": 1.5})
    report = build_report(group_shards([RunReader(earlier), RunReader(later)]), None)
    assert [type(report.headline), *map(type, report.findings)] == [SpeedupDecline, SpeedupFinding]
    assert [result["speedup"] for result in report.headline.series.results] == pytest.approx(
        [2, 2 / 1.5], rel=0.05
    )


def test_empty_report_does_not_pass():
    report = build_report([], None)
    assert (report.headline, report.passed) == (NothingMeasured(None), False)


@pytest.mark.parametrize(
    ("verdicts", "expected_outcome", "expected_severity"),
    [
        (
            [make_verdict("base_failed"), make_verdict("regressed")],
            ComparisonOutcome.REGRESSED,
            Severity.ERROR,
        ),
        ([make_verdict("base_failed"), make_verdict("ok")], ComparisonOutcome.BASE_FAILED, Severity.ERROR),
        ([make_verdict("new")], ComparisonOutcome.NOTHING_COMPARED, Severity.ERROR),
        (
            [make_verdict("new", broken=True), make_verdict("ok")],
            ComparisonOutcome.CASE_FAILED,
            Severity.ERROR,
        ),
        ([make_verdict("missing"), make_verdict("ok")], ComparisonOutcome.INCONCLUSIVE, Severity.INFO),
        ([make_verdict("improved")], ComparisonOutcome.NO_REGRESSION, Severity.INFO),
    ],
)
def test_comparison_outcome_follows_verdicts(verdicts, expected_outcome, expected_severity):
    headline = build_report([], make_comparison(*verdicts)).headline
    assert isinstance(headline, ComparisonSummary)
    assert (headline.outcome, headline.severity) == (expected_outcome, expected_severity)


def test_only_headline_regression_is_omitted_from_alerts():
    # The id of the second case is a suffix of the first, so its text occurs in the headline too.
    first, second = make_verdict("regressed", "a/c"), make_verdict("regressed", "c")
    report = build_report([], make_comparison(first, second))
    assert report.headline.causes[0] == first
    assert [alert.verdict for alert in report.findings] == [second]


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [
        (Estimate(1.1, 1.01, 1.2), SpeedupDirection.FASTER),
        (Estimate(1.1, 1.004, 1.2), SpeedupDirection.NOT_SIGNIFICANT),  # the bound is shown as 1.00
        (Estimate(0.9, 0.8, 0.99), SpeedupDirection.SLOWER),
        (Estimate(5), SpeedupDirection.NO_INTERVAL),
    ],
)
def test_speedup_is_classified_by_its_interval(ratio, expected):
    assert classify_speedup(ratio) is expected
