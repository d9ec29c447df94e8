"""Line charts of metrics against a keyword of `--param`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from nextword_bench.config.parameters import ParameterValue, filter_parameters
from nextword_bench.report.charts.axes import (
    MAX_LINES,
    MetricAxis,
    add_legend,
    configure_value_axis,
    plot_line,
)
from nextword_bench.report.charts.canvas import (
    INTERVAL_CAPTION,
    MUTED_COLOR,
    Chart,
    describe_scope,
    render_chart,
    truncate_label,
)
from nextword_bench.report.formatting import format_estimate, format_ratio
from nextword_bench.report.grouping import group_by
from nextword_bench.report.result_group import CaseResult, ResultGroup

_SPEEDUP_AXIS = MetricAxis("speedup", "speed-up", "x")
_LATENCY_AXIS = MetricAxis("latency_ms", "latency", "ms")
_KL_AXIS = MetricAxis("kl_divergence", "KL divergence", "nats/token")
_MAX_RECORDED_CHARTS = 3
_MAX_TICKS = 9
_LINE_OFFSET = 0.04  # between the points of adjacent lines, in ticks, so that whiskers do not overlap


class _Sweep(NamedTuple):
    keyword: str
    lines: dict[str, list[CaseResult]]  # by label; a line's cases differ only in `keyword`

    @property
    def results(self) -> list[CaseResult]:
        return [result for line in self.lines.values() for result in line]

    def get_value(self, result: CaseResult) -> ParameterValue:
        return result.case.decoder_parameters[self.keyword]


def draw_sweep_charts(group: ResultGroup) -> Iterator[Chart]:
    """Chart the speed, the KL divergence and the recorded metrics against the keyword with the most cases."""
    has_speedups = _find_sweep(group.filter_by_metrics("speedup")) is not None
    axes_by_name = {"sweep": _SPEEDUP_AXIS if has_speedups else _LATENCY_AXIS, "sweep-kl": _KL_AXIS}
    for number, metric in enumerate(group.recorded_metrics[:_MAX_RECORDED_CHARTS], start=1):
        axes_by_name[f"sweep-metric{number}"] = MetricAxis(metric, metric, "")
    for name, axis in axes_by_name.items():
        eligible = group.filter_by_metrics(axis.metric)
        eligible = eligible.with_results(result for result in eligible.results if result.case.param)
        if sweep := _find_sweep(eligible):
            yield _render_sweep_chart(name, eligible, sweep, axis)


def _find_sweep(group: ResultGroup) -> _Sweep | None:
    """Return the largest sweep of one keyword on one workload, or None if no keyword varies."""
    sweeps = [
        _build_sweep(workload, keyword)
        for workload in group.split_by_settings()
        for keyword in dict.fromkeys(
            key for result in workload.results for key in result.case.decoder_parameters
        )
    ]
    return max((sweep for sweep in sweeps if sweep.lines), key=lambda sweep: len(sweep.results), default=None)


def _build_sweep(workload: ResultGroup, keyword: str) -> _Sweep:
    def get_line_label(result: CaseResult) -> str:
        other_keywords = result.case.decoder_parameters.keys() - {keyword}
        return result.format_decoder_label(filter_parameters(result.case.param, other_keywords))

    results = [result for result in workload.results if keyword in result.case.decoder_parameters]
    lines = [line for line in group_by(results, get_line_label) if len(line) > 1]
    return _Sweep(keyword, {get_line_label(line[0]): line for line in lines[:MAX_LINES]})


def _render_sweep_chart(name: str, eligible: ResultGroup, sweep: _Sweep, axis: MetricAxis) -> Chart:
    plotted = eligible.with_results(sweep.results)
    values = list(dict.fromkeys(map(sweep.get_value, plotted.results)))
    if not any(isinstance(value, str) for value in values):
        values.sort()
    is_speedup = axis is _SPEEDUP_AXIS

    def get_position(result: CaseResult) -> int:
        return values.index(sweep.get_value(result))

    lines = {label: sorted(line, key=get_position) for label, line in sweep.lines.items()}

    def draw_figure(figure: Figure) -> None:
        ax = figure.subplots()
        offsets = _LINE_OFFSET * (np.arange(len(lines)) - (len(lines) - 1) / 2)
        handles = {
            label: plot_line(
                ax,
                [get_position(result) + offset for result in line],
                list(map(axis.get_estimate, line)),
                plotted.styles[line[0].label],
            )
            for (label, line), offset in zip(lines.items(), offsets, strict=True)
        }
        if is_speedup:
            handles[plotted.results[0].baseline_label] = ax.axhline(1, linestyle="--", color=MUTED_COLOR)
        add_legend(figure, handles)
        metric_values = [result[axis.metric] for result in plotted.results]
        configure_value_axis(ax, "y", axis.label, axis.unit or "weighted mean", metric_values)
        if min(metric_values) < 0:  # a recorded metric may be negative
            ax.autoscale(axis="y")
        ticks = range(0, len(values), -(-len(values) // _MAX_TICKS))
        ax.set_xticks(ticks, [truncate_label(str(values[tick]), 12) for tick in ticks])
        ax.set_xlabel(sweep.keyword)

    def describe_point(result: CaseResult) -> str:
        estimate = axis.get_estimate(result)
        text = (
            format_ratio(estimate)
            if is_speedup
            else format_estimate(estimate, unit=axis.unit_suffix.rstrip())
        )
        return f"{text} at {sweep.keyword}={sweep.get_value(result)}"

    label, line = min(lines.items(), key=lambda item: item[1][0].decoder_spec.report_rank)
    lowest, *_, highest = sorted(line, key=lambda result: result[axis.metric])
    title = f"The {axis.label} of {label} ranges from {describe_point(lowest)} to {describe_point(highest)}"
    caption = f"The values of {sweep.keyword} are evenly spaced. {INTERVAL_CAPTION}"
    if is_speedup:
        caption = f"Above the dashed line is faster than the baseline. {caption}"
    return render_chart(plotted.make_id(name), title, caption, describe_scope(plotted, eligible), draw_figure)
