"""Horizontal bar charts. Each bar is below its label, so that long names fit on narrow screens."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.text import Text

from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.charts.canvas import (
    GRID_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    Chart,
    render_chart,
    truncate_label,
)
from nextword_bench.report.grouping import group_by, interleave_by
from nextword_bench.report.result_group import CaseResult, ResultGroup

MAX_BARS = 12
_HEADING_LINE_LENGTH = 50
_MAX_LINE_LENGTH = 62  # characters of a label and its annotation
# Heights in inches, which are also the data units of the y axis.
_ROW_HEIGHT = 0.43
_HEADING_LINE_HEIGHT = 0.2
_LABEL_LINE_HEIGHT = 0.17
_BAR_HEIGHT = 0.13
_X_AXIS_HEIGHT = 0.5


@dataclass(frozen=True)
class Bar:
    label: str
    color: str
    annotation: str
    length: Estimate | None = None
    solid_length: float | None = None  # the part that is opaque; None for the entire bar
    dots: Sequence[float] = ()  # values that are drawn instead of a bar

    @property
    def max_value(self) -> float:
        end = (self.length.high or self.length.value) if self.length else 0
        return max([0, end, *self.dots])

    @property
    def has_two_lines(self) -> bool:
        """Whether the annotation is below the label, because they are too long for one line."""
        return len(self.label) + len(self.annotation) > _MAX_LINE_LENGTH

    @property
    def height(self) -> float:
        return _ROW_HEIGHT + _LABEL_LINE_HEIGHT * self.has_two_lines


type BarRow = Bar | str  # a string is a heading


def limit_bar_count(group: ResultGroup) -> ResultGroup:
    """Keep as many complete workloads as fit in a chart, selected round-robin by model."""
    workloads = group_by(group.results, group.describe_workload)
    selected_results: list[CaseResult] = []
    for results in interleave_by(workloads, lambda results: results[0].case.model):
        if selected_results and len(selected_results) + len(results) > MAX_BARS:
            break
        selected_results += results[:MAX_BARS]
    return group.with_results(result for result in group.results if result in selected_results)


def build_bar_rows(
    results: Sequence[CaseResult],
    get_heading: Callable[[CaseResult], str],
    make_bar: Callable[[CaseResult], Bar],
) -> list[BarRow]:
    """Return a bar for each of `results`, grouped under their headings. An empty heading is omitted."""
    rows: list[BarRow] = []
    for section_results in group_by(results, get_heading):
        heading = get_heading(section_results[0])
        if heading:
            rows.append(heading)
        rows += map(make_bar, section_results)
    return rows


def render_bar_chart(
    name: str,
    title: str,
    caption: str,
    scope: str,
    rows: Sequence[BarRow],
    axis_label: str,
    reference_value: float = 0,
) -> Chart:
    """Render `rows` from top to bottom. A `reference_value` other than 0 is marked on every bar."""
    row_tops = []
    height = 0.0
    for row in rows:
        row_tops.append(height)
        height += (
            row.height if isinstance(row, Bar) else 0.09 + _HEADING_LINE_HEIGHT * len(_wrap_heading(row))
        )
    max_value = max(1.05 * reference_value, *(row.max_value for row in rows if isinstance(row, Bar)))

    def draw_figure(figure: Figure) -> None:
        figure.set_layout_engine(None)
        axis_fraction = _X_AXIS_HEIGHT / (height + _X_AXIS_HEIGHT)
        ax = figure.add_axes((0.008, axis_fraction, 0.984, 1 - axis_fraction))
        ax.set(xlim=(0, 1.04 * max_value or 1), ylim=(height + 0.02, 0), yticks=[], xlabel=axis_label)
        ax.locator_params("x", nbins=6)
        ax.set_xticks([tick for tick in ax.get_xticks() if tick <= 0.95 * ax.get_xlim()[1]])
        ax.xaxis.set_major_formatter("{x:,.10g}")
        ax.get_xticklabels()[0].set_horizontalalignment("left")
        ax.tick_params(bottom=True, color=GRID_COLOR)
        ax.grid(False)
        ax.spines["left"].set_visible(False)
        for row, top in zip(rows, row_tops, strict=True):
            if isinstance(row, Bar):
                _draw_bar(ax, row, top, reference_value)
            else:
                _draw_heading(ax, row, top)

    return render_chart(name, title, caption, scope, draw_figure, height + _X_AXIS_HEIGHT)


def _draw_heading(ax: Axes, heading: str, top: float) -> None:
    for line_number, line in enumerate(_wrap_heading(heading), 1):
        text = _add_text(
            ax, 0, top + 0.06 + _HEADING_LINE_HEIGHT * line_number, line, size=9.5, weight="bold"
        )
        _truncate_to_fit(text, ax.bbox.x1)


def _draw_bar(ax: Axes, bar: Bar, top: float, reference_value: float) -> None:
    label = _add_text(ax, 0, top + 0.2, truncate_label(bar.label, 80))
    top += bar.height - _ROW_HEIGHT
    annotation = _add_text(ax, 1, top + 0.2, bar.annotation, ha="right", size=9, color=MUTED_COLOR)
    _truncate_to_fit(label, ax.bbox.x1 if bar.has_two_lines else annotation.get_window_extent().x0 - 15)
    y = top + 0.26 + _BAR_HEIGHT / 2

    def fill_bar(length: float, color: str, alpha: float = 1) -> None:
        corner = 0, y - _BAR_HEIGHT / 2
        # The limits are fixed, and `barh` would spend most of its time on updating them.
        ax.add_artist(Rectangle(corner, length, _BAR_HEIGHT, color=color, alpha=alpha, linewidth=0))

    fill_bar(ax.get_xlim()[1], GRID_COLOR, 0.45)
    if bar.dots:
        ax.plot(bar.dots, [y] * len(bar.dots), "o", color=bar.color, alpha=0.6, ms=6, mew=0, clip_on=False)
    elif bar.length:
        if bar.solid_length is None:
            fill_bar(bar.length.value, bar.color)
        else:
            fill_bar(bar.length.value, bar.color, 0.45)
            fill_bar(bar.solid_length, bar.color)
        if bar.length.low is not None and bar.length.high is not None:
            ax.plot([bar.length.low, bar.length.high], [y] * 2, "|-", color=TEXT_COLOR, linewidth=1.2, ms=4)
    if reference_value:
        # The marks are above and below the bar, so that they hide no whisker. NaN separates the two.
        ys = [y + sign * _BAR_HEIGHT * offset for sign in (-1, 1) for offset in (0.5, 0.8, math.nan)]
        ax.plot([reference_value] * len(ys), ys, color=TEXT_COLOR, linewidth=1.4, solid_capstyle="butt")


def _add_text(ax: Axes, x: float, y: float, text: str, **style: str | float) -> Text:
    """Add `text` with `x` as a fraction of the axes' width and `y` in data units."""
    artist = ax.text(x, y, text, transform=ax.get_yaxis_transform())
    artist.set(**style)
    return artist


def _truncate_to_fit(artist: Text, max_x_pixels: float) -> None:
    full_text = artist.get_text()
    for max_length in range(len(full_text) - 2, 4, -2):
        if artist.get_window_extent().x1 <= max_x_pixels:
            return
        artist.set_text(truncate_label(full_text, max_length))


def _wrap_heading(heading: str) -> list[str]:
    return textwrap.wrap(truncate_label(heading, 3 * _HEADING_LINE_LENGTH), _HEADING_LINE_LENGTH)
