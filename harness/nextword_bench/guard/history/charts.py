"""The charts of a history: the level of a metric at each measured commit."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from nextword_bench.config.metrics import METRICS, TIME_METRICS
from nextword_bench.guard.history.levels import compute_levels
from nextword_bench.guard.history.schema import LATENCY_METRIC, CaseHistory, Change, History
from nextword_bench.guard.history.summary import format_case_label, format_range
from nextword_bench.report.charts.canvas import BACKGROUND_COLOR, MUTED_COLOR, Chart, render_chart
from nextword_bench.report.labels import get_metric_label

_LEVEL_COLOR = "#0072b2"
_REGRESSION_COLOR = "#d55e00"
_IMPROVEMENT_COLOR = "#009e73"
_MAX_TITLE_CHANGES = 3
_LABEL_WIDTH_FRACTION = 0.18  # of the axes, for a commit's hash
_FAILURE_MARKER_HEIGHT = 0.04  # as a fraction of the axes


def build_charts(history: History, case: CaseHistory, name_prefix: str) -> Iterator[Chart]:
    """Yield a chart for the latency and for each metric that changed, if it has two measured commits."""
    for metric in dict.fromkeys([LATENCY_METRIC, *(change.verdict.metric for change in case.changes)]):
        levels = compute_levels(case, metric)
        if len(levels) > 1:
            yield _build_chart(history, case, metric, levels, f"{name_prefix}-{metric}")


def _build_chart(
    history: History, case: CaseHistory, metric: str, levels: Mapping[int, float], name: str
) -> Chart:
    changes = [change for change in case.changes if change.verdict.metric == metric]
    compared_commits, failures = case.compared_commits, case.failures

    def draw_levels(figure: Figure) -> None:
        axes = figure.subplots()
        axes.plot(
            *zip(*_list_line_points(levels, changes), strict=True), ":", color=_LEVEL_COLOR, linewidth=1
        )
        fill_colors = [_LEVEL_COLOR if index in compared_commits else BACKGROUND_COLOR for index in levels]
        axes.scatter(list(levels), list(levels.values()), 26, fill_colors, edgecolors=_LEVEL_COLOR, zorder=3)
        heights = [_FAILURE_MARKER_HEIGHT] * len(failures)
        axes.plot(list(failures), heights, "x", color=_REGRESSION_COLOR, transform=axes.get_xaxis_transform())
        _mark_changes(axes, history, changes)
        _configure_value_axis(axes, history, metric, levels, case.thresholds[metric])
        last_commit = len(history.commits) - 1
        axes.set_xlim(-0.04 * last_commit, 1.04 * last_commit)
        axes.set_xlabel(f"commits after {history.commits[0].short_hash}")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        axes.grid(False, axis="x")

    legend = [
        (True, "Each point is a measured commit."),
        (not levels.keys() <= {*compared_commits}, "A hollow point is from one short trial."),
        (any(change.kind == "step" for change in changes), "A vertical line marks a step."),
        (any(change.kind != "step" for change in changes), "A band marks a change over several commits."),
        (bool(failures), "At a cross, the case does not work."),
    ]
    caption = " ".join(sentence for applies, sentence in legend if applies)
    scope = format_case_label(history, case.case)
    return render_chart(name, _format_title(history, metric, changes), caption, scope, draw_levels)


def _list_line_points(levels: Mapping[int, float], changes: Sequence[Change]) -> list[tuple[int, float]]:
    """Return the points of the line through `levels`, which is vertical at a step and not a ramp."""
    steps = [change.suspects[0] for change in changes if change.kind == "step"]
    points = [next(iter(levels.items()))]
    for (start, start_level), (end, end_level) in pairwise(levels.items()):
        enclosed_steps = [step for step in steps if start < step <= end]
        if len(enclosed_steps) == 1:
            points += [(enclosed_steps[0], start_level), (enclosed_steps[0], end_level)]
        points.append((end, end_level))
    return points


def _mark_changes(axes: Axes, history: History, changes: Sequence[Change]) -> None:
    for change in changes:
        color = _IMPROVEMENT_COLOR if change.verdict.verdict == "improved" else _REGRESSION_COLOR
        if change.kind == "step":
            axes.axvline(change.suspects[0], color=color, linewidth=1.2)
        else:
            axes.axvspan(change.base, change.new, color=color, alpha=0.15, linewidth=0)
    steps = [change.suspects[0] for change in changes if change.kind == "step"]
    if steps:
        top_axis = axes.secondary_xaxis("top")
        labels = [history.commits[index].short_hash for index in steps]
        min_distance = _LABEL_WIDTH_FRACTION * len(history.commits)
        would_overlap = any(later - earlier < min_distance for earlier, later in pairwise(steps))
        top_axis.set_xticks(steps, labels, rotation=90 if would_overlap else 0, size=9, color=MUTED_COLOR)
        top_axis.spines["top"].set_visible(False)


def _configure_value_axis(
    axes: Axes, history: History, metric: str, levels: Mapping[int, float], threshold: float
) -> None:
    """Label the axis, and make it span at least the threshold, so that noise does not look like a change."""
    first_commit, first_level = next(iter(levels.items()))
    axes.update_datalim([(first_commit, first_level * (1 + sign * threshold)) for sign in (-1, 1)])
    axes.margins(y=0.1)
    if metric in TIME_METRICS:
        axes.yaxis.set_major_formatter(FuncFormatter(lambda level, _: _format_relative_level(level)))
        axes.set_ylabel(f"{get_metric_label(metric)}, relative to {history.commits[first_commit].short_hash}")
    else:
        axes.set_ylabel(f"{metric} ({METRICS[metric].unit})" if metric in METRICS else metric)


def _format_relative_level(level: float) -> str:
    percentage = round(100 * (level - 1), 1)
    return f"{percentage:+g}%" if percentage else "0%"


def _format_title(history: History, metric: str, changes: Sequence[Change]) -> str:
    label = get_metric_label(metric)
    if not changes:
        return f"No change in {label} was confirmed"
    if len(changes) > _MAX_TITLE_CHANGES:
        return f"{label} changed {len(changes)} times"
    parts = []
    for change in changes:
        ratio = change.verdict.ratio
        size = f"{ratio - 1:+.0%}" if ratio else change.verdict.verdict
        if change.kind == "step":
            parts.append(f"{size} at {history.commits[change.suspects[0]].short_hash}")
        else:
            parts.append(f"{size} over {format_range(history, change)}")
    return f"{label}: {', '.join(parts)}"
