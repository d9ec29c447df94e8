"""Selection of the cases that a change can affect. The others are `unchanged`, and are not timed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from nextword_bench.guard.case_comparison import CaseComparison
from nextword_bench.guard.dependencies import list_declared_dependencies, trace_dependencies
from nextword_bench.guard.installed_packages import find_unbuilt_changes
from nextword_bench.guard.session import BaseCommit, GuardSession
from nextword_bench.guard.suite_diff import format_case_notes
from nextword_bench.system.paths import expand_user
from nextword_bench.workers.source_checkout import select_measured_files

_REPORT_MARKER_FILES = ("run.json", "verdicts.json", "history.json", "profile.json")


@dataclass(frozen=True)
class CaseSelection:
    """The cases to time, and the files that the other cases imported from the working tree."""

    timed_comparisons: list[CaseComparison]
    unchanged_ids: set[str]
    imported_files: set[str]
    notes: list[str]


def select_all_cases(session: GuardSession) -> CaseSelection:
    return CaseSelection(session.comparisons, set(), set(), [])


def select_affected_cases(session: GuardSession, base: BaseCommit) -> CaseSelection:
    """Select the cases whose settings or files differ from `base`, or may differ."""
    repository, base_directory = base.repository, session.base_checkout.directory
    changed_files = repository.list_differing_files(base.commit, base_directory)
    source_files = repository.list_tracked_files()
    unbuilt_files = find_unbuilt_changes(repository, base.commit)
    harness_files = _select_harness_files(base, changed_files)
    imported_files: set[str] = set()

    def find_reason(comparison: CaseComparison) -> str:
        """Return why the case must be timed, or an empty string."""
        run = comparison.new
        checkout = run.revision.checkout
        if run.record.status is not None:
            return "its decoder cannot be imported"
        if comparison.case_id not in session.same_settings_ids:
            return "the base's suite does not have the same settings"
        if unbuilt_files:
            return f"{unbuilt_files[0]} differs"
        if reason := list_declared_dependencies(run.record.case, checkout).find_change(changed_files):
            return reason
        dependencies = trace_dependencies(run, source_files, changed_files)
        module_files = sorted(map(str, dependencies.module_files))
        # An ignored module, such as an extension that was built in place, exists only in the working tree.
        ignored_files = [file for file in module_files if not (base_directory / file).exists()]
        reason = dependencies.find_change([*changed_files, *ignored_files], harness_files)
        if not reason:
            imported_files.update(select_measured_files(module_files))
        return reason

    reasons = {comparison.case_id: find_reason(comparison) for comparison in session.comparisons}
    return CaseSelection(
        timed_comparisons=[comparison for comparison in session.comparisons if reasons[comparison.case_id]],
        unchanged_ids={case_id for case_id, reason in reasons.items() if not reason},
        imported_files=imported_files,
        notes=format_case_notes(
            (case_id, f"timed, because {reason}") for case_id, reason in reasons.items() if reason
        ),
    )


def _select_harness_files(base: BaseCommit, files: Sequence[str]) -> set[str]:
    """Return those of `files` that are the suite, whose settings are compared separately, or in a report."""
    root = base.repository.root
    suite_path = expand_user(base.suite_file).resolve() if base.suite_file else None
    directories = {PurePosixPath(file).parent for file in files} - {PurePosixPath()}
    report_directories = {
        directory
        for directory in directories
        if (root / directory / "index.html").is_file()
        and any((root / directory / name).is_file() for name in _REPORT_MARKER_FILES)
    }
    return {
        file
        for file in files
        if root / file == suite_path or not report_directories.isdisjoint(PurePosixPath(file).parents)
    }
