"""Output of `history`: the terminal, the output directory and GitHub's job summary."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nextword_bench.guard.history import summary
from nextword_bench.guard.history.schema import History
from nextword_bench.guard.output import append_job_summary
from nextword_bench.report.findings import Statement
from nextword_bench.report.html import render_template
from nextword_bench.report.markdown import escape_markdown, render_table
from nextword_bench.report.terminal import make_console, print_statements, print_table
from nextword_bench.results.output_directory import (
    check_result_directory,
    create_result_directory,
    write_result_files,
)
from nextword_bench.system.paths import expand_user
lazy from nextword_bench.guard.history.charts import build_charts  # importing matplotlib is slow
lazy from nextword_bench.report.charts.canvas import Chart

_HISTORY_FILE = "history.json"
_CONFLICT_MESSAGE = "{directory} already holds {name}; choose a new or empty directory for --out"


def check_history_directory(output_directory: str | None) -> Path | None:
    """Return the path of `output_directory`, or None for a new directory under reports/.

    Raise `UsageError`, before anything is measured, if a file would be overwritten.
    """
    directory = None if output_directory is None else expand_user(output_directory)
    check_result_directory(directory, dict.fromkeys(("run.json", _HISTORY_FILE), _CONFLICT_MESSAGE))
    return directory


def publish_history(history: History, directory: Path | None) -> int:
    """Print `history`, write it and its report to `directory`, and return the exit code."""
    console = make_console()
    for case in history.cases:  # first, so that no result is lost if the directory cannot be written
        console.print(summary.format_case_label(history, case.case), style="bold", end="\n\n")
        print_table(console, summary.build_comparison_columns(history, case))
        print_statements(console, summary.list_case_statements(history, case))
        console.print()
    print_statements(console, summary.list_notes(history))

    directory = create_result_directory(directory, "history-")
    write_result_files(directory, {_HISTORY_FILE: history.to_json()})
    charts = {
        case.case: list(build_charts(history, case, f"case{number}"))
        for number, case in enumerate(history.cases, start=1)
    }
    files = {chart.file_name: chart.png for case_charts in charts.values() for chart in case_charts}
    files["summary.md"] = _render_markdown(history, charts)
    files["index.html"] = render_template(
        __package__, "history.html", history=history, charts=charts, summary=summary
    )
    write_result_files(directory, files)
    append_job_summary(_render_markdown(history, {}))  # a job summary cannot show local images
    console.print(f"Report: {directory / 'index.html'}", style="dim")
    console.print(summary.summarize_history(history).text, style="bold")
    return 0 if history.passed else 1


def _render_markdown(history: History, charts: Mapping[str, Sequence[Chart]]) -> bytes:
    """Return the report as Markdown, with links to the images of `charts`, which are keyed by case."""

    def render_list(statements: Sequence[Statement]) -> str:
        return "\n".join(f"- {escape_markdown(statement.text)}" for statement in statements)

    blocks = [
        "## nextword-bench history",
        f"**{escape_markdown(summary.summarize_history(history).text)}**",
        render_list(summary.list_notes(history)),
    ]
    for case in history.cases:
        blocks += [
            f"### {escape_markdown(summary.format_case_label(history, case.case))}",
            render_list(list(summary.list_case_statements(history, case))),
            *(f"![{escape_markdown(chart.title)}]({chart.file_name})" for chart in charts.get(case.case, ())),
            render_table(summary.build_comparison_columns(history, case)),
        ]
    return ("\n\n".join(filter(None, blocks)) + "\n").encode(errors="backslashreplace")
