"""Formatting of findings as sentences. No other code depends on the wording."""

import textwrap
from collections.abc import Sequence
from typing import assert_never, get_args

from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.findings import (
    AccuracyFinding,
    CaseNote,
    CaseProblem,
    ComparisonNote,
    ComparisonSummary,
    DivergenceFinding,
    Finding,
    HotspotFinding,
    LatencyFinding,
    MergedShards,
    MetricSeries,
    MissingShards,
    MultipleMachines,
    MultipleRuns,
    NothingMeasured,
    NoValidResult,
    SpeculationFinding,
    SpeedupDecline,
    SpeedupDirection,
    SpeedupFinding,
    TranslationFinding,
    Trend,
    UnfinishedCases,
    VerdictAlert,
    classify_speedup,
)
from nextword_bench.report.formatting import (
    format_count,
    format_divergence,
    format_estimate,
    format_floored_estimate,
    format_floored_percentage,
    format_number,
    format_percentage,
    format_point_difference,
    format_range,
    format_ratio,
    format_start_time,
)
from nextword_bench.report.result_group import CaseResult, ResultGroup
from nextword_bench.report.verdict_messages import (
    format_alert,
    format_comparison_summary,
    format_hotspots,
)
from nextword_bench.results.schema import Run
from nextword_bench.system.percent import convert_to_percent
from nextword_bench.verification.schema import AgreementLevel

SHORT_TEXT_CAVEAT = "(too little text for an interval)"
_MAX_CAUSE_LENGTH = 240  # characters of a note in a `CaseProblem`; the `CaseNote` has the full text
_PROBLEM_PREDICATES = {"mismatch": "is a mismatch", "failed": "failed", "unverified": "is unverified"}


def format_finding(finding: Finding) -> str:
    """Return the plain text that states `finding`."""
    match finding:
        case CaseNote():
            return _format_case_note(finding)
        case CaseProblem():
            return _format_case_problem(finding)
        case SpeedupFinding():
            return _format_speedup(finding)
        case LatencyFinding():
            return _format_latency(finding)
        case SpeculationFinding():
            return _format_speculation(finding)
        case TranslationFinding():
            return _format_translation(finding)
        case AccuracyFinding():
            return _format_accuracy(finding)
        case DivergenceFinding():
            return _format_divergence_finding(finding)
        case NoValidResult():
            return "No case has a valid result."
        case NothingMeasured(reason):
            if reason is None:
                return "Nothing was measured."
            return f"Nothing could be measured; {_format_case_note(reason)}"
        case SpeedupDecline():
            return _format_decline(finding)
        case Trend():
            return _format_trend(finding)
        case MissingShards():
            return _format_missing_shards(finding)
        case UnfinishedCases(run, unfinished_count, case_count):
            cases = f"{unfinished_count} of {format_count(case_count, 'case')}"
            return f"{cases} did not finish{_format_run_suffix(run)}; `run --resume` completes the run."
        case MultipleMachines(machine_count):
            return f"{machine_count} machines are reported separately: their times are never compared."
        case MergedShards(shard_count):
            return f"Merged from {shard_count} shards. Each speed-up was measured within one."
        case MultipleRuns(run_count):
            return (
                f"Built from {run_count} runs. Each case shows its last result at its machine's last commit; "
                "the others are in the history and in results.csv."
            )
        case ComparisonSummary():
            return format_comparison_summary(finding)
        case VerdictAlert():
            return format_alert(finding)
        case HotspotFinding():
            return format_hotspots(finding)
        case ComparisonNote(note):
            return note
        case _:
            assert_never(finding)


