"""The charts of a profile: time by phase and by function, total memory, and memory over time."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nextword_bench.measurement.statistics import Estimate
from nextword_bench.profiling.summary import (
    PHASE_LABELS,
    LabeledProfile,
    describe_common_settings,
    format_ms,
)
from nextword_bench.profiling.tables import list_measured_phases
from nextword_bench.report.charts.axes import add_legend
from nextword_bench.report.charts.bars import Bar, BarRow, render_bar_chart
from nextword_bench.report.charts.canvas import Chart, render_chart
from nextword_bench.report.charts.performance import MEMORY_AXIS_LABEL, MEMORY_CAPTION, make_memory_bar
from nextword_bench.report.formatting import format_number, format_range
from nextword_bench.report.styles import assign_styles
from nextword_bench.system.percent import format_percent

_BAR_HEIGHT_IN = 0.21
_BAR_GROUP_HEIGHT = 0.8  # as a fraction of a phase's row
_MAX_HOTSPOTS = 6  # divided among the cases
_TIMELINE_HEIGHT_IN = 3
_MIN_TIMELINE_SPAN_MB = 1  # so that rounding error does not fill the chart


def build_charts(cases: Sequence[LabeledProfile]) -> Iterator[Chart]:
    """Yield the charts of time and of memory, each only if some case has the data for it."""
    styles = assign_styles(labeled.label for labeled in cases)
    colors = {label: style.color for label, style in styles.items()}
    cases_with_phases = [labeled for labeled in cases if labeled.breakdown.phases_ms]
    if cases_with_phases:
        yield _build_phase_chart(cases_with_phases, colors)
    cases_with_functions = [labeled for labeled in cases if labeled.profile.costs.get("function")]
    if cases_with_functions:
        yield _build_hotspot_chart(cases_with_functions, colors)
    cases_with_memory = [labeled for labeled in cases if labeled.memory.peak_mb is not None]
    if cases_with_memory:
        yield _build_memory_chart(cases_with_memory, colors)
        yield _build_timeline_chart(cases_with_memory, colors)


def _build_phase_chart(cases: Sequence[LabeledProfile], colors: Mapping[str, str]) -> Chart:
    phases = list_measured_phases(cases)

    def draw_bars(figure: Figure) -> None:
        axes = figure.subplots()
        bar_height = _BAR_GROUP_HEIGHT / len(cases)
        for index, labeled in enumerate(cases):
            durations_ms = [labeled.breakdown.phases_ms.get(phase, 0) for phase in phases]
            offset = (index + 0.5) * bar_height - _BAR_GROUP_HEIGHT / 2
            positions = [row + offset for row in range(len(phases))]
            bars = axes.barh(positions, durations_ms, bar_height, color=colors[labeled.label], linewidth=0)
            axes.bar_label(bars, list(map(format_ms, durations_ms)), padding=3, size=9)
        axes.set_yticks(range(len(phases)), [PHASE_LABELS[phase] for phase in phases])
        axes.set(xlabel="ms per call", ylim=(len(phases) - 0.5, -0.5), xmargin=0.14)
        axes.grid(False)
        _add_case_legend(figure, cases, colors)

    totals_ms = {
        phase: sum(labeled.breakdown.phases_ms.get(phase, 0) for labeled in cases) for phase in phases
    }
    largest_phase = max(phases, key=lambda phase: totals_ms[phase])
    fractions = [labeled.phase_fractions.get(largest_phase, 0) for labeled in cases]
    percents = format_range(fractions, lambda fraction: format_percent(fraction, 0))
    title = f"The largest phase is {PHASE_LABELS[largest_phase]}, with {percents}% of the time"
    caption = "Prefill is the model's work up to the first logits, and forward every later pass."
    height_in = 0.9 + len(phases) * (0.12 + _BAR_HEIGHT_IN * len(cases))
    return render_chart("phases", title, caption, describe_common_settings(cases), draw_bars, height_in)


def _build_hotspot_chart(cases: Sequence[LabeledProfile], colors: Mapping[str, str]) -> Chart:
    def make_bars(labeled: LabeledProfile) -> Iterator[Bar]:
        costs = labeled.profile.costs["function"]
        total_ms = sum(cost.self_ms for cost in costs.values())
        for name, cost in islice(costs.items(), max(1, _MAX_HOTSPOTS // len(cases))):
            fraction = cost.self_ms / total_ms
            label, _, _file = name.partition(" (")
            annotation = f"{format_percent(fraction, 0)}%"
            yield Bar(label, colors[labeled.label], annotation, Estimate(100 * fraction))

    bars_by_label = {labeled.label: list(make_bars(labeled)) for labeled in cases}
    rows: list[BarRow] = []
    for label, bars in bars_by_label.items():
        rows += [label, *bars] if len(cases) > 1 else bars
    largest = bars_by_label[cases[0].label][0]
    title = f"{cases[0].label} spends {largest.annotation} of its time in {largest.label}"
    caption = "The Python functions with the most self time, which includes the native code that they call."
    settings = describe_common_settings(cases)
    return render_bar_chart("hotspots", title, caption, settings, rows, "self time under cProfile (%)")


def _build_memory_chart(cases: Sequence[LabeledProfile], colors: Mapping[str, str]) -> Chart:
    bars = [
        make_memory_bar(
            labeled.label, colors[labeled.label], labeled.memory.model_mb or 0, labeled.memory.peak_mb or 0
        )
        for labeled in cases
    ]
    smallest, largest = (select(bars, key=lambda bar: bar.max_value) for select in (min, max))
    title = f"{largest.label} needs {format_number(largest.max_value)} MB"
    if smallest is not largest:
        title += f", and {smallest.label} {format_number(smallest.max_value)} MB"
    return render_bar_chart(
        "memory", title, MEMORY_CAPTION, describe_common_settings(cases), bars, MEMORY_AXIS_LABEL
    )


def _build_timeline_chart(cases: Sequence[LabeledProfile], colors: Mapping[str, str]) -> Chart:
    def draw_timelines(figure: Figure) -> None:
        axes = figure.subplots()
        for labeled in cases:
            times_ms, resident_mb = zip(*labeled.memory.timeline, strict=True)
            axes.plot(times_ms, resident_mb, color=colors[labeled.label], linewidth=1.3)
        axes.set(xlabel="ms since the call began", ylabel="resident MB above its start")
        axes.update_datalim([(0, _MIN_TIMELINE_SPAN_MB)])
        axes.autoscale_view()
        axes.set_xlim(left=0)
        _add_case_legend(figure, cases, colors)

    peak_case = max(cases, key=lambda labeled: labeled.memory.peak_mb or 0)
    title = f"A call of {peak_case.label} peaks {peak_case.memory.peak_mb:,.1f} MB above its loaded model"
    caption = (
        "Host memory without the model, which memory-profiler samples every millisecond in a slowed call. "
        "The title has the operating system's high-water mark, which includes spikes between samples."
    )
    settings = describe_common_settings(cases)
    return render_chart("timeline", title, caption, settings, draw_timelines, _TIMELINE_HEIGHT_IN)


def _add_case_legend(figure: Figure, cases: Sequence[LabeledProfile], colors: Mapping[str, str]) -> None:
    handles = {labeled.label: Line2D([], [], color=colors[labeled.label], linewidth=4) for labeled in cases}
    add_legend(figure, handles)
