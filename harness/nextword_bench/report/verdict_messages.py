"""Formatting of the verdicts of `guard` and `compare` as sentences."""

import shlex

from nextword_bench.report.findings import ComparisonOutcome, ComparisonSummary, HotspotFinding, VerdictAlert
from nextword_bench.report.formatting import (
    format_amount,
    format_count,
    format_number,
    format_relative_amount,
)
from nextword_bench.report.verdicts import count_cases_by_verdict, label_verdict_cases, summarize_comparison
from nextword_bench.results.verdicts import STATUS_METRIC, Comparison, Verdict


def describe_verdict(verdict: Verdict) -> str:
    """State the metric, the values and the note of `verdict`, without its case and its kind."""
    if verdict.metric == STATUS_METRIC:
        return verdict.note
    base = "?" if verdict.base is None else format_amount(verdict.base)
    values = f"{base} to {_format_new_value(verdict) or '?'}"
    change = format_relative_change(verdict)
    if verdict.is_budget:
        text = f"{verdict.metric} {verdict.base:g}, and it is {_format_new_value(verdict) or 'unknown'}"
    elif verdict.is_adjusted and verdict.base and verdict.new:
        text = (
            f"{verdict.metric} {change} adjusted for machine drift "
            f"(unadjusted: {values}, {format_change(verdict.new / verdict.base)})"
        )
    else:
        text = ", ".join(filter(None, [f"{verdict.metric} {values}", change]))
    if sample_size := format_sample_size(verdict):
        text += f", from {sample_size}"
    return f"{text}; {verdict.note}" if verdict.note else text


def format_change(ratio: float | None) -> str:
    """Format `ratio` as a signed percentage, or None as ""."""
    return "" if ratio is None else f"{ratio - 1:+.1%}"


def format_relative_change(verdict: Verdict) -> str:
    """Format the ratio of `verdict` as a signed percentage with its interval, or "" if it has none."""
    if verdict.low is None or verdict.high is None:
        return format_change(verdict.ratio)
    return f"{format_change(verdict.ratio)} ({format_change(verdict.low)} to {format_change(verdict.high)})"


def format_comparison_headline(comparison: Comparison) -> str:
    return format_comparison_summary(summarize_comparison(comparison))


def format_alert(alert: VerdictAlert) -> str:
    return _format_verdict_line(alert.verdict, alert.case_label.text)


def describe_failures(comparison: Comparison) -> str:
    """Return the headline of `comparison`, followed by a line for every failing verdict."""
    failures = [verdict for verdict in comparison.verdicts if verdict.is_failure(comparison.strict)]
    labels = label_verdict_cases(comparison)
    lines = [_format_verdict_line(verdict, labels[verdict.case].text) for verdict in failures]
    return "\n".join([format_comparison_headline(comparison), *lines])


def describe_case_counts(comparison: Comparison) -> str:
    """State the number of cases, and how many have each verdict as their most severe one."""
    counts = count_cases_by_verdict(comparison)
    totals = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    return f"{format_count(counts.total(), 'case')} against {comparison.base}{': ' if totals else ''}{totals}"


def describe_no_regression(comparison: Comparison) -> str:
    """Return the subject of a sentence on a `comparison` in which every regression, if any, was accepted."""
    has_acceptance = any(verdict.verdict == "accepted" for verdict in comparison.verdicts)
    return "No regression beyond those accepted" if has_acceptance else "No regression"


def format_sample_size(verdict: Verdict) -> str:
    """Format the calls and prompts on which `verdict` rests, or "" if they were not recorded."""
    if verdict.call_count is None:
        return ""
    calls = format_count(verdict.call_count, "call")
    return f"{calls} on {format_count(verdict.prompt_count, 'prompt')}" if verdict.prompt_count else calls


def format_comparison_summary(summary: ComparisonSummary) -> str:
    comparison, causes = summary.comparison, summary.causes
    scope = describe_case_counts(comparison)
    case_name = label_verdict_cases(comparison)[causes[0].case].text if causes else ""
    no_regression = describe_no_regression(comparison)
    match summary.outcome:
        case ComparisonOutcome.REGRESSED:
            return f"Regressed: {case_name}: {describe_verdict(causes[0])}. {scope}."
        case ComparisonOutcome.BASE_FAILED:
            return (
                f"The base failed in {format_count(len(causes), 'case')}, "
                f"where a regression would go unseen: {case_name}: {causes[0].note}. {scope}."
            )
        case ComparisonOutcome.NOTHING_COMPARED:
            return f"Nothing was compared. {scope}."
        case ComparisonOutcome.CASE_FAILED:
            return f"Broken: {case_name}: {causes[0].note}. {scope}."
        case ComparisonOutcome.REMOVED:
            return f"Removed: {case_name}: {causes[0].note}. {scope}."
        case ComparisonOutcome.INCONCLUSIVE:
            return f"{no_regression} was found, but some verdicts are inconclusive. {scope}."
        case ComparisonOutcome.ALL_UNCHANGED:
            return f"Nothing was timed: no case uses a changed file (--all times them anyway). {scope}."
        case ComparisonOutcome.NO_REGRESSION:
            return f"{no_regression} in {scope}."


def format_hotspots(finding: HotspotFinding) -> str:
    increases = [
        f"the {delta.kind} {delta.name}, by {format_number(delta.new_ms - delta.base_ms)} ms a call"
        for delta in finding.deltas
    ]
    return f"Largest time increases in {finding.case_label.text}: {'; '.join(increases)}."


def _format_verdict_line(verdict: Verdict, case_name: str) -> str:
    """State the kind, the case and the values of `verdict`, and how to accept a removal."""
    text = f"{verdict.verdict}: {case_name}: {describe_verdict(verdict)}"
    if verdict.is_removed and verdict.verdict == "missing":
        text += f"; if that is intended, use --accept {shlex.quote(f'{verdict.case}:missing')}"
    return text


def _format_new_value(verdict: Verdict) -> str:
    """Format `new`, or None as "". It is not rounded to or past a `base` that is shown exactly."""
    base, new = verdict.base, verdict.new
    if new is None:
        return ""
    if base is not None and (verdict.is_budget or base.is_integer()):
        return format_relative_amount(new, base)
    return format_amount(new)
