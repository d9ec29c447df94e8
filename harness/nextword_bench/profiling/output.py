"""Output of `profile`: the terminal and the output directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nextword_bench.profiling import summary, tables
from nextword_bench.profiling.charts import build_charts
from nextword_bench.profiling.schema import MAX_TRACED_LINES, Profile
from nextword_bench.profiling.summary import LabeledProfile
from nextword_bench.report.html import render_template
from nextword_bench.report.tables import Column
from nextword_bench.report.terminal import make_console, print_statements, print_table
from nextword_bench.results.output_directory import (
    check_result_directory,
    create_result_directory,
    write_result_files,
)
from nextword_bench.system.paths import expand_user

_MAX_TERMINAL_ROWS = 5
_CONFLICT_MESSAGE = "{directory} already holds {name}; choose a new or empty directory for --out"


def check_profile_directory(output_directory: str | None) -> Path | None:
    """Return the path of `output_directory`, or None for a new directory under reports/.

    Raise `UsageError`, before anything is measured, if a file would be overwritten.
    """
    directory = None if output_directory is None else expand_user(output_directory)
    conflicts = dict.fromkeys(("run.json", "profile.json", "trace*.json.gz"), _CONFLICT_MESSAGE)
    check_result_directory(directory, conflicts)
    return directory


def render_profile(profile: Profile) -> dict[str, bytes]:
    """Return the charts, the page and profile.json, by file name."""
    cases = summary.label_profiles(profile)
    charts = {chart.name: chart for chart in build_charts(cases)}
    page = render_template(
        __package__,
        "profile.html",
        profile=profile,
        cases=cases,
        charts=charts,
        summary=summary,
        tables=tables,
        max_traced_lines=MAX_TRACED_LINES,
    )
    return {
        **{chart.file_name: chart.png for chart in charts.values()},
        "index.html": page,
        "profile.json": profile.to_json(),
    }


def publish_profile(profile: Profile, directory: Path | None, traces: Mapping[str, bytes]) -> int:
    """Print `profile`, write it and `traces` to `directory`, and return the exit code."""
    console = make_console()
    cases = summary.label_profiles(profile)
    if cases:
        console.print(summary.describe_common_settings(cases), style="dim", end="\n\n")
    for table in _build_terminal_tables(cases):
        print_table(console, table)
    print_statements(console, summary.list_notices(profile, cases))
    if not cases:
        console.print("Nothing could be profiled.", style="bold red")
        return 1

    directory = create_result_directory(directory, "profile-")
    write_result_files(directory, {**traces, **render_profile(profile)})
    console.print(f"Report: {directory / 'index.html'}", style="dim")
    for labeled in cases:
        console.print(summary.summarize_case(labeled), style="bold")
    for baseline, other in summary.pair_with_baselines(cases):
        console.print(summary.summarize_difference(baseline, other), style="bold")
    return int(any(case_profile.record.status == "failed" for case_profile in profile.cases))


def _build_terminal_tables(cases: Sequence[LabeledProfile]) -> list[list[Column]]:
    """Return the non-empty tables: the phases, then the cases' differences or a single case's costs."""
    candidates = [tables.build_phase_table(cases)]
    for baseline, other in summary.pair_with_baselines(cases):
        candidates.append(tables.build_difference_table("operator", baseline, other, _MAX_TERMINAL_ROWS))
    if len(cases) == 1:
        candidates.append(tables.build_cost_table("operator", cases[0], _MAX_TERMINAL_ROWS))
        candidates.append(tables.build_cost_table("function", cases[0], _MAX_TERMINAL_ROWS))
    return [table for table in candidates if table and table[0].cells]
