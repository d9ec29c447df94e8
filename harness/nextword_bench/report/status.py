"""The status of a report: one line with its outcome, and a few short statements below it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.builder import Report
from nextword_bench.report.findings import (
    AccuracyFinding,
    CaseProblem,
    ComparisonOutcome,
    DivergenceFinding,
    Finding,
    LatencyFinding,
    MissingShards,
    NothingMeasured,
    Severity,
    SpeedupDecline,
    SpeedupDirection,
    SpeedupFinding,
    Statement,
    TranslationFinding,
    UnfinishedCases,
    classify_speedup,
)
from nextword_bench.report.formatting import (
    format_count,
    format_divergence,
    format_floored_percentage,
    format_number,
    format_percentage,
    format_range,
    format_ratio,
)
from nextword_bench.report.labels import get_metric_label
from nextword_bench.report.messages import (
    SHORT_TEXT_CAVEAT,
    describe_same_output,
    format_agreement_clause,
    format_finding,
)
from nextword_bench.report.result_group import CaseResult
from nextword_bench.report.verdict_messages import describe_case_counts, describe_no_regression, format_change
from nextword_bench.report.verdicts import count_cases_by_verdict, label_verdict_cases, summarize_comparison
from nextword_bench.results.verdicts import STATUS_METRIC, Comparison

_MAX_HIGHLIGHTS = 3
_MAX_NAMED_SERIES = 2
_PROBLEM_PREFIXES = {"mismatch": "Wrong output", "failed": "Failed", "unverified": "Unverified"}


def build_status(report: Report) -> list[Statement]:
    """Return the statements that lead `report`. The first is the status line: a failure, or the winner."""
    findings = [report.headline, *report.findings]
    alerts = [
        *_describe_problems([finding for finding in findings if isinstance(finding, CaseProblem)]),
        *(
            Statement(finding.severity, format_finding(finding).removesuffix("."))
            for finding in findings
            if isinstance(finding, MissingShards | UnfinishedCases | SpeedupDecline | NothingMeasured)
        ),
    ]
    statements = [*alerts, *map(_describe_highlight, report.group_headlines[:_MAX_HIGHLIGHTS])]
    if report.comparison:
        statements.append(describe_comparison(report.comparison))
    statements.sort(key=lambda statement: statement.severity is not Severity.ERROR)
    if report.groups:
        statements.append(_count_cases(report))
    elif report.comparison:
        statements.append(Statement(Severity.INFO, describe_case_counts(report.comparison)))
    return statements


def describe_comparison(comparison: Comparison) -> Statement:
    """State the outcome of a `guard` or a `compare`, in terms of cases."""
    summary = summarize_comparison(comparison)
    counts = count_cases_by_verdict(comparison)

    def format_fraction(count: int) -> str:
        cases = format_count(counts.total(), "case")
        return cases if count == counts.total() else f"{count} of {cases}"

    cause_count = len({verdict.case for verdict in summary.causes})
    match summary.outcome:
        case ComparisonOutcome.REGRESSED:
            cause = summary.causes[0]
            text = f"{format_fraction(cause_count)} regressed: "
            if cause.metric == STATUS_METRIC:
                text += "wrong output or a failure"
            else:
                change = "outside its budget" if cause.is_budget else format_change(cause.ratio)
                metric = cause.metric.partition(" ")[0]  # a budget has a suffix
                text += f"{get_metric_label(metric)} {change}".strip()
            text += f" in {label_verdict_cases(comparison)[cause.case].name}"
        case ComparisonOutcome.BASE_FAILED:
            text = f"The base failed in {format_fraction(cause_count)}, so a regression would go unseen"
        case ComparisonOutcome.NOTHING_COMPARED:
            text = "Nothing was compared"
        case ComparisonOutcome.CASE_FAILED:
            text = f"{format_fraction(cause_count)} failed"
        case ComparisonOutcome.REMOVED:
            text = f"{format_fraction(cause_count)} removed"
        case ComparisonOutcome.INCONCLUSIVE:
            undecided_count = counts["inconclusive"] + counts["missing"]
            text = (
                f"{describe_no_regression(comparison)} found; {format_fraction(undecided_count)} inconclusive"
            )
            return Statement(Severity.WARNING if comparison.passed else Severity.ERROR, text)
        case ComparisonOutcome.ALL_UNCHANGED:
            return Statement(Severity.INFO, "Nothing was timed: no case uses a changed file")
        case ComparisonOutcome.NO_REGRESSION:
            text = describe_no_regression(comparison)
            if counts["improved"]:
                text += f"; {format_fraction(counts['improved'])} improved"
    return Statement(Severity.SUCCESS if summary.severity is Severity.INFO else summary.severity, text)


def _describe_problems(problems: Sequence[CaseProblem]) -> Iterator[Statement]:
    """Yield a statement for each status, with the names of its series."""
    for status, prefix in _PROBLEM_PREFIXES.items():
        matching = [problem for problem in problems if problem.results[0].record.status == status]
        if not matching:
            continue
        labels = list(dict.fromkeys(problem.results[0].label for problem in matching))
        names = ", ".join(labels[:_MAX_NAMED_SERIES])
        if labels[_MAX_NAMED_SERIES:]:
            names += f" and {len(labels) - _MAX_NAMED_SERIES} more"
        case_count = sum(len(problem.results) for problem in matching)
        yield Statement(matching[0].severity, f"{prefix} in {format_count(case_count, 'case')}: {names}")


def _count_cases(report: Report) -> Statement:
    outcomes = Counter(
        "inexact" if result.is_inexact and result.record.status == "ok" else str(result.record.status)
        for group in report.groups
        for result in group.results
    )
    cases = format_count(outcomes.total(), "case")
    if outcomes.keys() == {"ok"}:
        return Statement(Severity.SUCCESS, f"{cases} ok")
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    return Statement(Severity.INFO, f"{cases}: {counts}")


def _describe_highlight(finding: Finding) -> Statement:
    """Return the short form of a group's headline. Its leaderboard has the intervals and the settings."""
    match finding:
        case SpeedupFinding():
            text = _describe_speedups(finding)
        case LatencyFinding(group, result):
            latency = f"{format_number(result['latency_ms'])} ms per call"
            text = f"{result.decoder_label} takes {latency} on {result.case.model}"
            if workload := result.describe_settings(
                name for name in group.varying_settings if name != "model"
            ):
                text += f" ({workload})"
        case AccuracyFinding(group, result):
            name = group.describe_case(result)
            accuracy = format_percentage(Estimate(result["top3"]), "%")
            caveat = _format_caveat(result.metrics["top3"], finding.is_significant)
            text = _describe_score(name, "top-3 accuracy", accuracy, finding.next_best, caveat)
        case TranslationFinding(result=result):
            name = finding.candidates.describe_workload(result) or result.case.model
            caveat = _format_caveat(result.metrics["bleu"], finding.is_significant)
            text = _describe_score(name, "BLEU", format_number(result["bleu"]), finding.alternative, caveat)
        case DivergenceFinding(group, result):
            name = group.describe_case(result)
            divergence = format_divergence(Estimate(result["kl_divergence"]))
            agreement = format_floored_percentage(result["top1_agreement"])
            text = f"{name}: KL divergence {divergence} from float32, top-1 agreement {agreement}"
        case _:
            return Statement(finding.severity, format_finding(finding).removesuffix("."))
    machine_number = finding.group.machine_number
    return Statement(finding.severity, f"{text} (machine {machine_number})" if machine_number else text)


