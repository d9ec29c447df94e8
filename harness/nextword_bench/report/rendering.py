"""Rendering of a report's files: `summary.md`, the charts, and a self-contained HTML page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nextword_bench.config.metrics import REPORT_METRICS, get_metric
from nextword_bench.report import formatting, tables, verdict_tables
from nextword_bench.report.analysis import collect_notes
from nextword_bench.report.builder import Report, build_report
from nextword_bench.report.examples import SampleOutputs, select_divergences, select_sample_outputs
from nextword_bench.report.findings import CaseNote
from nextword_bench.report.full_table import FullTable, build_full_table
from nextword_bench.report.html import render_template
from nextword_bench.report.leaderboard import list_definitions
from nextword_bench.report.markdown import render_markdown
from nextword_bench.report.messages import format_finding
from nextword_bench.report.prompt_groups import build_prompt_group_columns
from nextword_bench.report.provenance import list_attention_implementations
from nextword_bench.report.reproduction import build_reproduction_command
from nextword_bench.report.result_group import CaseResult, ResultGroup
from nextword_bench.report.status import build_status
from nextword_bench.report.verdicts import label_verdict_cases
from nextword_bench.results.merge import MergedRun
from nextword_bench.results.reader import RunReader
from nextword_bench.results.verdicts import Comparison
lazy from nextword_bench.report.charts import catalog  # importing matplotlib is slow
lazy from nextword_bench.report.charts.canvas import Chart

# A dataclass evaluates the annotations of its fields, which would resolve the lazy import. An alias does not.
type _Charts = list[Chart]

_MAX_LEAD_CHART_INCHES = 5


@dataclass(frozen=True)
class _Section:
    """The content of the HTML page for one result group."""

    group: ResultGroup
    divergences: list[CaseResult]
    charts: _Charts
    sample_outputs: SampleOutputs
    table: FullTable
    notes: list[CaseNote]


def render_directory(directory: Path, comparison: Comparison | None = None) -> Iterator[tuple[str, bytes]]:
    """Render the report of `comparison` and of the run in `directory`, if there is one."""
    runs = [MergedRun([RunReader(directory)])] if (directory / "run.json").exists() else []
    return render_report(build_report(runs, comparison))


def render_report(report: Report) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each file of `report`."""
    yield "summary.md", render_markdown(report)
    sections = []
    for group in report.groups:
        section = _Section(
            group=group,
            divergences=select_divergences(group),
            charts=list(catalog.draw_charts(group)),
            sample_outputs=select_sample_outputs(group),
            table=build_full_table(group),
            notes=collect_notes(group),
        )
        sections.append(section)
        for chart in section.charts:
            yield chart.file_name, chart.png
    yield "index.html", _render_page(report, sections)


def _select_lead_chart(report: Report, sections: Sequence[_Section]) -> Chart | None:
    """Return the first chart of the lead result's task that is of the speed-ups or fits the first screen."""
    charts = [
        chart
        for section in sections
        if report.lead_result in section.group.results
        for chart in section.charts
        if chart.name == section.group.make_id("speedup") or chart.height_inches <= _MAX_LEAD_CHART_INCHES
    ]
    return charts[0] if charts else None


def _render_page(report: Report, sections: Sequence[_Section]) -> bytes:
    results = [result for group in report.groups for result in group.results]
    # The agreement column can show a status even if no case has that metric.
    used_metrics = {"agreement"}.union(*(result.metrics for result in results))
    metric_names = [*REPORT_METRICS, *(name for group in report.groups for name in group.recorded_metrics)]
    readers = dict.fromkeys(result.reader for result in results)
    commands = dict.fromkeys(build_reproduction_command(reader.run.suite) for reader in readers)
    return render_template(
        __package__,
        "page.html",
        report=report,
        status=build_status(report),
        definitions=list_definitions(report.leaderboards),
        lead_chart=_select_lead_chart(report, sections),
        sections=sections,
        metrics={name: get_metric(name) for name in metric_names if name in used_metrics},
        commands=list(commands),
        attention_implementations=list_attention_implementations(report.runs),
        build_prompt_group_columns=build_prompt_group_columns,
        format_finding=format_finding,
        formatting=formatting,
        tables=tables,
        verdict_tables=verdict_tables,
        label_verdict_cases=label_verdict_cases,
    )
