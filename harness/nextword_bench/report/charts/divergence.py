"""Charts of the divergence from the float32 model: against context length, memory and latency."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from nextword_bench.config.tasks import EXACT_DIVERGENCE
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.charts.axes import (
    MAX_LINES,
    MetricAxis,
    add_legend,
    configure_quality_axis,
    configure_size_axis,
    configure_value_axis,
    plot_line,
)
from nextword_bench.report.charts.canvas import INTERVAL_CAPTION, Chart, describe_scope, render_chart
from nextword_bench.report.charts.tradeoffs import LATENCY_AXIS, find_pareto_front, render_scatter_chart
from nextword_bench.report.formatting import format_divergence
from nextword_bench.report.grouping import group_by
from nextword_bench.report.result_group import CaseResult, ResultGroup

_DIVERGENCE_AXIS = MetricAxis("kl_divergence", "KL", "nats/token", floor=EXACT_DIVERGENCE)
_MEMORY_AXIS = MetricAxis("post_prefill_total_mb", "memory", "MB")
_COST_AXES = {"divergence-memory": _MEMORY_AXIS, "divergence-latency": LATENCY_AXIS}  # by chart name
_AXES_CAPTION = (
    f"KL is against float32; memory is the model plus the peak after the prefill. {INTERVAL_CAPTION}"
)
_LINE_STYLES = ("-", "--", ":", "-.")  # for the dtypes of one decoder, which share its color


def draw_context_chart(group: ResultGroup) -> Iterator[Chart]:
    """Chart each decoder's divergence, memory and latency against the context length."""
    eligible = group.filter_by_metrics("kl_divergence")
    subgroup = max(
        eligible.split_by_settings("prompt_tokens", "dtype"),
        key=lambda subgroup: (subgroup.count_values("prompt_tokens"), len(subgroup.results)),
        default=eligible,
    )
    if subgroup.count_values("prompt_tokens") < 2:
        return
    results = sorted(subgroup.results, key=_get_context_length)
    all_series = group_by(results, lambda result: _describe_variant(subgroup, result))[:MAX_LINES]
    plotted = group.with_results(result for series in all_series for result in series)
    cost_axes = [axis for axis in _COST_AXES.values() if plotted.filter_by_metrics(axis.metric).results]

    def draw_figure(figure: Figure) -> None:
        panels = figure.subplots(1 + len(cost_axes), sharex=True, height_ratios=[5, *[4] * len(cost_axes)])
        lines = {}
        for ax, axis in zip(panels, [_DIVERGENCE_AXIS, *cost_axes], strict=True):
            for index, series in enumerate(all_series):
                measured = group.with_results(series).filter_by_metrics(axis.metric).results
                if not measured:
                    continue
                lengths, label = list(map(_get_context_length, measured)), series[0].label
                line = plot_line(ax, lengths, list(map(axis.get_estimate, measured)), group.styles[label])
                variant_index = sum(other[0].label == label for other in all_series[:index])
                line.set(linestyle=_LINE_STYLES[variant_index % len(_LINE_STYLES)])
                lines[_describe_variant(subgroup, series[0])] = line
            if axis is _DIVERGENCE_AXIS:
                configure_quality_axis(ax, axis)
            else:
                values = [result[axis.metric] for result in plotted.filter_by_metrics(axis.metric).results]
                configure_value_axis(ax, "y", axis.label, axis.unit, values)
        configure_size_axis(panels[-1], "context (tokens)", list(map(_get_context_length, plotted.results)))
        add_legend(figure, lines)

    first, *_, last = max(
        (series for series in all_series if len(series) > 1),
        key=lambda series: abs(series[-1]["kl_divergence"] - series[0]["kl_divergence"]),
        default=[results[0], results[0]],
    )
    title = f"{_describe_variant(subgroup, first)} has a KL divergence of {_format_value(first)}"
    title += f" at a context of {_get_context_length(first):,} tokens"
    if last is not first:
        title += f", and {_format_value(last)} at {_get_context_length(last):,}"
    caption = f"Lower is better in every panel. {_AXES_CAPTION}"
    scope = describe_scope(plotted, eligible)
    height_inches = 2.6 + 1.9 * len(cost_axes)
    yield render_chart(group.make_id("divergence-context"), title, caption, scope, draw_figure, height_inches)


def draw_cost_charts(group: ResultGroup) -> Iterator[Chart]:
    """Chart the divergence against memory and against latency, at the longest context."""
    for name, cost_axis in _COST_AXES.items():
        eligible = group.filter_by_metrics("kl_divergence", cost_axis.metric)
        plotted = max(
            eligible.split_by_settings("dtype"),
            key=lambda subgroup: (len(subgroup.results), _get_context_length(subgroup.results[0])),
            default=eligible,
        )
        if len(plotted.results) > 1:
            yield _render_cost_chart(name, plotted, eligible, cost_axis)


def _render_cost_chart(
    name: str, plotted: ResultGroup, eligible: ResultGroup, cost_axis: MetricAxis
) -> Chart:
    def describe_point(result: CaseResult) -> str:
        return (
            f"{plotted.describe_case(result)} ({cost_axis.format_value(result)}, KL {_format_value(result)})"
        )

    front = find_pareto_front(
        plotted.results, cost_axis.metric, _DIVERGENCE_AXIS.metric, _DIVERGENCE_AXIS.to_score
    )
    if len(front) == 1:
        title = f"Only {describe_point(front[0])} is on the Pareto front"
    else:
        title = f"The Pareto front runs from {describe_point(front[0])} to {describe_point(front[-1])}"
    caption = (
        "Lower left is better. Filled points are the Pareto front, which dominates the shaded area. "
        f"{_AXES_CAPTION}"
    )
    return render_scatter_chart(
        name, title, caption, plotted, eligible, cost_axis, [_DIVERGENCE_AXIS], plotted.describe_case
    )


def _describe_variant(group: ResultGroup, result: CaseResult) -> str:
    """Name the decoder of `result` and its settings, except the context length."""
    settings = result.describe_settings(name for name in group.workload_settings if name != "prompt_tokens")
    return f"{result.label} ({settings})" if settings else result.label


def _get_context_length(result: CaseResult) -> int:
    return result.case.prompt_tokens or 0


def _format_value(result: CaseResult) -> str:
    return format_divergence(Estimate(result["kl_divergence"]))
