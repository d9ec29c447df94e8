"""History charts: one metric from run to run, for the workloads in which it changed most."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nextword_bench.config.metrics import REGRESSION_RULES
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.charts.axes import (
    MAX_LINES,
    MetricAxis,
    add_legend,
    configure_value_axis,
    plot_line,
)
from nextword_bench.report.charts.canvas import Chart, render_chart, truncate_label
from nextword_bench.report.findings import MetricSeries
from nextword_bench.report.grouping import group_by
from nextword_bench.report.history import build_metric_series
from nextword_bench.report.messages import describe_series
from nextword_bench.report.result_group import CaseResult, ResultGroup
from nextword_bench.results.reader import RunReader

_MAX_PANELS = 3
_MAX_HORIZONTAL_TICKS = 5
_MAX_TICKS = 24  # rotated


class _HistoryChartSpec(NamedTuple):
    name: str
    axis: MetricAxis
    caption: str
    min_relative_range: float = 0  # a metric that varies less gets no chart


_HISTORY_CHARTS = (
    _HistoryChartSpec(
        "speedup",
        MetricAxis("speedup", "speed-up", "x"),
        "Higher is faster, and most of the machine's drift cancels out.",
    ),
    _HistoryChartSpec(
        "latency",
        MetricAxis("latency_ms", "latency", "ms"),
        "Lower is faster. When all lines move, it was the machine.",
    ),
    _HistoryChartSpec(
        "memory",
        MetricAxis("total_memory_mb", "memory", "MB"),
        "Lower is smaller.",
        REGRESSION_RULES["model_memory_mb"].threshold,
    ),
    _HistoryChartSpec(
        "accuracy",
        MetricAxis("top3", "top-3 accuracy", "%"),
        "Higher is better.",
        REGRESSION_RULES["top3"].threshold,
    ),
    _HistoryChartSpec(
        "bleu", MetricAxis("bleu", "BLEU", "points"), "Higher is better.", REGRESSION_RULES["bleu"].threshold
    ),
)


def draw_history_charts(group: ResultGroup) -> Iterator[Chart]:
    for spec in _HISTORY_CHARTS:
        all_series = build_metric_series(group, spec.axis.metric)
        if all_series and all_series[0].relative_range >= spec.min_relative_range:
            yield _render_history_chart(group, spec, all_series)


def _render_history_chart(
    group: ResultGroup, spec: _HistoryChartSpec, all_series: list[MetricSeries]
) -> Chart:
    """Render a panel for each workload, with a line for each of its series."""
    series_by_workload = group_by(
        all_series, lambda series: (series.results[0].case.workload_key, series.results[0].record.data)
    )
    panels = [workload_series[:MAX_LINES] for workload_series in series_by_workload[:_MAX_PANELS]]
    plotted = group.with_results(series.results[-1] for panel in panels for series in panel)

    def draw_figure(figure: Figure) -> None:
        lines: dict[str, Line2D] = {}
        for ax, panel in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
            lines |= _draw_panel(ax, plotted, spec.axis, panel)
        has_commit = _list_readers(group, panels[-1])[-1].run.git_commit
        ax.set_xlabel("run and commit (+: uncommitted changes)" if has_commit else "run and start (UTC)")
        add_legend(figure, lines)

    scope = f"{plotted.describe_common_settings()}."
    if len(plotted.results) < len(all_series):
        scope = f"Of {len(all_series)} cases, those that changed most: {scope}"
    has_problem = any(_list_problems(group, series) for panel in panels for series in panel)
    problem_caption = "A cross marks a run without a valid result. " if has_problem else ""
    axis = spec.axis
    return render_chart(
        group.make_id(f"history-{spec.name}"),
        f"The {describe_series(group, all_series[0], axis.label, axis.unit_suffix)}",
        f"{spec.caption} {problem_caption}Runs are not interleaved; use guard to confirm a change.",
        scope,
        draw_figure,
        1.5 + 2 * len(panels),
    )


def _draw_panel(
    ax: Axes, plotted: ResultGroup, axis: MetricAxis, panel: list[MetricSeries]
) -> dict[str, Line2D]:
    """Plot the series of one workload, and return their lines by label."""
    readers = _list_readers(plotted, panel)
    lines = {}
    values = []
    problem_counts: Counter[int] = Counter()  # by run index
    for series in panel:
        label = series.results[0].label
        style = plotted.styles[label]
        estimates = {readers.index(result.reader): axis.get_estimate(result) for result in series.results}
        values += [estimate.value for estimate in estimates.values()]
        for result in _list_problems(plotted, series):
            index = readers.index(result.reader)
            estimates[index] = Estimate(math.nan)  # interrupts the line
            status = str(result.record.status) if len(readers) <= _MAX_HORIZONTAL_TICKS * 2 else ""
            _mark_problem(ax, index, problem_counts[index], status, style.color)
            problem_counts[index] += 1
        run_indices = sorted(estimates)
        lines[label] = plot_line(ax, run_indices, [estimates[index] for index in run_indices], style)
    configure_value_axis(ax, "y", axis.label, axis.unit, values)
    last_index = len(readers) - 1
    ticks = range(last_index, -1, -math.ceil(len(readers) / _MAX_TICKS))
    is_rotated = len(ticks) > _MAX_HORIZONTAL_TICKS
    template = "#{number} {name}" if is_rotated else "#{number}\n{name}"
    labels = [plotted.get_run_label(readers[index], template) for index in ticks]
    ax.set_xticks(ticks, labels, size=8, rotation=90 if is_rotated else 0)
    ax.set_xlim(-0.12 * last_index, 1.12 * last_index)
    workload = panel[0].results[0].describe_settings(plotted.varying_settings)
    ax.set_title(truncate_label(workload, 52), loc="left", size=9)
    return lines


def _mark_problem(ax: Axes, run_index: int, row: int, status: str, color: str) -> None:
    """Draw a cross with `status` above the x axis. `row` counts the crosses below it."""
    y = 0.05 + 0.14 * row
    transform = ax.get_xaxis_transform()
    ax.plot([run_index], [y], "x", color=color, ms=7, mew=2, transform=transform)
    ax.text(run_index, y + 0.04, status, size=7.5, ha="center", transform=transform)


def _list_problems(group: ResultGroup, series: MetricSeries) -> list[CaseResult]:
    """Return the results of the case of `series` that mismatched, failed or are unverified."""
    case_id = series.results[0].record.id
    return [result for result in group.history if result.record.id == case_id and result.has_problem]


def _list_readers(group: ResultGroup, panel: list[MetricSeries]) -> list[RunReader]:
    """Return the readers of the runs in which a case of `panel` has a value or a problem, oldest first."""
    panel_readers = {
        result.reader for series in panel for result in [*series.results, *_list_problems(group, series)]
    }
    return [reader for reader in group.readers if reader in panel_readers]
