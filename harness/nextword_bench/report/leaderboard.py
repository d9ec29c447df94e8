"""The leaderboards that lead a report: a short table for each comparison."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nextword_bench.config.tasks import DEFAULT_TASK
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.findings import Severity, SpeedupDirection, classify_speedup
from nextword_bench.report.formatting import (
    NumberFormatter,
    format_count,
    format_divergence,
    format_factor,
    format_floored_percentage,
    format_interval,
    format_number,
    format_ratio,
)
from nextword_bench.report.grouping import interleave_by
from nextword_bench.report.labels import SETTINGS, get_metric_label
from nextword_bench.report.ranking import Ranking, rank_cases
from nextword_bench.report.result_group import CaseResult, ResultGroup
from nextword_bench.report.tables import Column
from nextword_bench.system.percent import format_percent

MAX_LEADING_LEADERBOARDS = 4  # as many as fit on a laptop's screen
_MAX_ROWS = 8
_MAX_RATIO_DIFFERENCE = 0.1  # relative; a larger one between a speed-up and the latencies is explained
_TITLE_SETTINGS = ("model", "strategy")
_SIZE_SETTINGS = ("batch", "prompt_tokens", "new_tokens")
_SEVERITY_BY_STATUS = {"mismatch": Severity.ERROR, "failed": Severity.ERROR, "unverified": Severity.WARNING}
# The terms of the leaderboards, by the metric of their column.
_DEFINITIONS = {
    "top3": "how often the next word is among the first three suggestions",
    "bleu": "similarity to the reference translations, from 0 to 100",
    "speedup": "baseline latency / decoder latency, estimated from pairs of interleaved calls, "
    "so it can differ from the ratio of the median latencies",
    "latency_ms": "median time of one call or prediction",
    "kl_divergence": "KL divergence from the float32 model, in nats per token",
    "agreement": "checked tokens that the reference decoder would also choose",
    "total_memory_mb": "loaded model plus the peak of one call",
    "post_prefill_total_mb": "loaded model plus the peak after the first token",
}
_AGREEMENT_TERMS = {
    "near-tie": "it differs only where the reference's best scores are equal within rounding error",
    "distribution": "other random draws from the reference's distribution",
    "inexact": "it differs from the reference, which the case permits",
    "unverified": "its output could not be checked",
    "mismatch": "wrong output",
}


class _Cell(NamedTuple):
    text: str = ""
    detail: str = ""
    severity: Severity = Severity.INFO


@dataclass(frozen=True)
class Leaderboard:
    title: str
    subtitle: str
    columns: list[Column]  # the first one has the labels
    colors: list[str]  # of each row
    bar_lengths: list[float]  # of each row, from 0 to 1; longer is better; empty if the rows are not ranked
    descriptions: list[str]  # of each row's decoder
    notes: list[str]


def build_leaderboards(groups: Sequence[ResultGroup], lead_result: CaseResult | None) -> list[Leaderboard]:
    """Return the leaderboards: that of `lead_result`, those with a problem, then round-robin by group."""
    rankings = [ranking for group in groups for ranking in rank_cases(group)]
    lead_ranking = next((ranking for ranking in rankings if lead_result in ranking.results), None)
    leading = interleave_by(rankings, lambda ranking: ranking.group)
    leading.sort(
        key=lambda ranking: (
            ranking is not lead_ranking,
            not any(result.has_problem for result in ranking.results),
        )
    )
    del leading[MAX_LEADING_LEADERBOARDS:]
    rankings.sort(key=lambda ranking: (ranking is not lead_ranking, ranking not in leading))
    speedups = [
        result["speedup"] for group in groups for result in group.filter_by_metrics("speedup").results
    ]
    return [_build_leaderboard(ranking, max(speedups, default=1)) for ranking in rankings]


def list_definitions(leaderboards: Sequence[Leaderboard]) -> list[tuple[str, str]]:
    """Return each metric's heading and each agreement term that `leaderboards` show, with its definition."""
    columns = [column for leaderboard in leaderboards for column in leaderboard.columns]
    headings = {column.metric: column.heading for column in columns}
    agreement_texts = {
        text
        for column in columns
        if column.metric == "agreement"
        for text in [*column.cells, *column.details]
    }
    return [
        *((headings[metric], text) for metric, text in _DEFINITIONS.items() if metric in headings),
        *((term, text) for term, text in _AGREEMENT_TERMS.items() if term in agreement_texts),
    ]