def describe_speedup(name: str, baseline_name: str, ratio: Estimate) -> str:
    """State the speed of `name` relative to `baseline_name`, claiming only what the interval supports."""
    match classify_speedup(ratio):
        case SpeedupDirection.FASTER:
            return f"{name} is {format_ratio(ratio)} faster than {baseline_name}"
        case SpeedupDirection.SLOWER:
            assert ratio.low is not None
            assert ratio.high is not None
            slowdown = Estimate(1 / ratio.value, 1 / ratio.high, 1 / ratio.low)
            return f"{name} is {format_ratio(slowdown)} slower than {baseline_name}"
        case SpeedupDirection.NOT_SIGNIFICANT:
            return f"{name} shows no clear difference in speed from {baseline_name}, at {format_ratio(ratio)}"
        case SpeedupDirection.NO_INTERVAL:
            return (
                f"{name} ran at {format_ratio(ratio)} the speed of {baseline_name} "
                "(too few samples for an interval)"
            )


def describe_series(group: ResultGroup, series: MetricSeries, metric_name: str, unit: str) -> str:
    """State the first and last values of `series`, and any large outlier between them."""
    first, last = series.results[0], series.results[-1]
    values = [result[series.metric] for result in series.results]
    if unit == "%":
        values = list(map(convert_to_percent, values))
    case_name = group.with_results([*group.results, last]).describe_case(last)
    text = (
        f"{metric_name} of {case_name} went from {format_number(values[0])}{unit} "
        f"in {group.get_run_label(first.reader)} to {format_number(values[-1])}{unit} "
        f"in {group.get_run_label(last.reader)}"
    )
    low, high = sorted((values[0], values[-1]))

    def get_distance_outside(value: float) -> float:
        return max(low - value, value - high)

    outlier = max(values, key=get_distance_outside)
    if get_distance_outside(outlier) > high - low:
        text += f", with an extreme of {format_number(outlier)}{unit}"
    return text


def _format_case_note(finding: CaseNote) -> str:
    first, *others = finding.results
    prefix = "note" if first.record.status == "ok" else first.record.status
    other_cases = f" and {len(others)} more" if others else ""
    return f"{prefix}: {finding.group.describe_case(first)}{other_cases}: {first.record.note}"


def _format_case_problem(finding: CaseProblem) -> str:
    first = finding.results[0]
    text = f"{first.label} {_PROBLEM_PREDICATES[str(first.record.status)]}"
    if finding.series_case_count > 1:
        text += f" in {len(finding.results)} of its {finding.series_case_count} cases, first"
    cause = textwrap.shorten(first.record.note, _MAX_CAUSE_LENGTH, placeholder="…")
    return f"{text} on {_describe_context(finding.group, first)}: {cause}"


def _format_speedup(finding: SpeedupFinding) -> str:
    first = finding.speedups[0]
    text = describe_speedup(first.result.decoder_label, first.baseline.decoder_label, first.ratio)
    text += format_agreement_clause([first.result, first.baseline], describe_same_output(first.result))
    text += f", on {_describe_context(finding.group, first.result)}"
    if len(finding.speedups) > 1:
        ratios = [speedup.ratio.value for speedup in finding.speedups]
        ratio_range = format_range(ratios, lambda value: format_ratio(Estimate(value)))
        text += f"; over {len(ratios)} cases its speed-up is {ratio_range}"
    for count, clause in (
        (finding.mismatch_count, "but it is a mismatch"),
        (finding.inexact_count, "it is inexact"),
        (finding.unverified_count, "it is unverified"),
    ):
        if count:
            text += f"; {clause} in {format_count(count, 'other case')}"
    return f"{text}.{_describe_checks(first.result)}"


def _format_latency(finding: LatencyFinding) -> str:
    result = finding.result
    text = f"{result.decoder_label} takes {format_estimate(result.metrics['latency_ms'], unit=' ms')} a call"
    if "tokens_per_s" in result.metrics:
        text += f", {format_number(result['tokens_per_s'])} tokens a second"
    if not result.is_reference:
        text += format_agreement_clause([result], f"{result.case.reference_decoder}'s tokens")
    return f"{text}, on {_describe_context(finding.group, result)}.{_describe_checks(result)}"


