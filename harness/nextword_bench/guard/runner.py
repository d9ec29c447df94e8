"""The `guard` command's measurement: the working tree against a base commit."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nextword_bench.config.metrics import REGRESSION_RULES, TIME_METRICS
from nextword_bench.config.suite import Suite
from nextword_bench.decoders.specs import is_custom_decoder
from nextword_bench.guard.acceptance import Acceptance, apply_acceptances, read_commit_acceptances
from nextword_bench.guard.attribution import attribute_slowdowns
from nextword_bench.guard.case_comparison import CaseComparison
from nextword_bench.guard.installed_packages import find_unbuilt_changes
from nextword_bench.guard.output import VerdictWriter
from nextword_bench.guard.repository import Repository
from nextword_bench.guard.selection import CaseSelection, select_affected_cases, select_all_cases
from nextword_bench.guard.sequential import MIN_TRIALS, run_sequential_tests
from nextword_bench.guard.session import BaseCommit, GuardSession, open_guard_session
from nextword_bench.report.progress import show_progress
from nextword_bench.results.csv_format import format_csv
from nextword_bench.results.schema import CaseRecord
from nextword_bench.results.verdicts import STATUS_METRIC, Comparison, Verdict
from nextword_bench.system.paths import PathLike
from nextword_bench.workers.pool import WorkerPool

# In pairs.csv, `bout` is the index of the trial, and `piece` that of the segment.
_PAIR_COLUMNS = (
    *("case", "metric", "bout", "pair", "piece"),
    *("base_ms", "new_ms", "base_waited_ms", "new_waited_ms"),
)
_MAX_UNDECIDED_PROGRESS = 0.9  # the fraction of a case that the progress bar shows until it is decided


@dataclass(frozen=True, kw_only=True)
class GuardOptions:
    """The arguments of a guard besides its suite."""

    suite_file: PathLike | None
    flags: Mapping[str, Any]  # the overrides with which both revisions' suite files are read
    base_ref: str | None  # None for `Repository.find_default_base`
    base_python: str | None  # None for this interpreter
    times_all_cases: bool
    acceptances: Sequence[Acceptance]


def guard_working_tree(
    suite: Suite, options: GuardOptions, pool: WorkerPool, writer: VerdictWriter
) -> Comparison:
    """Compare the working tree with the base, and return the verdicts.

    `writer` receives the raw data, and saves the verdicts before a slowdown is profiled.
    """
    start_s = time.monotonic()
    repository = Repository.from_working_directory()
    if options.base_ref:
        base_name, commit = options.base_ref, repository.resolve_commit(options.base_ref)
    else:
        base_name, commit = repository.find_default_base()
    base = BaseCommit(repository, commit, options.base_python, options.suite_file, options.flags)

    with open_guard_session(suite, pool, base) as session:
        if options.times_all_cases or base.python:
            selection = select_all_cases(session)
        else:
            selection = select_affected_cases(session, base)
        comparisons = selection.timed_comparisons
        _run_trials(comparisons, deadline_s=start_s + session.budget_s)
        # Sorted, so that the reference worker loads every model once.
        for comparison in sorted(comparisons, key=lambda comparison: comparison.new.record.case.model):
            comparison.verify_outputs()

        result = _build_result(session, selection, base, base_name, options.acceptances)
        writer.raw_files["pairs.csv"] = _format_pairs_csv(comparisons)
        if any(
            verdict.verdict == "regressed" and verdict.metric in TIME_METRICS for verdict in result.verdicts
        ):
            with writer.save_preliminary(result):
                result.hotspot_deltas, attribution_notes = attribute_slowdowns(comparisons, result.verdicts)
            result.notes = [*result.notes, *attribution_notes]
    return result


def _build_result(
    session: GuardSession,
    selection: CaseSelection,
    base: BaseCommit,
    base_name: str,
    flag_acceptances: Sequence[Acceptance],
) -> Comparison:
    run, comparisons = session.run, selection.timed_comparisons
    verdicts = list(_collect_verdicts(session, selection))
    if not base.python:
        mark_unbuilt_changes(verdicts, run.cases, find_unbuilt_changes(base.repository, base.commit))
    commit_acceptances, trailer_notes = read_commit_acceptances(base.repository, base.commit)
    acceptance_notes = apply_acceptances(
        verdicts, [*flag_acceptances, *commit_acceptances], session.suite_diff.list_cases()
    )
    notes = [*session.suite_diff.list_notes(), *trailer_notes, *acceptance_notes, *selection.notes]
    notes += _collect_notes(session, verdicts)

    base_files = selection.imported_files.union(
        *(comparison.base.imported_files for comparison in comparisons)
    )
    new_files = selection.imported_files.union(*(comparison.new.imported_files for comparison in comparisons))
    if session.comparisons and not new_files and not base.python:
        notes.append("no code of this repository ran; name its decoder, as FILE.py:NAME")
    return Comparison(
        base=f"{base_name} ({base.commit[:10]})",
        new="the working tree",
        strict=run.suite.strict,
        verdicts=verdicts,
        cases={case.id: case for case in session.suite_diff.list_cases()},
        notes=notes,
        environments={"base": run.machine | session.base_versions, "new": run.machine | run.versions},
        imported={"base": sorted(base_files), "new": sorted(new_files)},
    )


def _run_trials(comparisons: Sequence[CaseComparison], deadline_s: float) -> None:
    """Run trials until every case is decided, or `time.monotonic()` reaches `deadline_s`."""

    def has_time() -> bool:
        return time.monotonic() < deadline_s

    with show_progress(len(comparisons)) as update_progress:

        def run_trial(comparison: CaseComparison) -> None:
            update_progress(comparison.new.record.case, sum(map(_estimate_progress, comparisons)))
            comparison.run_trial(has_time)

        run_sequential_tests(comparisons, run_trial, has_time)


def _estimate_progress(comparison: CaseComparison) -> float:
    if not comparison.undecided_tests:
        return 1
    return min(comparison.trial_count / (MIN_TRIALS + 1), _MAX_UNDECIDED_PROGRESS)


def _collect_verdicts(session: GuardSession, selection: CaseSelection) -> Iterator[Verdict]:
    """Yield the verdicts of every case of the working tree, then those of the removed cases."""
    comparisons = {comparison.case_id: comparison for comparison in selection.timed_comparisons}
    for record in session.run.cases:
        if record.id in selection.unchanged_ids:
            note = "not timed: no file that it uses differs from the base"
            verdicts = [Verdict(case=record.id, metric=STATUS_METRIC, verdict="unchanged", note=note)]
        elif record.id in comparisons:
            comparison = comparisons[record.id]
            verdicts = list(comparison.compute_verdicts())
            if comparison.base.record.is_comparable and record.status == "skipped":
                verdicts[0].is_removed = True  # on the same machine, so the change has dropped its support
        elif record.status == "failed":
            note = f"failed before either side ran: {record.note}"
            verdicts = [
                Verdict(case=record.id, metric=STATUS_METRIC, verdict="missing", note=note, broken=True)
            ]
        else:
            continue
        if verdicts and record.id not in session.suite_diff.base_ids:
            _mark_added_case(verdicts)
        yield from verdicts
    for case_id in session.suite_diff.list_removed_ids():
        note = "only the base's suite has it"
        yield Verdict(case=case_id, metric=STATUS_METRIC, verdict="missing", note=note, is_removed=True)


def _mark_added_case(verdicts: list[Verdict]) -> None:
    """Adjust the `verdicts` of a case that is not in the base's suite."""
    first = verdicts[0]
    if first.metric != STATUS_METRIC:
        note = "the base's suite lacks it"
        verdicts.insert(0, Verdict(case=first.case, metric=STATUS_METRIC, verdict="new", note=note))
    elif first.verdict == "base_failed":  # the base was not required to run the case
        first.verdict = "new"