def _format_caveat(score: Estimate, is_significant: bool) -> str:
    if score.low is None:
        return f" {SHORT_TEXT_CAVEAT}"
    return "" if is_significant else ", but not significantly"


def _describe_score(name: str, metric: str, score: str, runner_up: CaseResult | None, caveat: str) -> str:
    if runner_up is None:
        return f"{name} has a {metric} of {score}"
    return f"{name} has the highest {metric}, {score}{caveat}"


def _describe_speedups(finding: SpeedupFinding) -> str:
    """State the range of the speed-ups of the fastest correct decoder, claiming only what holds for all."""
    speedups = finding.series
    name, baseline = finding.result.label, speedups[0].baseline.decoder_label
    directions = {classify_speedup(speedup.ratio) for speedup in speedups}
    is_slower = SpeedupDirection.NOT_SIGNIFICANT not in directions and all(
        speedup.ratio.value < 1 for speedup in speedups
    )
    if is_slower:  # the faster decoder is the subject
        name, baseline = baseline, name
    factors = format_range(
        (1 / speedup.ratio.value if is_slower else speedup.ratio.value for speedup in speedups),
        lambda factor: format_ratio(Estimate(factor)),
    )
    if directions in ({SpeedupDirection.FASTER}, {SpeedupDirection.SLOWER}):
        text = f"{name} is {factors} faster than {baseline}"
    elif directions == {SpeedupDirection.NOT_SIGNIFICANT}:
        text = f"{name} is not clearly faster or slower than {baseline} ({factors})"
    elif SpeedupDirection.NO_INTERVAL in directions:
        text = f"{name} ran at {factors} the speed of {baseline} (too few samples for an interval)"
    else:
        text = f"{name} runs at {factors} the speed of {baseline}"
    results = [result for speedup in speedups for result in (speedup.result, speedup.baseline)]
    text += format_agreement_clause(results, describe_same_output(finding.result))
    if finding.mismatch_count:
        decoder = finding.result.format_decoder_label(param=None)  # other parameters may be the cause
        text += f"; {decoder} is wrong in {format_count(finding.mismatch_count, 'other case')}"
    return text
