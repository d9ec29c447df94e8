"""Axes, legends, lines and labeled points, with confidence intervals."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox

from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.charts.canvas import BACKGROUND_COLOR, GRID_COLOR, truncate_label
from nextword_bench.report.formatting import format_number
from nextword_bench.report.result_group import CaseResult
from nextword_bench.report.styles import SeriesStyle
from nextword_bench.system.percent import convert_to_percent

MAX_LINES = 8
_MAX_LINEAR_RATIO = 8  # values that span a larger factor get a log scale
_MAX_WHISKERS = 10
_MAX_MARKERS = 16
_LEGEND_ROW_INCHES = 0.2
_ADJACENT_DISTANCE_PT = 6  # from a point to a label without a leader line
_ADJACENT_DIRECTIONS = ((1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1), (0, 1), (0, -1))
_LEADER_DISTANCES_PT = (16, 28, 42, 58)
# A leader line is never horizontal or vertical, because it would look like a whisker.
_LEADER_DIRECTIONS = [
    (x_sign * x, y_sign * y)
    for x, y in ((1, 0.4), (1, 1), (0.4, 1))
    for y_sign, x_sign in itertools.product((1, -1), repeat=2)
]
_LABEL_OFFSETS = [  # by ascending distance
    *itertools.product([_ADJACENT_DISTANCE_PT], _ADJACENT_DIRECTIONS),
    *itertools.product(_LEADER_DISTANCES_PT, _LEADER_DIRECTIONS),
]


class MetricAxis(NamedTuple):
    """A metric as it is shown on an axis. With the unit "%", fractions are converted to percentages."""

    metric: str
    label: str
    unit: str
    # If set, lower values are better, the scale is logarithmic, and values below this one count as equal.
    floor: float | None = None

    @property
    def scale(self) -> int:
        return 100 if self.unit == "%" else 1

    @property
    def unit_suffix(self) -> str:
        return self.unit if self.unit in ("%", "x") else f" {self.unit}"

    def get_estimate(self, result: CaseResult) -> Estimate:
        return result.metrics[self.metric].map(lambda value: self._apply_floor(value) * self.scale)

    def to_score(self, value: float) -> float:
        """Convert a `value` of the metric to a number for which higher is better."""
        return value if self.floor is None else -self._apply_floor(value)

    def format_value(self, result: CaseResult) -> str:
        value = self._apply_floor(result[self.metric])
        return format_number(convert_to_percent(value) if self.unit == "%" else value) + self.unit_suffix

    def _apply_floor(self, value: float) -> float:
        return value if self.floor is None else max(value, self.floor)


@dataclass(frozen=True)
class Point:
    label: str  # "" for a point without a label
    style: SeriesStyle
    x: Estimate
    y: Estimate
    is_hollow: bool = False


class _LabelPosition(NamedTuple):
    cost: int
    distance_pt: int
    anchor: np.ndarray  # the point of `box` that is nearest to the marker, in pixels
    box: Bbox


def plot_line(ax: Axes, xs: Sequence[float], ys: Sequence[Estimate], style: SeriesStyle) -> Line2D:
    """Plot `ys` against `xs`, with the intervals as whiskers for few points and as a band for many."""
    lows, highs = np.array([[y.low, y.high] for y in ys], dtype=float).T
    if len(xs) <= _MAX_WHISKERS:
        ax.vlines(xs, lows, highs, color=style.color, linewidth=1.2)
    else:
        ax.fill_between(xs, lows, highs, color=style.color, alpha=0.2, linewidth=0)
    marker_step = math.ceil(len(xs) / _MAX_MARKERS)
    values = [y.value for y in ys]
    return ax.plot(xs, values, color=style.color, marker=style.marker, ms=5, markevery=marker_step)[0]


def add_legend(figure: Figure, lines: dict[str, Line2D]) -> None:
    """Add a legend for `lines`, which are keyed by label, and increase the figure's height to fit it."""
    labels = [truncate_label(label, 44) for label in lines]
    column_count = max(1, min(len(labels), 60 // (max(map(len, labels)) + 7)))
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * math.ceil(len(labels) / column_count))
    # The labels are set afterwards, since matplotlib omits a label that starts with an underscore.
    legend = figure.legend(
        lines.values(), [" "] * len(lines), loc="outside upper left", ncols=column_count, fontsize=9
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def configure_value_axis(
    ax: Axes, axis_name: Literal["x", "y"], label: str, unit: str, values: Sequence[float]
) -> None:
    """Start the axis at zero, or use a log scale if `values` span a large factor."""
    axis = ax.xaxis if axis_name == "x" else ax.yaxis
    ratio = max(values) / min(values) if min(values) > 0 else 1
    if ratio > _MAX_LINEAR_RATIO:
        ax.set(**{f"{axis_name}scale": "log"})
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio < 100 else (1,)))
        axis.set_minor_locator(NullLocator())
        axis.set_label_text(f"{label} ({unit}, log scale)")
    else:
        ax.set(**{f"{axis_name}lim": (0, 1.1 * axis.get_data_interval()[1] or 1)})
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axis.set_label_text(f"{label} ({unit})")
    axis.set_major_formatter("{x:,.10g}")


def configure_quality_axis(ax: Axes, metric_axis: MetricAxis) -> None:
    """Label the y axis. With a floor, give it a log scale whose tick at the floor stands for lower values."""
    floor = metric_axis.floor
    if floor is None:
        ax.set_ylabel(f"{metric_axis.label} ({metric_axis.unit})")
        return
    ax.set_yscale("log")
    low, high = ax.yaxis.get_data_interval()
    ax.set_ylim(low / 3, high * 3)
    ax.yaxis.set_major_locator(LogLocator(numticks=12))
    ax.yaxis.set_minor_locator(NullLocator())

    def format_tick(value: float, position: float) -> str:
        number = np.format_float_positional(value, precision=1, fractional=False, trim="-")
        return f"≤ {number}" if math.isclose(value, floor) else number

    ax.yaxis.set_major_formatter(format_tick)
    ax.set_ylabel(f"{metric_axis.label} ({metric_axis.unit}, log scale)")


