"""Rendering of `summary.md`, for a pull request or a CI job summary."""

import re
from collections.abc import Iterable, Mapping, Sequence

from nextword_bench.report.analysis import collect_notes
from nextword_bench.report.builder import Report
from nextword_bench.report.findings import Finding, Severity, Statement
from nextword_bench.report.formatting import format_count
from nextword_bench.report.leaderboard import Leaderboard, describe_decoders, list_definitions
from nextword_bench.report.messages import format_finding
from nextword_bench.report.prompt_groups import build_prompt_group_columns
from nextword_bench.report.status import build_status
from nextword_bench.report.tables import Column, build_microbenchmark_columns, build_summary_columns
from nextword_bench.report.verdict_tables import build_hotspot_columns, build_verdict_table
from nextword_bench.results.verdicts import Comparison

# An underscore inside a word is not markup.
_MARKUP_CHARACTER = re.compile(r"[\\`*\[\]<>|$~&#@]|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARKER = re.compile(r"^(\d*)([-+.)])(?= |-)")
_ICONS = {Severity.ERROR: "❌ ", Severity.WARNING: "⚠️ ", Severity.SUCCESS: "✅ ", Severity.INFO: ""}
_LEADERBOARD_ICONS = _ICONS | {Severity.SUCCESS: "🥇 "}  # a check mark would imply that the others are wrong


def render_markdown(report: Report) -> bytes:
    """Return the status and the leaderboards, then the findings, then the full tables collapsed."""
    status_line, *other_statements = map(_render_statement, build_status(report))
    leading_leaderboards, other_leaderboards = report.leading_leaderboards, report.other_leaderboards
    terms = [
        describe_decoders(leading_leaderboards),
        *(f"{term}: {text}" for term, text in list_definitions(leading_leaderboards)),
    ]
    terms_text = ". ".join(filter(None, [*terms, "Ranges are 95% confidence intervals."]))
    dashboard = [*map(_render_leaderboard, leading_leaderboards), f"<sub>{escape_markdown(terms_text)}</sub>"]
    if report.comparison and report.comparison.verdicts:
        dashboard.insert(
            0 if report.leads_with_verdicts else len(dashboard), _render_verdicts(report.comparison)
        )
    blocks = [
        "## nextword-bench",
        f"**{status_line}**",
        " · ".join(other_statements),
        *dashboard,
        f"The full tables below have {format_count(len(other_leaderboards), 'more comparison')}."
        if other_leaderboards
        else "",
        "### Findings",
        _render_findings([report.headline, *report.findings, *report.notices]),
    ]
    for group in report.groups:
        group_blocks = [
            escape_markdown(group.describe_common_settings()),
            render_table(build_summary_columns(group)),
            render_table(build_prompt_group_columns(group)),
            _render_findings(collect_notes(group)),
        ]
        blocks.append(_collapse(f"Every {group.task_name} case", group_blocks))
    microbenchmark_table = render_table(build_microbenchmark_columns(report.microbenchmarks))
    blocks.append(_collapse("Micro-benchmarks", [microbenchmark_table]))
    return (_join_blocks(blocks) + "\n").encode(errors="backslashreplace")


def _join_blocks(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks))


def _collapse(summary: str, blocks: Iterable[str]) -> str:
    """Return `blocks` in a closed `details` element, or "" if they are empty."""
    content = _join_blocks(blocks)
    return content and _join_blocks([f"<details><summary>{summary}</summary>", content, "</details>"])


def _render_statement(statement: Statement) -> str:
    return _ICONS[statement.severity] + escape_markdown(statement.text)


def _render_verdicts(comparison: Comparison) -> str:
    title = f"**Verdicts** {escape_markdown(f'{comparison.new} against {comparison.base}')}"
    tables = [build_verdict_table(comparison).columns, build_hotspot_columns(comparison)]
    return _join_blocks([title, *map(render_table, tables)])


def _render_leaderboard(leaderboard: Leaderboard) -> str:
    title = f"**{escape_markdown(leaderboard.title)}** {escape_markdown(leaderboard.subtitle)}".strip()
    return _join_blocks(
        [title, render_table(leaderboard.columns, _LEADERBOARD_ICONS), " ".join(leaderboard.notes)]
    )


def _render_findings(findings: Iterable[Finding]) -> str:
    return "\n".join(f"- {escape_markdown(format_finding(finding))}" for finding in findings)


def render_table(columns: Sequence[Column], icons: Mapping[Severity, str] = _ICONS) -> str:
    """Return a Markdown table, with the icon of each row's severity in its first cell."""
    if not columns:
        return ""
    escaped_cells = [list(map(escape_markdown, column.texts)) for column in columns]
    for index, severity in enumerate(columns[0].severities):
        escaped_cells[0][index] = icons[severity] + escaped_cells[0][index]
    rows = [
        [escape_markdown(column.heading) for column in columns],
        ["--:" if column.numeric else ":--" for column in columns],
        *zip(*escaped_cells, strict=True),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def escape_markdown(text: str) -> str:
    """Collapse the whitespace of `text`, and escape what Markdown would interpret as markup."""
    text = _MARKUP_CHARACTER.sub(r"\\\g<0>", " ".join(text.split()))
    return _LIST_MARKER.sub(r"\1\\\2", text)
