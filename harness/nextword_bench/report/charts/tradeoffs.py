"""Scatter plots of quality against cost, for suggestion models, translations and strategies."""

from collections.abc import Callable, Iterator, Sequence

from matplotlib.figure import Figure

from nextword_bench.report.analysis import select_translations
from nextword_bench.report.charts.axes import (
    MetricAxis,
    Point,
    configure_quality_axis,
    configure_value_axis,
    label_points,
    plot_points,
    shade_dominated_region,
)
from nextword_bench.report.charts.canvas import (
    INTERVAL_CAPTION,
    Chart,
    describe_scope,
    freeze_layout,
    render_chart,
)
from nextword_bench.report.examples import select_strategies
from nextword_bench.report.findings import SpeedupDirection
from nextword_bench.report.formatting import format_number
from nextword_bench.report.result_group import CaseResult, ResultGroup
from nextword_bench.report.time_comparison import compare_speed

TOP3_AXIS = MetricAxis("top3", "next word in the top 3", "%")
TRANSLATION_AXES = (MetricAxis("bleu", "BLEU", "points"), MetricAxis("chrf", "chrF", "points"))

LATENCY_AXIS = MetricAxis("latency_ms", "one call", "ms")
_LOGPROB_AXIS = MetricAxis("logprob", "log-probability", "nats/token")
_REPETITION_AXIS = MetricAxis("repetition", "repeated 4-grams", "%")
_ACCURACY_COST_AXES = {  # by chart name
    "accuracy": MetricAxis("latency_ms", "one prediction", "ms"),
    "accuracy-size": MetricAxis("model_size_mb", "model size", "MB"),
    "accuracy-memory": MetricAxis("total_memory_mb", "peak memory", "MB"),
}
_MAX_LABELS = 12
_INCHES_PER_LABEL = 0.4  # of a chart's height
_MAX_POINTS = 60
_PARETO_CAPTION = (
    "Upper left is better. Filled points are the Pareto front, which dominates the shaded area. "
    f"{INTERVAL_CAPTION}"
)


def find_pareto_front(
    results: Sequence[CaseResult],
    cost_metric: str,
    quality_metric: str,
    to_score: Callable[[float], float] = float,
) -> list[CaseResult]:
    """Return the results that no other dominates in cost and quality, in ascending order of cost.

    `to_score` converts a value of `quality_metric` to a number for which higher is better.
    """

    def get_rank(result: CaseResult) -> tuple[float, float]:
        return result[cost_metric], -to_score(result[quality_metric])

    front: list[CaseResult] = []
    for result in sorted(results, key=get_rank):
        if (
            not front
            or to_score(result[quality_metric]) > to_score(front[-1][quality_metric])
            or get_rank(result) == get_rank(front[-1])
        ):
            front.append(result)
    return front


def draw_accuracy_charts(group: ResultGroup) -> Iterator[Chart]:
    """Chart the top-3 accuracy of models against their latency, their size and their memory."""
    for name, cost_axis in _ACCURACY_COST_AXES.items():
        eligible = group.filter_by_metrics("top3", cost_axis.metric)
        plotted = max(
            eligible.split_by_settings("model"), key=lambda subgroup: len(subgroup.results), default=eligible
        )
        if len(plotted.results) > 1:
            title = describe_tradeoff(plotted, cost_axis, TOP3_AXIS, "top-3 accuracy", _get_series_label)
            yield render_scatter_chart(
                name, title, _PARETO_CAPTION, plotted, eligible, cost_axis, [TOP3_AXIS], _get_series_label
            )


def draw_translation_time_chart(group: ResultGroup) -> Iterator[Chart]:
    """Chart BLEU and chrF against the latency of a call."""
    eligible = group.filter_by_metrics("bleu", "chrf")
    if not eligible.results:
        return
    plotted = select_translations(group)
    if len(plotted.results) > 1:
        get_label = plotted.describe_workload
        title = describe_tradeoff(plotted, LATENCY_AXIS, TRANSLATION_AXES[0], "BLEU", get_label)
        yield render_scatter_chart(
            "quality-time",
            title,
            _PARETO_CAPTION,
            plotted,
            eligible,
            LATENCY_AXIS,
            TRANSLATION_AXES,
            get_label,
        )


def draw_strategy_chart(group: ResultGroup) -> Iterator[Chart]:
    """Chart the log-probability and the repetition of each strategy against the latency of a call."""
    eligible = group.filter_by_metrics("logprob")
    plotted = select_strategies(eligible)
    if len(plotted.results) < 2:
        return
    quality_axes = [_LOGPROB_AXIS]
    likeliest = max(plotted.results, key=lambda result: result["logprob"])
    title = (
        f"{likeliest.case.strategy} gives the likeliest text"
        f"{_format_significance_caveat(likeliest, plotted, 'logprob')}, "
        f"in {LATENCY_AXIS.format_value(likeliest)}"
    )
    if all(result.has_metrics("repetition") for result in plotted.results):
        quality_axes.append(_REPETITION_AXIS)
        most_repetitive = max(plotted.results, key=lambda result: result["repetition"])
        if most_repetitive["repetition"]:
            title += ", but" if most_repetitive is likeliest else f"; {most_repetitive.case.strategy}"
            title += f" repeats {_REPETITION_AXIS.format_value(most_repetitive)} of its 4-grams"
    yield render_scatter_chart(
        "strategies",
        title,
        f"Higher is likelier, and more repetitive; to the left is faster. {INTERVAL_CAPTION}",
        plotted,
        eligible,
        LATENCY_AXIS,
        quality_axes,
        plotted.describe_workload,
        show_pareto_front=False,
    )