def mark_unbuilt_changes(
    verdicts: Sequence[Verdict], records: Sequence[CaseRecord], unbuilt_files: Sequence[str]
) -> None:
    """Change `ok` to `inconclusive` for custom decoders, which may depend on `unbuilt_files`."""
    if not unbuilt_files:
        return
    custom_case_ids = {record.id for record in records if is_custom_decoder(record.case.decoder)}
    for verdict in verdicts:
        if verdict.case in custom_case_ids and verdict.metric in REGRESSION_RULES and verdict.verdict == "ok":
            verdict.verdict = "inconclusive"
            verdict.note = (
                f"{unbuilt_files[0]} changed, but both sides ran one build of it; use --base-python"
            )


def _collect_notes(session: GuardSession, verdicts: Sequence[Verdict]) -> Iterator[str]:
    case_ids_with_verdicts = {verdict.case for verdict in verdicts}
    for record in session.run.cases:
        if record.id not in case_ids_with_verdicts:
            yield f"skipped: {record.id}: {record.note}"
    yield from session.notes
    for comparison in session.comparisons:
        for run in comparison.runs:
            yield from run.list_notes()


def _format_pairs_csv(comparisons: Sequence[CaseComparison]) -> bytes:
    """Return pairs.csv, which has one row for every segment of every paired call."""
    rows: list[Sequence[object]] = [_PAIR_COLUMNS]
    for comparison in comparisons:
        for test in comparison.metric_tests:
            rows += [
                [comparison.case_id, test.metric, trial_index, pair_index, segment_index, *times_ms]
                for trial_index, trial in enumerate(test.trials)
                for pair_index, pair in enumerate(trial)
                for segment_index, times_ms in enumerate(pair.tolist())
            ]
    return format_csv(rows)