def configure_size_axis(ax: Axes, label: str, sizes: Sequence[float]) -> None:
    """Give the x axis a log scale with ticks at `sizes`, omitting ticks that would overlap."""
    min_log_spacing = math.log(max(sizes) / min(sizes)) / 11
    ticks = [min(sizes)]
    for size in sorted(sizes):
        if math.log(size / ticks[-1]) > min_log_spacing:
            ticks.append(size)
    ax.set_xscale("log")
    ax.set_xticks(ticks, [f"{tick:,.0f}" for tick in ticks])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set_xlabel(label)


def plot_points(ax: Axes, points: Sequence[Point]) -> None:
    """Plot a marker with a horizontal and a vertical whisker for each of `points`."""
    for point in points:
        x, y = point.x, point.y
        color, marker = point.style
        for xs, ys in (([x.low, x.high], [y.value] * 2), ([x.value] * 2, [y.low, y.high])):
            ax.plot(np.array(xs, dtype=float), np.array(ys, dtype=float), color=color, alpha=0.7, linewidth=1)
        ax.scatter(
            x.value,
            y.value,
            marker=marker,
            s=48,
            color=BACKGROUND_COLOR if point.is_hollow else color,
            edgecolor=color,
            linewidth=1.4,
            zorder=3,
            clip_on=False,
        )
    ax.margins(0.12)


def shade_dominated_region(ax: Axes, pareto_front: Sequence[Point], is_lower_better: bool) -> None:
    """Shade the region of higher cost and worse quality than `pareto_front`, keeping the axis limits."""
    xs, ys = zip(*sorted((point.x.value, point.y.value) for point in pareto_front), strict=True)
    x_limits, y_limits = ax.get_xlim(), ax.get_ylim()
    ax.set(xlim=x_limits, ylim=y_limits)
    ax.fill_between(
        [*xs, x_limits[1]],
        [*ys, ys[-1]],
        y_limits[1] if is_lower_better else y_limits[0],
        step="post",
        color=GRID_COLOR,
        alpha=0.45,
        lw=0,
        zorder=0,
    )


def label_points(ax: Axes, points: Sequence[Point]) -> None:
    """Put each label at the nearest free position, with a dotted leader line if it is far from its point.

    The layout must be frozen. A label that fits nowhere is omitted, since the table lists the case.
    """
    pixels_per_pt = ax.figure.dpi / 72
    ax.autoscale_view()
    centers = [ax.transData.transform((point.x.value, point.y.value)) for point in points]
    marker_boxes = [Bbox([center, center]).padded(4 * pixels_per_pt) for center in centers]
    label_boxes: list[Bbox] = []
    whiskers = [line.get_path().transformed(ax.transData) for line in ax.lines]
    leader_lines: list[Path] = []

    def find_position(center: np.ndarray, half_size: np.ndarray) -> _LabelPosition | None:
        best: _LabelPosition | None = None
        for distance_pt, direction in _LABEL_OFFSETS:
            if best and best.cost <= distance_pt:
                break
            anchor = center + np.multiply(direction, distance_pt * pixels_per_pt)
            box_center = anchor + np.sign(direction) * half_size
            box = Bbox([box_center - half_size, box_center + half_size])
            is_inside = ax.bbox.contains(*box.p0) and ax.bbox.contains(*box.p1)
            if not is_inside or box.count_overlaps([*marker_boxes, *label_boxes]):
                continue
            leader_line = Path([center + np.multiply(direction, 5 * pixels_per_pt), anchor])
            crossings = 2 * sum(whisker.intersects_bbox(box, filled=False) for whisker in whiskers)
            crossings += 8 * sum(line.intersects_bbox(box, filled=False) for line in leader_lines)
            crossings += 8 * sum(map(leader_line.intersects_bbox, label_boxes))
            crossings += 4 * sum(map(leader_line.intersects_bbox, marker_boxes))
            crossings += 2 * sum(leader_line.intersects_path(line, filled=False) for line in leader_lines)
            # Without a leader line, a label next to two markers could belong to either.
            is_ambiguous = (
                distance_pt == _ADJACENT_DISTANCE_PT
                and box.padded(7 * pixels_per_pt).count_overlaps(marker_boxes) > 1
            )
            cost = distance_pt + 11 * crossings + 40 * is_ambiguous
            if best is None or cost < best.cost:
                best = _LabelPosition(cost, distance_pt, anchor, box)
        return best

    for point, center in zip(points, centers, strict=True):
        if not point.label:
            continue
        label = truncate_label(point.label, 28)
        text = ax.text(0, 0, label, size=9, ha="center", va="center", transform=ax.transAxes)
        position = find_position(center, np.divide(text.get_window_extent().size, 2))
        if position is None:
            text.remove()
            continue
        label_boxes.append(position.box.padded(2 * pixels_per_pt))
        to_axes = ax.transAxes.inverted()
        text.set_position(tuple(to_axes.transform((position.box.p0 + position.box.p1) / 2)))
        if position.distance_pt > _ADJACENT_DISTANCE_PT:
            endpoints = to_axes.transform([center, position.anchor])
            ax.add_artist(
                Line2D(*endpoints.T, color=point.style.color, ls=":", lw=1.3, transform=ax.transAxes)
            )
            leader_lines.append(Path([center, position.anchor]))
