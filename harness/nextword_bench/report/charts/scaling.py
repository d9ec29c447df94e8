"""Line charts of step time against output position, and of throughput against batch size."""

from collections.abc import Iterator
from typing import NamedTuple

from matplotlib.figure import Figure

from nextword_bench.measurement.statistics import Estimate, estimate_median
from nextword_bench.report.charts.axes import (
    MAX_LINES,
    add_legend,
    configure_size_axis,
    configure_value_axis,
    plot_line,
)
from nextword_bench.report.charts.canvas import MUTED_COLOR, Chart, describe_scope, render_chart
from nextword_bench.report.formatting import format_number
from nextword_bench.report.grouping import group_by
from nextword_bench.report.result_group import CaseResult, ResultGroup

_MIN_NEW_TOKENS = 4
_MAX_SEARCHED_WORKLOADS = 20  # in the search for a workload that has step times


class _StepTimes(NamedTuple):
    medians: list[Estimate]  # of each step after the first
    change: Estimate  # the last of these steps minus the first, paired by call


def draw_position_chart(group: ResultGroup) -> Iterator[Chart]:
    """Chart the step times of one workload, preferring one with both cached and uncached decoders."""

    def rank_workload(workload: ResultGroup) -> tuple[bool, int, int]:
        has_both_kinds = len({result.decoder_spec.uses_cache for result in workload.results}) > 1
        return has_both_kinds, workload.results[0].case.new_tokens, len(workload.results)

    eligible = group.filter_by_metrics("tpot_ms")
    workloads = sorted(eligible.split_by_settings(), key=rank_workload, reverse=True)
    for workload in workloads[:_MAX_SEARCHED_WORKLOADS]:
        estimates = {result: _estimate_step_times(result) for result in workload.results[:MAX_LINES]}
        step_times = {result: times for result, times in estimates.items() if times}
        if step_times:
            yield _render_position_chart(eligible, step_times)
            return


def draw_throughput_chart(group: ResultGroup) -> Iterator[Chart]:
    """Chart tokens per second against batch size, with the limit that memory bandwidth sets."""
    eligible = group.filter_by_metrics("tokens_per_s")
    all_series = _select_batch_series(eligible)
    if not all_series:
        return
    plotted = group.with_results(result for series in all_series for result in series)
    result_by_batch: dict[int, CaseResult] = {}
    for result in sorted(plotted.results, key=lambda result: result.case.batch):
        result_by_batch.setdefault(result.case.batch, result)
    ceilings = {}
    for batch, result in result_by_batch.items():
        ceiling = _compute_bandwidth_ceiling(result)
        if ceiling:
            ceilings[batch] = ceiling

    def draw_figure(figure: Figure) -> None:
        ax = figure.subplots()
        lines = {}
        for series in all_series:
            batches = [result.case.batch for result in series]
            rates = [result.metrics["tokens_per_s"] for result in series]
            lines[series[0].decoder_label] = plot_line(ax, batches, rates, group.styles[series[0].label])
        if ceilings:
            lines["bandwidth ceiling"] = ax.plot(
                list(ceilings), list(ceilings.values()), "--", color=MUTED_COLOR
            )[0]
        add_legend(figure, lines)
        configure_size_axis(ax, "batch size (prompts a call)", list(result_by_batch))
        values = [*ceilings.values(), *(result["tokens_per_s"] for result in plotted.results)]
        configure_value_axis(ax, "y", "throughput", "tokens/s", values)

    first, last = all_series[0][0], all_series[0][-1]
    title = (
        f"{last.decoder_label} goes from {format_number(first['tokens_per_s'])} tokens/s "
        f"at batch {first.case.batch} to {format_number(last['tokens_per_s'])} at batch {last.case.batch}"
    )
    caption = "Higher is faster; whiskers are 95% intervals."
    if last.case.batch in ceilings:
        title += f", where the ceiling is {format_number(ceilings[last.case.batch])}"
        caption += (
            " The ceiling is one read of weights and cache a token; speculative decoding can exceed it."
        )
    yield render_chart(
        group.make_id("throughput"), title, caption, describe_scope(plotted, eligible), draw_figure
    )


