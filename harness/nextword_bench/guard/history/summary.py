"""The sentences and tables of a history, which the terminal, the Markdown and the page share."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from nextword_bench.guard.history.schema import LATENCY_METRIC, CaseHistory, Change, CommitRange, History
from nextword_bench.report.findings import Severity, Statement
from nextword_bench.report.formatting import format_count
from nextword_bench.report.grouping import group_by
from nextword_bench.report.labels import label_cases
from nextword_bench.report.tables import Column
from nextword_bench.report.verdict_messages import describe_verdict, format_relative_change
from nextword_bench.results.verdicts import Verdict

_MAX_LISTED_COMMITS = 5


def format_range(history: History, commits: CommitRange) -> str:
    return f"{history.commits[commits.base].short_hash}..{history.commits[commits.new].short_hash}"


def format_whole_range(history: History) -> str:
    return format_range(history, CommitRange(base=0, new=len(history.commits) - 1))


def describe_location(history: History, change: Change) -> str:
    """Name the commit of a step, or the range of any other change."""
    if change.kind == "step":
        commit = history.commits[change.suspects[0]]
        return f'at {commit.short_hash} "{commit.subject}"'
    commits = f"{format_count(len(change.suspects), 'commit')} of {format_range(history, change)}"
    return f"gradually over {commits}" if change.kind == "creep" else f"within {commits}"


def format_case_label(history: History, case_id: str) -> str:
    """Name a case as the guard does: by its decoder, its model and the settings that vary."""
    case_ids = [*(case.case for case in history.cases), *history.load_failures]
    return label_cases(case_ids, history.case_settings)[case_id].text


def summarize_history(history: History) -> Statement:
    """Return the headline, which states the cause of the exit code."""
    changes = [change for case in history.cases for change in case.changes]
    failures = [change for change in changes if change.is_failure]
    if failures:
        first = failures[0]
        text = (
            f"Regressed {describe_location(history, first)}: {_describe_case_verdict(history, first.verdict)}"
        )
        other_count = len({tuple(change.suspects) for change in failures}) - 1
        other_text = f"; and {format_count(other_count, 'other regression')}" if other_count else ""
        return Statement(Severity.ERROR, text + other_text)

    whole_range = format_whole_range(history)
    if not history.has_comparison:
        return Statement(
            Severity.ERROR, f"Nothing was compared: no case works at two commits of {whole_range}"
        )
    if history.load_failures:
        return Statement(Severity.ERROR, f"{format_count(len(history.load_failures), 'case')} failed to load")
    verdicts = [verdict for case in history.cases for verdict in case.list_range_failures(history.strict)]
    if verdicts:
        text = f"The guard fails over {whole_range}: {_describe_case_verdict(history, verdicts[0])}"
        return Statement(Severity.ERROR, text)

    scope = f"{format_count(len(history.commits) - 1, 'commit')} of {whole_range}"
    text = f"No regression found in {scope}"
    if any(change.verdict.verdict != "improved" for change in changes):
        text = f"Every regression in {scope} was reverted or accepted"
    undecided_count = sum(len(case.list_undecided()) for case in history.cases)
    if undecided_count:
        severity = Severity.ERROR if history.strict else Severity.WARNING
        return Statement(severity, f"{text}, with {format_count(undecided_count, 'inconclusive verdict')}")
    return Statement(Severity.SUCCESS, text)


def list_notes(history: History) -> list[Statement]:
    """Return the statements that belong to no measured case."""
    return [
        *(
            Statement(Severity.ERROR, f"failed: {format_case_label(history, case)}: {cause}")
            for case, cause in history.load_failures.items()
        ),
        *(Statement(Severity.INFO, note) for note in history.notes),
    ]


def list_case_statements(history: History, case: CaseHistory) -> Iterator[Statement]:
    """Yield the changes of `case`, then what fails or is undecided, and last what was not measured."""
    for changes in group_by(
        case.changes,
        lambda change: (change.kind, tuple(change.suspects), change.verdict.verdict, change.is_reverted),
    ):
        yield _describe_changes(history, case, changes)
    changed_metrics = {change.verdict.metric for change in case.changes if change.is_failure}
    for verdict in case.list_range_failures(strict=False):
        if verdict.metric not in changed_metrics:
            text = f"{verdict.verdict} over {format_whole_range(history)}: {describe_verdict(verdict)}"
            yield Statement(Severity.ERROR, text)
    for pair, verdict in case.list_undecided():
        text = f"inconclusive over {format_range(history, pair)}: {describe_verdict(verdict)}"
        yield Statement(Severity.WARNING, text)
    for failures in group_by(sorted(case.failures.items()), lambda failure: failure[1]):
        commits = _format_commits(history, [index for index, _ in failures])
        yield Statement(Severity.WARNING, f"not comparable at {commits}: {failures[0][1]}")
    yield Statement(Severity.INFO, _describe_coverage(case))


def build_comparison_columns(history: History, case: CaseHistory) -> list[Column]:
    """Return the table with a row for each comparison of `case`, in the order of the commits."""
    pairs = sorted(case.comparisons, key=lambda pair: (pair.base, -pair.new))
    latencies = [pair.get_verdict(LATENCY_METRIC) for pair in pairs]
    return [
        Column("range", [format_range(history, pair) for pair in pairs]),
        Column("commits", [str(pair.commit_count) for pair in pairs], numeric=True),
        Column(
            "latency",
            [format_relative_change(verdict) if verdict else "" for verdict in latencies],
            numeric=True,
        ),
        Column("verdicts", [pair.describe_outcome() for pair in pairs]),
    ]


def build_commit_columns(history: History) -> list[Column]:
    commits = history.commits
    return [
        Column("number", list(map(str, range(len(commits)))), numeric=True),
        Column("commit", [commit.short_hash for commit in commits]),
        Column("date", [f"{commit.date:%Y-%m-%d}" for commit in commits]),
        Column("subject", [commit.subject for commit in commits]),
    ]


def _describe_changes(history: History, case: CaseHistory, changes: Sequence[Change]) -> Statement:
    """Describe `changes`, which differ only in their metric."""
    first = changes[0]
    reverted = ", and was reverted later" if first.is_reverted else ""
    metrics = "; ".join(describe_verdict(change.verdict) for change in changes)
    text = f"{first.verdict.verdict} {describe_location(history, first)}{reverted}: {metrics}"
    merged_range = history.commits[first.suspects[0]].merged_range
    if first.kind == "step" and merged_range:
        text += f". It is a merge; to search its branch, run `history {merged_range}`"
    elif first.kind == "unresolved":
        if any(first.base < index < first.new for index in case.failures):
            text += ". The case does not work at the commits in between"
        else:
            text += ". No single commit was confirmed; try a lower --threshold or a larger --budget"
    if first.verdict.verdict == "improved":
        return Statement(Severity.SUCCESS, text)
    return Statement(Severity.ERROR if first.is_failure else Severity.WARNING, text)


def _describe_coverage(case: CaseHistory) -> str:
    """State how many commits were measured, and the longest sequence in which a change could be hidden."""
    whole_range = case.comparisons[0]
    if not whole_range.suspects:
        return "No commit of the range changes a file that the case uses."
    compared_commits = case.compared_commits
    text = f"Compared {len(compared_commits)} of {whole_range.commit_count + 1} commits."
    skipped_count = whole_range.commit_count - len(whole_range.suspects)
    if skipped_count:
        text += f" {format_count(skipped_count, 'commit')} changed no file that the case uses."
    timed_commits = sorted({*compared_commits, *(estimate.new for estimate in case.estimates)})
    max_gap, max_latency_gap = (
        max(sum(base < suspect <= new for suspect in whole_range.suspects) for base, new in pairwise(commits))
        for commits in (compared_commits, timed_commits)
    )
    if max_gap > 1:
        latency_text = f" (for the latency, {max_latency_gap})" if max_latency_gap < max_gap else ""
        text += (
            f" A change that was reverted within {max_gap} commits{latency_text} can be missed;"
            " --stride 1 compares every commit."
        )
    return text


def _format_commits(history: History, indices: Sequence[int]) -> str:
    text = ", ".join(history.commits[index].short_hash for index in indices[:_MAX_LISTED_COMMITS])
    return (
        f"{text} and {len(indices) - _MAX_LISTED_COMMITS} more"
        if len(indices) > _MAX_LISTED_COMMITS
        else text
    )


def _describe_case_verdict(history: History, verdict: Verdict) -> str:
    """Describe `verdict`, with its case if there are several."""
    text = describe_verdict(verdict)
    return f"{format_case_label(history, verdict.case)}: {text}" if len(history.cases) > 1 else text
