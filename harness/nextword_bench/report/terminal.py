"""Rendering of reports and verdicts in a terminal."""

from collections.abc import Iterable
from pathlib import Path

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nextword_bench.report.analysis import collect_notes, find_highlights
from nextword_bench.report.builder import Report
from nextword_bench.report.findings import Finding, Severity, Statement
from nextword_bench.report.formatting import format_count
from nextword_bench.report.leaderboard import describe_decoders
from nextword_bench.report.messages import format_finding
from nextword_bench.report.prompt_groups import build_prompt_group_columns
from nextword_bench.report.status import build_status, describe_comparison
from nextword_bench.report.tables import Column, build_summary_columns
from nextword_bench.report.verdict_tables import build_hotspot_columns, build_verdict_table
from nextword_bench.report.verdicts import list_alerts, list_notes
from nextword_bench.results.verdicts import Comparison

_COLUMN_GAP = 2
_SEVERITY_STYLES = {
    Severity.ERROR: "red",
    Severity.WARNING: "yellow",
    Severity.SUCCESS: "green",
    Severity.INFO: "",
}


def print_report(report: Report) -> None:
    """Print the output of `run`: the dashboard, each group's table and notes, then each one's headline."""
    console = make_console()
    _print_dashboard(console, report)
    for group in report.groups:
        console.print(f"Every {group.task_name} case: {group.describe_common_settings()}", style="dim")
        print_table(console, build_summary_columns(group))
        if prompt_group_columns := build_prompt_group_columns(group):
            print_table(console, prompt_group_columns)
        for note in collect_notes(group):
            _print_finding(console, note)
    console.print(f"Report: {report.latest_run.path / 'index.html'}", style="dim")
    for group in report.groups:
        console.print(format_finding(find_highlights(group)[0]), style="bold")


def print_findings(output_directory: Path, report: Report) -> None:
    """Print the output of `report`: the dashboard, then all findings, with the headline last."""
    console = make_console()
    _print_dashboard(console, report)
    for finding in [*report.notices, *report.findings]:
        _print_finding(console, finding)
    console.print(f"Report: {output_directory / 'index.html'}", style="dim")
    console.print(format_finding(report.headline), style="bold")


def print_verdicts(comparison: Comparison) -> None:
    """Print the status, tables, notes and alerts of `guard` and `compare`."""
    console = make_console()
    _print_status(console, [describe_comparison(comparison)])
    if comparison.verdicts:
        print_table(console, build_verdict_table(comparison).columns)
    for note in list_notes(comparison):
        console.print(format_finding(note), style="dim")
    for alert in list_alerts(comparison):
        _print_finding(console, alert)
    if comparison.hotspot_deltas:
        console.print("\nHotspots that became slower, under a profiler:", style="bold")
        print_table(console, build_hotspot_columns(comparison))


def make_console() -> Console:
    """Return a console that prints text literally and does not wrap it."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_statements(console: Console, statements: Iterable[Statement]) -> None:
    """Print each statement in the color of its severity, or dimmed if that has none."""
    for statement in statements:
        console.print(statement.text, style=_SEVERITY_STYLES[statement.severity] or "dim")


def print_table(console: Console, columns: list[Column]) -> None:
    """Print `columns`, without the optional ones if the terminal is too narrow for all."""
    if console.is_terminal and _compute_table_width(columns) > console.width:
        columns = [column for column in columns if not column.optional]
    console.width = max(console.width, _compute_table_width(columns))  # a truncated number would be misread

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, _COLUMN_GAP - 1, 0, 0))
    for column in columns:
        table.add_column(Text(column.heading), justify="right" if column.numeric else "left", no_wrap=True)
    for row in zip(*map(_style_cells, columns), strict=True):
        table.add_row(*row)
    console.print(table, "")


def _style_cells(column: Column) -> list[Text]:
    """Color each cell by its severity, and dim its detail."""
    texts = list(map(Text, column.texts))
    for text, cell, severity in zip(texts, column.cells, column.severities, strict=False):
        text.stylize(_SEVERITY_STYLES[severity], 0, len(cell))
        text.stylize("dim", len(cell))
    return texts


def _print_status(console: Console, statements: list[Statement]) -> None:
    first, *others = statements
    console.print(first.text, style=f"bold {_SEVERITY_STYLES[first.severity]}")
    for statement in others:
        console.print(statement.text, style=_SEVERITY_STYLES[statement.severity])
    console.print()


def _print_dashboard(console: Console, report: Report) -> None:
    _print_status(console, build_status(report))
    if report.comparison and report.leads_with_verdicts:
        print_table(console, build_verdict_table(report.comparison).columns)
    for leaderboard in report.leading_leaderboards:
        console.print(Text.assemble((leaderboard.title, "bold"), "  ", (leaderboard.subtitle, "dim")))
        print_table(console, leaderboard.columns)
        if leaderboard.notes:
            console.print(" ".join(leaderboard.notes), style="dim", end="\n\n")
    if hidden_count := len(report.other_leaderboards):
        console.print(f"The report has {format_count(hidden_count, 'more comparison')}.", style="dim")
    if decoders := describe_decoders(report.leading_leaderboards):
        console.print(decoders, style="dim", end="\n\n")


def _print_finding(console: Console, finding: Finding) -> None:
    console.print(format_finding(finding), style=_SEVERITY_STYLES[finding.severity])


def _compute_table_width(columns: list[Column]) -> int:
    return sum(max(map(cell_len, [column.heading, *column.texts])) + _COLUMN_GAP for column in columns)