def describe_decoders(leaderboards: Sequence[Leaderboard]) -> str:
    """Introduce each described decoder of `leaderboards`, for an output without secondary lines."""
    descriptions = {
        label: description
        for leaderboard in leaderboards
        for label, description in zip(leaderboard.columns[0].cells, leaderboard.descriptions, strict=True)
        if description
    }
    return "; ".join(f"{label}: {description}" for label, description in descriptions.items())


def _build_leaderboard(ranking: Ranking, max_speedup: float) -> Leaderboard:
    group = ranking.group
    results = _select_rows(ranking)
    row_settings = group.with_results(ranking.results).varying_settings
    title, subtitle = _format_titles(ranking, row_settings)
    labels = _build_label_column(ranking, results, row_settings)
    return Leaderboard(
        title=title,
        subtitle=subtitle,
        columns=[labels, *_build_metric_columns(ranking, results)],
        colors=list(map(group.get_color, results)),
        bar_lengths=_compute_bar_lengths(ranking, results, max_speedup),
        descriptions=[
            result.decoder_spec.description if label == result.decoder_label else ""
            for result, label in zip(results, labels.cells, strict=True)
        ],
        notes=list(_list_notes(ranking, results)),
    )


def _format_titles(ranking: Ranking, row_settings: Sequence[str]) -> tuple[str, str]:
    """Return the title and the subtitle, which have the settings that are not in `row_settings`."""
    group, first = ranking.group, ranking.results[0]
    shown_settings = {*_TITLE_SETTINGS, *_SIZE_SETTINGS, *group.varying_settings} - {*row_settings}
    title_parts = [
        "" if group.task_name == DEFAULT_TASK else group.task_name,
        *(first.describe_settings([name]) for name in _TITLE_SETTINGS if name in shown_settings),
    ]
    subtitle_parts = [
        f"by {get_metric_label(str(ranking.metric))}" if ranking.is_by_score else "",
        first.describe_settings(name for name in SETTINGS if name in shown_settings - {*_TITLE_SETTINGS}),
        f"machine {group.machine_number}" if group.machine_number else "",
    ]
    return " · ".join(filter(None, title_parts)) or group.task_name, ", ".join(filter(None, subtitle_parts))


def _list_notes(ranking: Ranking, results: Sequence[CaseResult]) -> Iterator[str]:
    if omitted_count := len(ranking.results) - len(results):
        yield f"{omitted_count} more in the full table."
    if ranking.metric == "speedup" and any(map(_contradicts_latencies, results)):
        yield "Call times vary widely: the paired speed-up is more reliable than the median latencies."


def _contradicts_latencies(result: CaseResult) -> bool:
    """Return whether the ratio of the median latencies is visibly different from the speed-up."""
    baseline = result.find_counterpart(result.baseline)
    if not (baseline and baseline.has_metrics("latency_ms") and result.has_metrics("speedup", "latency_ms")):
        return False
    median_ratio = baseline["latency_ms"] / result["latency_ms"]
    return not math.isclose(median_ratio, result["speedup"], rel_tol=_MAX_RATIO_DIFFERENCE)


def _select_rows(ranking: Ranking) -> list[CaseResult]:
    """Return at most `_MAX_ROWS` results, preferring the first one, the baseline and those with a problem."""
    results = ranking.results
    by_priority = sorted(
        results,
        key=lambda result: (
            result is not results[0],
            not (ranking.metric == "speedup" and result.is_baseline),
            not result.has_problem,
        ),
    )
    return [result for result in results if result in by_priority[:_MAX_ROWS]]


def _build_label_column(ranking: Ranking, results: list[CaseResult], row_settings: list[str]) -> Column:
    """Label the rows with their series, and with their settings first if the series is the same in all."""
    heading: str = ranking.group.task.series_setting
    settings = [name for name in row_settings if name != heading]
    labels = [result.label for result in results]
    details = [result.describe_settings(settings) for result in results]
    if len(set(labels)) == 1 and all(details):
        heading, labels, details = "case", details, labels
    winner = ranking.winner
    return Column(
        heading,
        labels,
        is_label=True,
        details=details,
        severities=[
            Severity.SUCCESS
            if result is winner
            else _SEVERITY_BY_STATUS.get(str(result.record.status), Severity.INFO)
            for result in results
        ],
    )


