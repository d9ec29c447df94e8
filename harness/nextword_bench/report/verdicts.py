"""Derivation of findings from the verdicts of `guard` and `compare`."""

from collections import Counter
from typing import get_args

from nextword_bench.report.findings import (
    ComparisonFinding,
    ComparisonNote,
    ComparisonOutcome,
    ComparisonSummary,
    HotspotFinding,
    Severity,
    VerdictAlert,
)
from nextword_bench.report.grouping import group_by
from nextword_bench.report.labels import CaseLabel, label_cases
from nextword_bench.results.verdicts import Comparison, Verdict, VerdictKind


def get_severity_rank(verdict: Verdict) -> tuple[bool, int]:
    """Return a sort key that puts the most severe verdict first. One of any kind can be a failure."""
    return get_verdict_severity(verdict) is not Severity.ERROR, get_args(VerdictKind).index(verdict.verdict)


def get_verdict_severity(verdict: Verdict) -> Severity:
    if verdict.verdict == "base_failed" or verdict.is_failure(strict=False):
        return Severity.ERROR
    if verdict.verdict == "unchanged":
        return Severity.INFO
    return Severity.SUCCESS if verdict.verdict in ("ok", "improved") else Severity.WARNING


def group_verdicts_by_case(comparison: Comparison) -> list[list[Verdict]]:
    """Return the verdicts of each case. The cases, and the verdicts of each, are the most severe first."""
    return group_by(sorted(comparison.verdicts, key=get_severity_rank), lambda verdict: verdict.case)


def label_verdict_cases(comparison: Comparison) -> dict[str, CaseLabel]:
    """Return the label of each case of `comparison`, by id."""
    return label_cases((verdict.case for verdict in comparison.verdicts), comparison.cases)


def summarize_comparison(comparison: Comparison) -> ComparisonSummary:
    """Determine the overall outcome of `comparison` and the verdicts that cause it."""
    verdicts = comparison.verdicts
    regressions = [verdict for verdict in verdicts if verdict.verdict == "regressed"]
    base_failures = [verdict for verdict in verdicts if verdict.verdict == "base_failed"]
    broken_verdicts = [verdict for verdict in verdicts if verdict.broken]
    removals = [verdict for verdict in verdicts if verdict.is_removed and verdict.verdict == "missing"]
    if regressions:
        return ComparisonSummary(comparison, ComparisonOutcome.REGRESSED, regressions)
    if base_failures and not broken_verdicts and not removals:
        return ComparisonSummary(comparison, ComparisonOutcome.BASE_FAILED, base_failures)
    if not comparison.has_checked_case:
        return ComparisonSummary(comparison, ComparisonOutcome.NOTHING_COMPARED, [])
    if broken_verdicts:
        return ComparisonSummary(comparison, ComparisonOutcome.CASE_FAILED, broken_verdicts)
    if removals:
        return ComparisonSummary(comparison, ComparisonOutcome.REMOVED, removals)
    if any(verdict.verdict in ("missing", "inconclusive") for verdict in verdicts):
        return ComparisonSummary(comparison, ComparisonOutcome.INCONCLUSIVE, [])
    if all(verdict.verdict == "unchanged" for verdict in verdicts):
        return ComparisonSummary(comparison, ComparisonOutcome.ALL_UNCHANGED, [])
    return ComparisonSummary(comparison, ComparisonOutcome.NO_REGRESSION, [])


def count_cases_by_verdict(comparison: Comparison) -> Counter[VerdictKind]:
    """Count every case under its most severe verdict. The keys are in descending order of severity."""
    return Counter(verdicts[0].verdict for verdicts in group_verdicts_by_case(comparison))


def list_alerts(comparison: Comparison) -> list[VerdictAlert]:
    """Return an alert for each verdict other than `ok` and `unchanged`, the most severe first."""
    verdicts = sorted(comparison.verdicts, key=get_severity_rank)
    labels = label_verdict_cases(comparison)
    return [
        VerdictAlert(verdict, labels[verdict.case], get_verdict_severity(verdict))
        for verdict in verdicts
        if verdict.verdict not in ("ok", "unchanged")
    ]


def list_notes(comparison: Comparison) -> list[ComparisonNote]:
    """Return the stored notes, with a label in place of a case id that prefixes one."""
    labels = label_verdict_cases(comparison)
    notes = []
    for note in comparison.notes:
        prefix, separator, text = note.partition(": ")
        notes.append(ComparisonNote(labels[prefix].text + separator + text if prefix in labels else note))
    return notes


def list_comparison_findings(comparison: Comparison) -> list[ComparisonFinding]:
    """Return the summary, the hotspots, and the alerts except a regression that the summary states."""
    summary = summarize_comparison(comparison)
    alerts = list_alerts(comparison)
    if summary.outcome is ComparisonOutcome.REGRESSED:
        alerts = [alert for alert in alerts if alert.verdict is not summary.causes[0]]
    return [summary, *_find_hotspots(comparison), *alerts]


def _find_hotspots(comparison: Comparison) -> list[HotspotFinding]:
    findings = []
    labels = label_verdict_cases(comparison)
    for case_deltas in group_by(comparison.hotspot_deltas, lambda delta: delta.case):
        # The deltas of a kind are stored in descending order.
        largest_deltas = [deltas[0] for deltas in group_by(case_deltas, lambda delta: delta.kind)]
        findings.append(HotspotFinding(labels[case_deltas[0].case], largest_deltas))
    return findings
