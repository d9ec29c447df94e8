"""Line charts of quality against one parameter: the n-gram order, or the beam width."""

import re
from collections.abc import Iterator

from matplotlib.figure import Figure

from nextword_bench.config.strategy import Strategy
from nextword_bench.report.analysis import select_best_decoder
from nextword_bench.report.charts.axes import (
    MetricAxis,
    add_legend,
    configure_size_axis,
    configure_value_axis,
    plot_line,
)
from nextword_bench.report.charts.canvas import INTERVAL_CAPTION, MUTED_COLOR, Chart, render_chart
from nextword_bench.report.charts.tradeoffs import TOP3_AXIS, TRANSLATION_AXES, describe_scope_and_decoder
from nextword_bench.report.formatting import format_estimate
from nextword_bench.report.grouping import group_by
from nextword_bench.report.result_group import CaseResult, ResultGroup
from nextword_bench.report.styles import MARKERS, SeriesStyle

_TOP1_AXIS = MetricAxis("top1", "first suggestion right", "%")
_LINE_STYLES = ("-", "--", ":", "-.")  # their number limits the models in a chart


def draw_ngram_order_chart(group: ResultGroup) -> Iterator[Chart]:
    """Chart the most accurate n-gram model of each order, among those trained on equally many words."""
    orders = {}
    for result in group.filter_by_metrics("top1", "top3").results:
        order = _get_ngram_order(result)
        if order:
            orders[result] = order
    result_by_order = _select_best_by_order(group, orders)
    if len(result_by_order) < 2:
        return
    plotted = group.with_results(result_by_order.values())

    def draw_figure(figure: Figure) -> None:
        ax = figure.subplots()
        lines = {}
        for axis, marker in zip((TOP3_AXIS, _TOP1_AXIS), MARKERS, strict=False):
            estimates = [axis.get_estimate(result) for result in plotted.results]
            lines[axis.label] = plot_line(
                ax, list(result_by_order), estimates, SeriesStyle(MUTED_COLOR, marker)
            )
        lines[_TOP1_AXIS.label].set_linestyle("--")
        add_legend(figure, lines)
        configure_value_axis(ax, "y", "accuracy", "%", [0])
        ax.set(xticks=list(result_by_order), xlabel="n-gram order (tokens)")

    first, last = plotted.results[0], plotted.results[-1]
    title = (
        f"Top-3 accuracy goes from {TOP3_AXIS.format_value(first)} at order {orders[first]} "
        f"to {TOP3_AXIS.format_value(last)} at order {orders[last]}"
    )
    caption = f"The most accurate model of each order; they may differ in pruning too. {INTERVAL_CAPTION}"
    models = [result.case.model for result in plotted.results]
    scope = f"{', '.join(models)}; {plotted.describe_common_settings()}."
    omitted_models = dict.fromkeys(result.case.model for result in orders if result.case.model not in models)
    if omitted_models:
        scope += f" Left out: {', '.join(omitted_models)}."
    yield render_chart(group.make_id("order"), title, caption, scope, draw_figure)


def draw_beam_width_chart(group: ResultGroup) -> Iterator[Chart]:
    """Chart BLEU and chrF against the beam width, with a line for each model."""
    eligible = group.filter_by_metrics("bleu", "chrf")
    subgroup = max(
        eligible.split_by_settings("model", "strategy"),
        key=lambda subgroup: subgroup.count_values("strategy"),
        default=eligible,
    )
    results_by_model = group_by(subgroup.results, lambda result: result.case.model)
    all_series = [_select_by_beam_width(group.with_results(results)) for results in results_by_model]
    all_series = [series for series in all_series if len(series) > 1][: len(_LINE_STYLES)]
    if not all_series:
        return

    def draw_figure(figure: Figure) -> None:
        panels = figure.subplots(len(TRANSLATION_AXES), sharex=True)
        lines = {}
        for ax, axis in zip(panels, TRANSLATION_AXES, strict=True):
            for series, marker, line_style in zip(all_series, MARKERS, _LINE_STYLES, strict=False):
                first = series[min(series)]
                estimates = [axis.get_estimate(result) for result in series.values()]
                line = plot_line(ax, list(series), estimates, SeriesStyle(group.get_color(first), marker))
                line.set(linestyle=line_style)
                lines[first.case.model] = line
            ax.set_ylabel(f"{axis.label} ({axis.unit})")
        configure_size_axis(
            panels[-1], "beam width (beams)", [width for series in all_series for width in series]
        )
        if len(lines) > 1:
            add_legend(figure, lines)

    (min_width, first), *_, (max_width, last) = all_series[0].items()
    title = (
        f"{first.case.model}'s BLEU goes from {format_estimate(first.metrics['bleu'])} at width {min_width} "
        f"to {format_estimate(last.metrics['bleu'])} at width {max_width}"
    )
    caption = "Higher is better, and width 1 is greedy. Whiskers are 95% intervals over the sentences."
    plotted = group.with_results(result for series in all_series for result in series.values())
    scope = describe_scope_and_decoder(plotted, eligible)
    yield render_chart(group.make_id("quality-beams"), title, caption, scope, draw_figure, 4.2)


def _get_ngram_order(result: CaseResult) -> int | None:
    measurements = result.reader.select_measurements(result.record, "order")
    if len(measurements):
        return int(measurements.value.iloc[0])
    match = re.fullmatch(r"ngram(\d)", result.case.model)  # older runs did not record the order
    return int(match[1]) if match else None


def _select_best_by_order(group: ResultGroup, orders: dict[CaseResult, int]) -> dict[int, CaseResult]:
    """Return the most accurate result by ascending order, for the training size that has the most orders."""
    candidates = []
    for subgroup in group.with_results(orders).split_by_settings("model"):
        for results in group_by(subgroup.results, lambda result: result.metrics.get("train_words")):
            results.sort(key=lambda result: (orders[result], result["top3"]))
            candidates.append({orders[result]: result for result in results})
    return max(candidates, key=len, default={})


def _select_by_beam_width(group: ResultGroup) -> dict[int, CaseResult]:
    """Return the largest set of results whose strategies differ only in `num_beams`, by ascending width."""
    strategies = {
        result: Strategy.parse(result.case.strategy) for result in select_best_decoder(group).results
    }

    def get_other_parameters(result: CaseResult) -> str:
        return strategies[result].model_dump_json(exclude={"num_beams"})

    results = max(group_by(strategies, get_other_parameters), key=len)
    results.sort(key=lambda result: strategies[result].num_beams)
    return {strategies[result].num_beams: result for result in results}