def _format_speculation(finding: SpeculationFinding) -> str:
    result = finding.result
    clauses = []
    if result.has_metrics("draft_acceptance"):
        clauses.append(
            f"accepts {format_percentage(result.metrics['draft_acceptance'], '%')} of its draft tokens"
        )
    if result.has_metrics("extra_memory_mb"):
        extra_mb, total_mb = result["extra_memory_mb"], result["total_memory_mb"]
        direction = "less" if extra_mb < 0 else "more"
        clauses.append(
            f"takes {format_number(abs(extra_mb))} MB {direction} memory than {result.baseline} "
            f"({format_number(total_mb)} MB against {format_number(total_mb - extra_mb)})"
        )
    return f"{result.decoder_label} {' and '.join(clauses)}, on {_describe_context(finding.group, result)}."


def _format_translation(finding: TranslationFinding) -> str:
    def describe_scores(result: CaseResult) -> str:
        bleu, chrf = format_estimate(result.metrics["bleu"]), format_estimate(result.metrics["chrf"])
        return f"scores BLEU {bleu} and chrF {chrf}, in {format_number(result['latency_ms'])} ms a call"

    best, alternative = finding.result, finding.alternative
    context = _describe_context(finding.group, best, "strategy")
    text = f"{best.decoder_label} on {context} {describe_scores(best)}"
    if alternative:
        role = "fastest" if finding.is_alternative_fastest else "next best"
        workload = finding.candidates.describe_workload(alternative)
        text += f"; the {role}, {workload}, {describe_scores(alternative)}"
        if best.metrics["bleu"].low is None:
            text += f" {SHORT_TEXT_CAVEAT}"
        elif not finding.is_significant:
            text += ", which is not clearly worse"
    return f"{text}."


def _format_accuracy(finding: AccuracyFinding) -> str:
    def describe_scores(result: CaseResult) -> str:
        return (
            f"{format_percentage(result.metrics['top3'], '%')}, in {format_number(result['latency_ms'])} ms"
        )

    best = finding.result
    text = f"{finding.group.describe_case(best)} has a top-3 accuracy of {describe_scores(best)} a prediction"
    if finding.next_best:
        has_interval = best.metrics["top3"].low is not None
        relation = "not clearly ahead" if has_interval and not finding.is_significant else "ahead"
        text += f", {relation} of the next best, {finding.next_best.label}"
        if finding.difference:
            text += f", by {format_point_difference(finding.difference, ' points')}"
        if not has_interval:
            text += f" {SHORT_TEXT_CAVEAT}"
    if finding.fastest is not best:
        text += f"; the fastest, {finding.fastest.label}, has {describe_scores(finding.fastest)}"
    return f"{text}."


def _format_divergence_finding(finding: DivergenceFinding) -> str:
    result, baseline, metrics = finding.result, finding.baseline, finding.result.metrics
    text = (
        f"{result.label} has a KL divergence of {format_divergence(metrics['kl_divergence'])} nats a token "
        f"from float32 and a top-1 agreement of {format_floored_estimate(metrics['top1_agreement'], '%')}, "
        f"on {_describe_context(finding.group, result)}."
    )
    if baseline and "speedup" in metrics:
        text += f" {describe_speedup('It', baseline.label, metrics['speedup'])}."
    if result.has_metrics("post_prefill_total_mb"):
        text += f" After the prefill it takes {format_number(result['post_prefill_total_mb'])} MB"
        if baseline and baseline.has_metrics("post_prefill_total_mb"):
            text += f", and {baseline.label} {format_number(baseline['post_prefill_total_mb'])} MB"
        text += "."
    return text


def _describe_context(group: ResultGroup, result: CaseResult, *extra_settings: str) -> str:
    """Name the model of `result`, then its device, `extra_settings` and the settings that vary."""
    settings = dict.fromkeys(["device", *extra_settings, *group.varying_settings])
    settings.pop("model", None)
    machine = f", machine {group.machine_number}" if group.machine_number else ""
    return f"{result.case.model} ({result.describe_settings(settings)}{machine})"


