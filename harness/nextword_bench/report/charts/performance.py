"""Bar charts of latency and memory, in which cases with the same workload are adjacent."""

from collections.abc import Iterator

from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.charts.bars import MAX_BARS, Bar, build_bar_rows, limit_bar_count, render_bar_chart
from nextword_bench.report.charts.canvas import INTERVAL_CAPTION, Chart, describe_scope
from nextword_bench.report.formatting import format_estimate, format_number, format_range
from nextword_bench.report.grouping import group_by
from nextword_bench.report.result_group import CaseResult, ResultGroup

MEMORY_CAPTION = "The solid part stays in memory between calls. The faint part is one call's peak above that."
MEMORY_AXIS_LABEL = "model + decoding (MB)"


def draw_latency_chart(group: ResultGroup) -> Iterator[Chart]:
    """Chart the latency of a call, with the time to the first token if the task generates tokens."""
    has_first_token = group.task.generates_tokens
    eligible = group.filter_by_metrics("latency_ms")
    if has_first_token:
        eligible = eligible.filter_by_metrics("ttft_ms")
    if not eligible.results:
        return
    plotted = limit_bar_count(eligible)

    def make_bar(result: CaseResult) -> Bar:
        latency = result.metrics["latency_ms"]
        annotation = format_estimate(latency, unit=" ms")
        first_token_ms = None
        if has_first_token:
            method = "one-token call" if result.record.ttft_method == "single_token_call" else "first token"
            annotation += f", {method} {format_number(result['ttft_ms'])}"
            first_token_ms = min(latency.value, result["ttft_ms"])
        return Bar(_format_label(result), group.get_color(result), annotation, latency, first_token_ms)

    title_results = _select_title_results(plotted, "latency_ms")
    times = [
        f"{format_number(result['latency_ms'])} ms under {_format_label(result)}" for result in title_results
    ]
    title = f"A call takes {' and '.join(times)}"
    caption = "Shorter is faster."
    if has_first_token:
        caption += " The solid part is the time to the first token."
        if len(title_results) == 1:
            title += f", {format_number(title_results[0]['ttft_ms'])} of them for the first token"
    yield render_bar_chart(
        group.make_id("latency"),
        _append_workload(title, plotted.describe_workload(title_results[0])),
        f"{caption} {INTERVAL_CAPTION}",
        describe_scope(plotted, eligible),
        build_bar_rows(plotted.results, plotted.describe_workload, make_bar),
        "one call (ms)",
    )


def make_memory_bar(label: str, color: str, model_mb: float, decode_mb: float) -> Bar:
    annotation = f"{format_number(model_mb)} + {decode_mb:,.1f} MB"
    return Bar(label, color, annotation, Estimate(model_mb + decode_mb), model_mb)


def draw_memory_chart(group: ResultGroup) -> Iterator[Chart]:
    """Chart the memory of the loaded model, and the peak that a call adds to it."""
    eligible = group.filter_by_metrics("total_memory_mb")
    if not eligible.results:
        return
    plotted = limit_bar_count(eligible)

    def make_bar(result: CaseResult) -> Bar:
        label, color = _format_label(result), group.get_color(result)
        return make_memory_bar(label, color, result["model_memory_mb"], result["decode_memory_mb"])

    first, *others = _select_title_results(plotted, "model_memory_mb")
    first_mb = format_number(first["model_memory_mb"])
    title = f"{_format_label(first)} holds {first_mb} MB"
    for other in others:
        other_mb = format_number(other["model_memory_mb"])
        if other_mb == first_mb:
            title += f", as does {_format_label(other)}"
        else:
            title += f" and {_format_label(other)} {other_mb} MB"
    decode_mb = format_range((result["decode_memory_mb"] for result in plotted.results), "{:,.1f}".format)
    yield render_bar_chart(
        group.make_id("memory"),
        f"{_append_workload(title, plotted.describe_workload(first))}; a call adds {decode_mb} MB",
        MEMORY_CAPTION,
        describe_scope(plotted, eligible),
        build_bar_rows(plotted.results, plotted.describe_workload, make_bar),
        MEMORY_AXIS_LABEL,
    )


def draw_device_chart(group: ResultGroup) -> Iterator[Chart]:
    """Chart the latency of a case on each device. Devices are not interleaved, so no ratio is stated."""
    device_sets = []  # each has the results of one decoder and workload on two or more devices
    for subgroup in group.filter_by_metrics("latency_ms").split_by_settings("device"):
        for results in group_by(subgroup.results, lambda result: result.decoder_label):
            if len({result.case.device for result in results}) > 1:
                device_sets.append(results)
    if not device_sets:
        return
    set_count = max(1, MAX_BARS // max(map(len, device_sets)))
    eligible = group.with_results(result for results in device_sets for result in results)
    plotted = group.with_results(result for results in device_sets[:set_count] for result in results)

    def get_heading(result: CaseResult) -> str:
        return result.describe_settings(name for name in plotted.varying_settings if name != "device")

    def make_bar(result: CaseResult) -> Bar:
        latency = result.metrics["latency_ms"]
        label = f"{result.decoder_label} on {result.case.device}"
        return Bar(label, group.get_color(result), format_estimate(latency, unit=" ms"), latency)

    title_results = sorted(device_sets[0], key=lambda result: result["latency_ms"])
    times = [f"{format_number(result['latency_ms'])} ms on {result.case.device}" for result in title_results]
    title = f"{title_results[0].decoder_label} takes {' and '.join(times)}"
    yield render_bar_chart(
        group.make_id("devices"),
        _append_workload(title, get_heading(title_results[0])),
        f"Shorter is faster. A decoder's bars in a group did the same work. {INTERVAL_CAPTION}",
        describe_scope(plotted, eligible),
        build_bar_rows(plotted.results, get_heading, make_bar),
        "one call (ms)",
    )


def _select_title_results(group: ResultGroup, metric: str) -> list[CaseResult]:
    """Return up to two results of the first workload for a title, in ascending order of `metric`.

    One is the baseline decoder, or else the minimum. The other is the result that differs most from it.
    """
    results = group_by(group.results, group.describe_workload)[0]
    baselines = []
    if group.task.series_setting == "decoder":
        baselines = [result for result in results if result.is_baseline]
    anchor = min(baselines or results, key=lambda result: result[metric])
    others = [result for result in results if result is not anchor]
    others.sort(key=lambda result: abs(result[metric] - anchor[metric]))
    return sorted([anchor, *others[-1:]], key=lambda result: result[metric])


def _format_label(result: CaseResult) -> str:
    return f"{result.label} (inexact)" if result.is_inexact else result.label


def _append_workload(title: str, workload: str) -> str:
    return f"{title} ({workload})" if workload else title
