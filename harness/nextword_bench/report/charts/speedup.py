"""The chart of speed-up and agreement: a bar for each case, or a row of dots for each decoder."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from nextword_bench.decoders.specs import get_decoder_spec
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.charts.bars import MAX_BARS, Bar, BarRow, build_bar_rows, render_bar_chart
from nextword_bench.report.charts.canvas import INTERVAL_CAPTION, Chart, describe_scope
from nextword_bench.report.findings import SpeedupDirection, classify_speedup
from nextword_bench.report.formatting import format_count, format_floored_percentage, format_ratio
from nextword_bench.report.grouping import group_by
from nextword_bench.report.messages import describe_speedup
from nextword_bench.report.ranking import sort_by_speed
from nextword_bench.report.result_group import CaseResult, ResultGroup
from nextword_bench.report.tables import format_agreement


class _Layout(NamedTuple):
    title: str
    caption: str
    plotted: ResultGroup
    rows: list[BarRow]


def draw_speedup_chart(group: ResultGroup) -> Iterator[Chart]:
    """Chart the speed-ups over the baseline. A mismatch is listed without a bar."""

    def is_eligible(result: CaseResult) -> bool:
        if result.is_baseline:
            return False
        if result.record.status == "mismatch":
            return result.find_counterpart(result.baseline) is not None
        return result.has_metrics("speedup")

    workloads = group.with_results(filter(is_eligible, group.results)).split_by_settings()
    eligible = group.with_results(
        result for workload in workloads for result in sort_by_speed(workload.results)
    )
    if not eligible.filter_by_metrics("speedup").results:
        return
    layout = (
        _arrange_by_case(eligible) if len(eligible.results) <= MAX_BARS else _arrange_by_decoder(eligible)
    )
    baseline = _find_common_baseline(eligible)
    baseline_name = baseline or "the baseline"
    description = get_decoder_spec(baseline).description if baseline else ""
    explanation = f" ({description})" if description else ""
    yield render_bar_chart(
        group.make_id("speedup"),
        layout.title,
        f"Longer is faster. The ticks mark 1x, the speed of {baseline_name}{explanation}. {layout.caption}",
        describe_scope(layout.plotted, eligible),
        layout.rows,
        f"speed-up over {baseline_name} (x)",
        reference_value=1,
    )


def _arrange_by_case(group: ResultGroup) -> _Layout:
    def make_bar(result: CaseResult) -> Bar:
        speedup = result.metrics["speedup"] if result.has_metrics("speedup") else None
        agreement = format_agreement(result)
        if result.record.status == "mismatch":
            agreement = "mismatch"
        elif "agreement" in result.metrics:
            qualifier = ", inexact" if result.is_inexact else ""
            agreement = f"{format_floored_percentage(result['agreement'])} agreement{qualifier}"
        annotation = ", ".join(filter(None, [format_ratio(speedup) if speedup else "", agreement]))
        return Bar(result.label, group.get_color(result), annotation, speedup)

    def get_heading(result: CaseResult) -> str:
        return ", ".join(filter(None, [group.describe_workload(result), _describe_baseline(group, result)]))

    results = group.filter_by_metrics("speedup").results
    best = max(results, key=lambda result: (not result.is_inexact, result["speedup"]))
    title = describe_speedup(best.label, best.baseline_label, best.metrics["speedup"])
    if len(results) > 1:
        is_faster = classify_speedup(best.metrics["speedup"]) is SpeedupDirection.FASTER
        title = f"At best, {title}" if is_faster else f"The best case: {title}"
    if best.is_inexact:
        title += ", though inexact"
    if group.task.series_setting != "model":
        title += f", on {best.case.model}"
    settings = best.describe_settings(name for name in group.varying_settings if name != "model")
    if settings:
        title += f" ({settings})"
    return _Layout(title, INTERVAL_CAPTION, group, build_bar_rows(group.results, get_heading, make_bar))


def _arrange_by_decoder(group: ResultGroup) -> _Layout:
    all_series = group_by(group.results, lambda result: (result.baseline, result.decoder_label))
    all_series.sort(key=_rank_series)
    series_by_first_result = {series[0]: series for series in all_series[:MAX_BARS]}

    def make_bar(first_result: CaseResult) -> Bar:
        series = series_by_first_result[first_result]
        speedups = _list_speedups(series)
        agreements = [result["agreement"] for result in series if result.has_metrics("speedup", "agreement")]
        annotations = []
        if speedups:
            annotations.append(f"median {format_ratio(Estimate(median(speedups)))}")
        if agreements:
            relation = "≥ " if min(agreements) < 1 else ""
            annotations.append(f"agreement {relation}{format_floored_percentage(min(agreements))}")
        if inexact_count := sum(result.is_inexact for result in series):
            annotations.append(f"{inexact_count} inexact")
        if len(speedups) < len(series):
            annotations.append(f"{len(series) - len(speedups)} wrong")
        color = group.get_color(first_result)
        return Bar(first_result.decoder_label, color, ", ".join(annotations), dots=speedups)

    best_series = all_series[0]
    best_speedups = _list_speedups(best_series)
    is_exact = [
        not any(result.is_inexact or result.record.status == "mismatch" for result in series)
        for series in all_series
    ]
    if not is_exact[0]:
        claim, caveat = "a median speed-up of", ", but not always the same tokens"
    else:
        claim, caveat = f"the highest median speed-up{'' if all(is_exact) else ' with exact output'},", ""
    title = (
        f"{best_series[0].decoder_label} has {claim} "
        f"{format_ratio(Estimate(median(best_speedups)))} over {best_series[0].baseline} "
        f"in {format_count(len(best_speedups), 'case')}{caveat}"
    )
    return _Layout(
        title,
        "A dot is a case, and the table has its interval. Wrong output gets no dot.",
        group.with_results(result for series in series_by_first_result.values() for result in series),
        build_bar_rows(
            list(series_by_first_result), lambda result: _describe_baseline(group, result), make_bar
        ),
    )


def _rank_series(series: list[CaseResult]) -> tuple[bool, bool, bool, float]:
    """Return a sort key: exact, inexact, partly wrong and then wrong output, each the fastest first."""
    speedups = _list_speedups(series)
    is_inexact = any(result.is_inexact for result in series)
    return not speedups, len(speedups) < len(series), is_inexact, -median(speedups or [0])


def _list_speedups(results: list[CaseResult]) -> list[float]:
    return [result["speedup"] for result in results if result.has_metrics("speedup")]


def _find_common_baseline(group: ResultGroup) -> str | None:
    """Return the baseline decoder, or None if the results have different ones."""
    baselines = {result.baseline for result in group.results}
    return baselines.pop() if len(baselines) == 1 else None


def _describe_baseline(group: ResultGroup, result: CaseResult) -> str:
    """Name the baseline of `result` for a heading, or return "" if all of `group` has the same one."""
    return "" if _find_common_baseline(group) else f"over {result.baseline}"