def describe_same_output(result: CaseResult) -> str:
    """Return the phrase for an output that equals the reference's, in the terms of the task of `result`."""
    return "the same suggestions" if result.has_metrics("top3") else "the same tokens"


def format_agreement_clause(results: Sequence[CaseResult], expected_tokens: str) -> str:
    """State the lowest agreement level among `results`, or return "" if one has none.

    `expected_tokens` is the phrase for the reference's output.
    """
    if any(result.record.agreement_level is None for result in results):
        return ""
    worst = max(results, key=lambda result: get_args(AgreementLevel).index(result.record.agreement_level))
    if worst.is_inexact:
        agreement = format_floored_percentage(worst["agreement"])
        return f", though {worst.decoder_label} is inexact ({agreement} agreement)"
    clause = {
        "same": f", with {expected_tokens}",
        "near-tie": f", with {expected_tokens} except at near-ties",
        "distribution": ", sampling from the same distribution",
    }[str(worst.record.agreement_level)]
    if any(result.record.has_unpadded_rows for result in results):
        clause += " up to the end token (finished rows are not padded)"
    return clause


def _describe_checks(result: CaseResult) -> str:
    """Return a sentence on what was verified, or "" for the reference and if that was not recorded."""
    if not result.has_metrics("verified_tokens") or result.is_reference:
        return ""
    checks = result.record.checks
    token_checks = [check for check in checks if check.name != "logits"]
    checks_by_phrase = {
        "from untimed inputs": [check for check in token_checks if check.name != "timed"],
        "with their logits": [check for check in checks if check.name == "logits"],
        "in float32": [check for check in token_checks if check.dtype != result.case.dtype],
    }
    details = ", ".join(
        f"{sum(check.token_count for check in matching_checks):,} {phrase}"
        for phrase, matching_checks in checks_by_phrase.items()
        if matching_checks
    )
    total = format_count(int(result["verified_tokens"]), "token")
    return f" Checked on {total}: {details}." if details else f" Checked on {total}."


def _format_decline(finding: SpeedupDecline) -> str:
    text = f"Decline: the {describe_series(finding.group, finding.series, 'speed-up', 'x')}"
    text += _format_machine_suffix(finding.group)
    if finding.case_count > 1:
        text += f", and it fell in {format_count(finding.case_count - 1, 'other case')}"
    return f"{text}."


def _format_trend(finding: Trend) -> str:
    is_speedup = finding.series.metric == "speedup"
    metric_name, unit = ("speed-up", "x") if is_speedup else ("latency", " ms")
    change = describe_series(finding.group, finding.series, metric_name, unit)
    text = f"Over {len(finding.series.results)} runs the {change}{_format_machine_suffix(finding.group)}"
    if finding.case_count > 1:
        text += f", the largest change among {finding.case_count} cases"
    return f"{text}." if is_speedup else f"{text}. A machine's drift alone can double a time."


def _format_machine_suffix(group: ResultGroup) -> str:
    return f", on machine {group.machine_number}" if group.machine_number else ""


def _format_run_suffix(run: Run | None) -> str:
    return f" from the run of {format_start_time(run)}" if run else ""


def _format_missing_shards(finding: MissingShards) -> str:
    numbers = _format_number_list(finding.missing)
    subject = f"Shard {numbers} is" if len(finding.missing) == 1 else f"Shards {numbers} are"
    return (
        f"{subject} missing{_format_run_suffix(finding.run)}: "
        f"of {finding.shard_count} shards, this report has {_format_number_list(finding.present)}."
    )


def _format_number_list(numbers: Sequence[int]) -> str:
    """List ascending `numbers`, with three or more consecutive ones as a range."""
    ranges: list[list[int]] = []
    for number in numbers:
        if not ranges or number != ranges[-1][-1] + 1:
            ranges.append([])
        ranges[-1].append(number)
    items: list[str] = []
    for consecutive in ranges:
        items += [f"{consecutive[0]} to {consecutive[-1]}"] if len(consecutive) > 2 else map(str, consecutive)
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]