def _estimate_step_times(result: CaseResult) -> _StepTimes | None:
    """Estimate the time of each step after the first, over the calls of at least median length.

    Return None unless the decoder reported exactly one step for each token.
    """
    step_times = result.reader.select_measurements(result.record, "step_ms")
    step_counts = result.reader.select_measurements(result.record, "steps").set_index("sample").value
    median_length = int(step_counts.median())
    if median_length < _MIN_NEW_TOKENS or step_times.empty:
        return None
    reported_counts = step_times.groupby("sample").size().reindex(step_counts.index)
    if (reported_counts != step_counts).any():
        return None
    is_long_call = step_times["sample"].isin(step_counts.index[step_counts >= median_length])
    selected_times = step_times[is_long_call & step_times.step.between(1, median_length - 1)]
    times_by_step = selected_times.pivot(index="step", columns="sample", values="value").to_numpy()
    return _StepTimes(
        medians=[estimate_median(times) for times in times_by_step.tolist()],
        change=estimate_median((times_by_step[-1] - times_by_step[0]).tolist()),
    )


def _render_position_chart(eligible: ResultGroup, step_times: dict[CaseResult, _StepTimes]) -> Chart:
    plotted = eligible.with_results(step_times)

    def draw_figure(figure: Figure) -> None:
        ax = figure.subplots()
        lines = {
            result.decoder_label: plot_line(ax, range(2, len(times) + 2), times, plotted.styles[result.label])
            for result, (times, _) in step_times.items()
        }
        add_legend(figure, lines)
        values = [time.value for times in step_times.values() for time in times.medians]
        configure_value_axis(ax, "y", "time of a step", "ms", values)
        ax.set_xlabel("position in the output (new tokens)")
        ax.locator_params("x", integer=True)

    # The title names one decoder with a cache and one without, preferably two that differ in nothing else.
    clauses = []
    for results in group_by(step_times, lambda result: result.decoder_spec.uses_cache):
        result = max(results, key=lambda result: result.decoder_spec.is_plain_loop)
        clauses.append(f"{_describe_step_times(step_times[result])} ms under {result.decoder_label}")
    return render_chart(
        plotted.make_id("position"),
        f"A step {', and '.join(clauses)}",
        "A step adds a token to each row, and a cache keeps its line flat. Medians with 95% intervals, "
        "from the second token on, for decoders that report each token.",
        describe_scope(plotted, eligible),
        draw_figure,
    )


def _describe_step_times(times: _StepTimes) -> str:
    """State the first and last medians if the paired change confirms their order, and else the median."""
    values = [time.value for time in times.medians]
    first, last = values[0], values[-1]
    low, high = times.change.low or 0, times.change.high or 0
    is_significant = low > 0 if last > first else high < 0
    if is_significant and format_number(first) != format_number(last):
        return f"goes from {format_number(first)} to {format_number(last)}"
    return f"takes about {format_number(estimate_median(values).value)}"


def _select_batch_series(group: ResultGroup) -> list[list[CaseResult]]:
    """Return each decoder's results by batch size, for the settings with the most sizes, fastest first."""
    subgroup = max(
        group.split_by_settings("batch"),
        key=lambda subgroup: (subgroup.count_values("batch"), len(subgroup.results)),
        default=group,
    )
    sorted_results = sorted(subgroup.results, key=lambda result: result.case.batch)
    all_series = group_by(sorted_results, lambda result: result.decoder_label)
    all_series = [series for series in all_series if series[0].case.batch < series[-1].case.batch]
    return sorted(all_series, key=lambda series: -series[-1]["tokens_per_s"])[:MAX_LINES]


def _compute_bandwidth_ceiling(result: CaseResult) -> float | None:
    """Return the tokens per second if each step read its weights and cache at the measured bandwidth."""
    bandwidth_gb_s, step_mb, tokens, steps = (
        result.reader.select_measurements(result.record, metric).value
        for metric in ("bandwidth_gb_s", "step_mb", "tokens", "steps")
    )
    if bandwidth_gb_s.empty or step_mb.empty:
        return None
    return float(tokens.sum() / steps.sum() * 1e3 * bandwidth_gb_s.median() / step_mb.median())