def _build_metric_columns(ranking: Ranking, results: list[CaseResult]) -> list[Column]:
    columns = []

    def add_column(metric: str, heading: str, format_cell: Callable[[CaseResult], _Cell]) -> None:
        """Add a column unless it is empty. A case that is not `ok` has only its status, as its agreement."""
        cells = [
            format_cell(result) if metric == "agreement" or _has_value(result, metric) else _Cell()
            for result in results
        ]
        texts, details, severities = map(list, zip(*cells, strict=True))
        if any(texts):
            columns.append(
                Column(
                    heading,
                    texts,
                    numeric=True,
                    optional=metric == "latency_ms" and ranking.metric == "speedup",
                    metric=metric,
                    details=details,
                    severities=severities,
                )
            )

    add_column("top3", "top-3", lambda result: _format_estimate(result.metrics["top3"], format_percent, "%"))
    add_column("bleu", "BLEU", lambda result: _format_estimate(result.metrics["bleu"], format_number))
    if ranking.metric == "speedup":
        add_column("speedup", "speed-up", _format_speedup)
    add_column("latency_ms", "latency", _format_latency)
    add_column(
        "kl_divergence", "KL", lambda result: _Cell(format_divergence(Estimate(result["kl_divergence"])))
    )
    is_exact = all(result.record.status == "ok" and not result.is_inexact for result in results)
    if not (ranking.is_by_score and is_exact):
        add_column("agreement", "agreement", _format_agreement)
    memory_metric = "post_prefill_total_mb" if ranking.group.task.forces_tokens else "total_memory_mb"
    add_column(memory_metric, "memory", lambda result: _format_memory(result, memory_metric))
    return sorted(columns, key=lambda column: column.metric != ranking.metric)


def _has_value(result: CaseResult, metric: str) -> bool:
    """Unlike `has_metrics`, accept a value that is not finite: an infinite divergence must be shown."""
    return result.record.status == "ok" and metric in result.metrics


def _compute_bar_lengths(ranking: Ranking, results: list[CaseResult], max_speedup: float) -> list[float]:
    """Scale the ranking's metric to its maximum. Speed-ups share one scale, and a latency is inverted."""
    metric = ranking.metric
    if metric is None:
        return []
    values = [result[metric] if result.has_metrics(metric) else 0 for result in results]
    if metric == "latency_ms":
        values = [1 / value if value else 0 for value in values]
    maximum = max_speedup if metric == "speedup" else max(values)
    return [value / (maximum or 1) for value in values]


def _format_estimate(estimate: Estimate, formatter: NumberFormatter, unit: str = "") -> _Cell:
    return _Cell(formatter(estimate.value) + unit, format_interval(estimate, formatter))


def _format_speedup(result: CaseResult) -> _Cell:
    if result.is_baseline:
        return _Cell("1x", "baseline")
    speedup = result.metrics["speedup"]
    is_faster = classify_speedup(speedup) is SpeedupDirection.FASTER and not result.is_inexact
    return _Cell(
        format_ratio(Estimate(speedup.value)),
        format_interval(speedup, format_factor) or "no interval",
        Severity.SUCCESS if is_faster else Severity.INFO,
    )


def _format_latency(result: CaseResult) -> _Cell:
    throughput = (
        f"{format_number(result['tokens_per_s'])} tok/s" if result.has_metrics("tokens_per_s") else ""
    )
    return _Cell(f"{format_number(result['latency_ms'])} ms", throughput)


def _format_agreement(result: CaseResult) -> _Cell:
    record = result.record
    agreement = format_floored_percentage(result["agreement"]) if "agreement" in result.metrics else ""
    if record.status != "ok":
        detail = agreement if record.status == "mismatch" and agreement != "100%" else ""
        return _Cell(str(record.status), detail, _SEVERITY_BY_STATUS.get(str(record.status), Severity.INFO))
    if record.agreement_level not in ("same", None):
        severity = Severity.WARNING if result.is_inexact else Severity.INFO
        return _Cell(agreement, str(record.agreement_level), severity)
    if result.is_reference and agreement:
        return _Cell("reference")
    has_count = result.has_metrics("verified_tokens")
    return _Cell(agreement, format_count(int(result["verified_tokens"]), "token") if has_count else "")


def _format_memory(result: CaseResult, metric: str) -> _Cell:
    """Format the memory, and its difference from the baseline's if that is at least 1 MB."""
    baseline = result.find_counterpart(result.baseline)
    extra_mb = result[metric] - baseline[metric] if baseline and baseline.has_metrics(metric) else 0
    return _Cell(f"{format_number(result[metric])} MB", f"{extra_mb:+,.0f} MB" if abs(extra_mb) >= 1 else "")
