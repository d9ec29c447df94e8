"""The `history` command's measurement: every case of a suite over a range of commits."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from nextword_bench.benchmark.planning import plan_benchmark
from nextword_bench.benchmark.reference import create_reference_client
from nextword_bench.config.case import Case
from nextword_bench.config.suite import Suite
from nextword_bench.guard.acceptance import Acceptance, apply_acceptances, read_commit_acceptances
from nextword_bench.guard.history.checkouts import CommitCheckouts
from nextword_bench.guard.history.measurer import CaseMeasurer, MeasurementContext
from nextword_bench.guard.history.schema import CaseHistory, Commit, History
from nextword_bench.guard.history.search import search_history
from nextword_bench.guard.installed_packages import find_installed_packages, find_unbuilt_changes
from nextword_bench.guard.repository import Repository
from nextword_bench.guard.runner import mark_unbuilt_changes
from nextword_bench.guard.sequential import FALSE_ALARM_RATE
from nextword_bench.guard.session import DEFAULT_BUDGET_PER_CASE_S
from nextword_bench.report.labels import label_cases
from nextword_bench.system.redaction import redact_text
from nextword_bench.workers.pool import WorkerPool
from nextword_bench.workers.source_checkout import SourceCheckout


def measure_history(
    suite: Suite,
    repository: Repository,
    commits: list[Commit],
    stride: int | None,
    acceptances: Sequence[Acceptance],
    pool: WorkerPool,
) -> History:
    """Search `commits` for changes in the cases of `suite`, which the working tree defines."""
    installed = find_installed_packages(repository)
    working_tree = SourceCheckout(repository.root, repository.root, installed.sources)
    reference = create_reference_client(pool, suite)
    plan = plan_benchmark(suite, pool, reference)
    run = plan.run
    records = [record for record in run.cases if record.case.workload_key in plan.workloads]
    case_count = max(1, len(records))
    case_settings = {record.id: record.case for record in run.cases}
    labels = label_cases(case_settings, case_settings)
    case_histories, notes = [], list(installed.notes)

    with tempfile.TemporaryDirectory(prefix="nextword-history-", ignore_cleanup_errors=True) as directory:
        context = MeasurementContext(
            plan=plan,
            checkouts=CommitCheckouts(repository, commits, working_tree, Path(directory).resolve()),
            pool=pool,
            reference=reference,
            devices=list(reference.proxy.list_devices()),
            budget_s=DEFAULT_BUDGET_PER_CASE_S if suite.budget is None else suite.budget / case_count,
            false_alarm_rate=FALSE_ALARM_RATE / case_count,
        )
        for record in records:
            measurer = CaseMeasurer(context, record, labels[record.id].text)
            case_history = CaseHistory(case=record.id, thresholds=measurer.resolve_thresholds())
            search_history(case_history, measurer, len(commits) - 1, stride)
            case_histories.append(case_history)
            notes += measurer.notes

    unmeasured_records = [record for record in run.cases if record not in records]
    notes += [
        f"skipped: {record.id}: {record.note}" for record in unmeasured_records if record.status == "skipped"
    ]
    history = History(
        strict=suite.strict,
        commits=commits,
        cases=case_histories,
        case_settings=case_settings,
        load_failures={record.id: record.note for record in unmeasured_records if record.status == "failed"},
        environment=run.machine | run.versions,
    )
    range_verdicts = [verdict for case in history.cases for verdict in case.comparisons[0].verdicts]
    mark_unbuilt_changes(range_verdicts, records, find_unbuilt_changes(repository, commits[0].hash))
    notes += accept_changes(history, repository, acceptances, [record.case for record in records])
    history.notes = list(map(redact_text, notes))
    return history


def accept_changes(
    history: History, repository: Repository, flag_acceptances: Sequence[Acceptance], cases: Sequence[Case]
) -> list[str]:
    """Apply `flag_acceptances` and the commits' trailers, and return notes on those that have no effect.

    A trailer does not accept the change of a later commit.
    """
    commits = history.commits
    changes = [change for case in history.cases for change in case.changes]
    range_verdicts = [verdict for case in history.cases for verdict in case.comparisons[0].verdicts]
    acceptances, notes = read_commit_acceptances(repository, commits[0].hash, commits[-1].hash)
    # With these copies, an acceptance of a change that was reverted is not reported as unused.
    verdicts = [*range_verdicts, *(change.verdict.model_copy() for change in changes)]
    notes += apply_acceptances(verdicts, [*flag_acceptances, *acceptances], cases)
    for change in changes:
        parent = commits[change.suspects[0] - 1]
        acceptances, _ = read_commit_acceptances(repository, parent.hash, commits[-1].hash)
        apply_acceptances([change.verdict], [*flag_acceptances, *acceptances], cases)
    return notes
