"""The content of a report and its order. The terminal, Markdown and HTML renderers only lay it out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nextword_bench.report.analysis import collect_notes, find_highlights, find_problems
from nextword_bench.report.findings import (
    Finding,
    Highlight,
    NothingMeasured,
    Notice,
    NoValidResult,
    SpeedupDecline,
    Trend,
)
from nextword_bench.report.history import find_history_change
from nextword_bench.report.leaderboard import MAX_LEADING_LEADERBOARDS, Leaderboard, build_leaderboards
from nextword_bench.report.provenance import find_incomplete_runs, find_merge_notices
from nextword_bench.report.result_group import CaseResult, ResultGroup, build_result_groups
from nextword_bench.report.verdicts import list_comparison_findings, list_notes
from nextword_bench.results.merge import MergedRun
from nextword_bench.results.microbenchmarks import (
    MICROBENCHMARK_FILE,
    MicrobenchmarkFile,
    read_microbenchmarks,
)
from nextword_bench.results.reader import RunReader
from nextword_bench.results.verdicts import Comparison


@dataclass(frozen=True)
class Report:
    """Everything that a report shows."""

    runs: Sequence[MergedRun]  # oldest first
    comparison: Comparison | None
    groups: list[ResultGroup]
    headline: Finding
    findings: list[Finding]  # in order of importance, without the headline
    group_headlines: list[Highlight]  # the first highlight of each group that has a result
    notices: list[Notice]
    microbenchmarks: MicrobenchmarkFile | None
    passed: bool  # something was measured, and nothing is wrong, missing or unfinished

    @property
    def latest_run(self) -> RunReader:
        """The reader of the latest run. The report must have at least one."""
        return self.runs[-1].readers[0]

    @property
    def leads_with_verdicts(self) -> bool:
        """Whether the verdicts precede the leaderboards, because they fail or are all that there is."""
        comparison = self.comparison
        return bool(comparison and comparison.verdicts and not (self.groups and comparison.passed))

    @property
    def lead_result(self) -> CaseResult | None:
        """The case that the first group's headline is about, which is usually the winner."""
        headlines = [finding for finding in self.group_headlines if not isinstance(finding, NoValidResult)]
        return headlines[0].result if headlines else None

    @cached_property
    def leaderboards(self) -> list[Leaderboard]:
        return build_leaderboards(self.groups, self.lead_result)

    @property
    def leading_leaderboards(self) -> list[Leaderboard]:
        """The leaderboards that directly follow the status."""
        return self.leaderboards[:MAX_LEADING_LEADERBOARDS]

    @property
    def other_leaderboards(self) -> list[Leaderboard]:
        return self.leaderboards[MAX_LEADING_LEADERBOARDS:]


def load_run_report(run_directory: Path) -> Report:
    """Build the report of the single run in `run_directory`, without verdicts."""
    return build_report([MergedRun([RunReader(run_directory)])], None)


def build_report(runs: Sequence[MergedRun], comparison: Comparison | None) -> Report:
    """Derive and order the findings of `runs`, which are ordered oldest first, and of `comparison`.

    Regressions and problems come first, then the first highlight of every group, then the other highlights.
    """
    readers = [reader for merged_run in runs for reader in merged_run.readers]
    groups = build_result_groups(readers)
    measured_groups = [group for group in groups if group.filter_by_metrics().results]
    problems = [problem for group in groups for problem in find_problems(group)]
    incomplete_runs = list(find_incomplete_runs(runs, groups))
    highlights_by_group = [find_highlights(group) for group in measured_groups]
    history_changes = [find_history_change(group) for group in groups]

    findings: list[Finding] = [*problems]
    if comparison:
        summary, *details = list_comparison_findings(comparison)
        findings.insert(len(problems) if comparison.passed else 0, summary)
        findings += details
    findings += [change for change in history_changes if isinstance(change, SpeedupDecline)]
    group_headlines = [highlights[0] for highlights in highlights_by_group]
    findings += group_headlines
    if not findings:
        notes = [note for group in groups for note in collect_notes(group)]
        findings.append(NothingMeasured(notes[0] if notes else None))
    findings += [change for change in history_changes if isinstance(change, Trend)]
    findings += [highlight for highlights in highlights_by_group for highlight in highlights[1:]]

    notices = list(find_merge_notices(runs, groups))
    if comparison:
        notices += list_notes(comparison)
    has_result = comparison.passed if comparison else bool(measured_groups)
    return Report(
        runs=runs,
        comparison=comparison,
        groups=groups,
        headline=findings[0],
        findings=[*incomplete_runs, *findings[1:]],
        group_headlines=group_headlines,
        notices=notices,
        microbenchmarks=_read_latest_microbenchmarks(readers),
        passed=has_result and not problems and not incomplete_runs,
    )


def _read_latest_microbenchmarks(readers: Sequence[RunReader]) -> MicrobenchmarkFile | None:
    for reader in reversed(readers):
        path = reader.path / MICROBENCHMARK_FILE
        if path.exists():
            return read_microbenchmarks(path)
    return None