def describe_tradeoff(
    group: ResultGroup,
    cost_axis: MetricAxis,
    quality_axis: MetricAxis,
    quality_name: str,
    get_label: Callable[[CaseResult], str],
) -> str:
    """Return a title that states the two ends of the Pareto front of `group`."""

    def describe_point(result: CaseResult) -> str:
        is_percent = quality_axis.unit == "%"
        quality = (
            quality_axis.format_value(result) if is_percent else format_number(result[quality_axis.metric])
        )
        return f"{quality} for {cost_axis.format_value(result)}"

    front = find_pareto_front(group.results, cost_axis.metric, quality_axis.metric)
    cheapest, best = front[0], front[-1]
    if best[cost_axis.metric] == cheapest[cost_axis.metric]:
        caveat = _format_significance_caveat(cheapest, group, quality_axis.metric)
        return (
            f"{get_label(cheapest)} is the cheapest and has the highest {quality_name}{caveat}: "
            f"{describe_point(cheapest)}"
        )
    caveat = _format_significance_caveat(best, group, quality_axis.metric)
    title = f"{get_label(best)} has the highest {quality_name}{caveat}, {describe_point(best)}"
    if cost_axis.metric == "latency_ms" and all(
        compare_speed(result, best) in (SpeedupDirection.NOT_SIGNIFICANT, SpeedupDirection.SLOWER)
        for result in group.results
        if result is not best
    ):
        return f"{title}; no other is clearly cheaper"
    return f"{title}; the cheapest, {get_label(cheapest)}, gives {describe_point(cheapest)}"


def describe_scope_and_decoder(plotted: ResultGroup, eligible: ResultGroup) -> str:
    """Return `describe_scope`, followed by the decoder if all plotted cases have the same one."""
    scope = describe_scope(plotted, eligible)
    decoders = {result.decoder_label for result in plotted.results}
    return f"{scope} Decoder: {decoders.pop()}." if len(decoders) == 1 else scope


def render_scatter_chart(
    name: str,
    title: str,
    caption: str,
    plotted: ResultGroup,
    eligible: ResultGroup,
    cost_axis: MetricAxis,
    quality_axes: Sequence[MetricAxis],
    get_label: Callable[[CaseResult], str],
    show_pareto_front: bool = True,
) -> Chart:
    """Render a panel for each of `quality_axes`. With many points, only the Pareto front is labeled."""
    first_front = find_pareto_front(
        plotted.results, cost_axis.metric, quality_axes[0].metric, quality_axes[0].to_score
    )
    results = list(dict.fromkeys([*first_front, *plotted.results]))[:_MAX_POINTS]
    labeled_results = results
    if len(results) > _MAX_LABELS:
        labeled_results = first_front[:: 1 + len(first_front) // _MAX_LABELS]

    def make_points(quality_axis: MetricAxis) -> list[Point]:
        front = find_pareto_front(results, cost_axis.metric, quality_axis.metric, quality_axis.to_score)
        return [
            Point(
                label=get_label(result) if result in labeled_results else "",
                style=plotted.styles[result.label],
                x=cost_axis.get_estimate(result),
                y=quality_axis.get_estimate(result),
                is_hollow=show_pareto_front and result not in front,
            )
            for result in results
        ]

    def draw_figure(figure: Figure) -> None:
        panels = figure.subplots(len(quality_axes), sharex=True, squeeze=False)[:, 0]
        points_by_panel = [make_points(quality_axis) for quality_axis in quality_axes]
        for ax, quality_axis, points in zip(panels, quality_axes, points_by_panel, strict=True):
            plot_points(ax, points)
            configure_quality_axis(ax, quality_axis)
        costs = [result[cost_axis.metric] for result in results]
        configure_value_axis(panels[-1], "x", cost_axis.label, cost_axis.unit, costs)
        freeze_layout(figure)
        for ax, quality_axis, points in zip(panels, quality_axes, points_by_panel, strict=True):
            label_points(ax, points)
            if show_pareto_front:
                front = [point for point in points if not point.is_hollow]
                shade_dominated_region(ax, front, is_lower_better=quality_axis.floor is not None)

    scope = describe_scope_and_decoder(plotted.with_results(results), eligible)
    height_inches = max(1.7 + 1.6 * len(quality_axes), _INCHES_PER_LABEL * len(labeled_results))
    return render_chart(plotted.make_id(name), title, caption, scope, draw_figure, height_inches)


def _get_series_label(result: CaseResult) -> str:
    return result.label


def _format_significance_caveat(best: CaseResult, group: ResultGroup, metric: str) -> str:
    """Return "" if `best` is significantly above every other workload in `metric`, and else a caveat."""
    others = [result for result in group.results if result.case.workload_key != best.case.workload_key]
    if best.is_significantly_above(others, metric):
        return ""
    return (
        " (too few samples for an interval)" if best.metrics[metric].low is None else " (not significantly)"
    )
