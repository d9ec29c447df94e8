"""Set-up of a guard: the checkout and the workers of each revision, and a comparison for every case."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import nextword_bench
from nextword_bench.benchmark.planning import BenchmarkPlan, plan_benchmark
from nextword_bench.benchmark.pool import create_worker_pool
from nextword_bench.benchmark.reference import ReferenceClient, create_reference_client
from nextword_bench.config.case import Case
from nextword_bench.config.metrics import TIME_METRICS
from nextword_bench.config.suite import Suite
from nextword_bench.config.suite_expansion import expand_suite, resolve_case_limits
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.errors import UsageError
from nextword_bench.guard.case_comparison import CaseComparison
from nextword_bench.guard.installed_packages import InstalledPackages, find_installed_packages
from nextword_bench.guard.repository import Repository
from nextword_bench.guard.revision import Revision, RevisionRun
from nextword_bench.guard.sequential import MetricTest
from nextword_bench.guard.suite_diff import SuiteCases, SuiteDiff
from nextword_bench.results.schema import CaseRecord, Run
from nextword_bench.system import host, resources
from nextword_bench.system.paths import PathLike, expand_user
from nextword_bench.workers.pool import WorkerPool
from nextword_bench.workers.source_checkout import SourceCheckout

_PACKAGE_DIRECTORY = Path(nextword_bench.__file__).parent
DEFAULT_BUDGET_PER_CASE_S = 45


@dataclass(frozen=True)
class BaseCommit:
    """The commit to compare the working tree with."""

    repository: Repository
    commit: str
    python: str | None = None  # the interpreter of another environment to run it in
    suite_file: PathLike | None = None  # its version of this file is read, with the overrides in `flags`
    flags: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class GuardSession:
    """The cases of one guard, ready to be measured."""

    run: Run  # the working tree's cases, machine and library versions
    comparisons: list[CaseComparison]  # one for every case that has a workload
    base_checkout: SourceCheckout
    base_versions: dict[str, str]
    suite_diff: SuiteDiff
    same_settings_ids: set[str]  # the cases whose settings and budgets are known to equal the base's
    notes: list[str]

    @property
    def budget_s(self) -> float:
        budget_s = self.run.suite.budget
        return DEFAULT_BUDGET_PER_CASE_S * len(self.comparisons) if budget_s is None else budget_s


@contextmanager
def open_guard_session(suite: Suite, pool: WorkerPool, base: BaseCommit | None) -> Iterator[GuardSession]:
    """Export `base` to a temporary directory, and plan the cases of `suite`.

    If `base` is None, both revisions are the working tree.
    """
    with ExitStack() as stack:
        temporary_name = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="nextword-base-", ignore_cleanup_errors=True)
        )
        temporary_directory = Path(temporary_name).resolve()
        root = base.repository.root if base else Path.cwd().resolve()
        installed = find_installed_packages(base.repository) if base else InstalledPackages()
        new_checkout = base_checkout = SourceCheckout(root, root, installed.sources)
        base_pool, base_versions, notes = pool, host.get_library_versions(), installed.notes
        if base:
            base_checkout = replace(new_checkout, directory=temporary_directory / "tree")
            base.repository.export_commit(base.commit, base_checkout.directory)
        if base and base.python:
            base_pool = stack.enter_context(_create_base_pool(base.python, new_checkout, temporary_directory))
            base_versions = create_reference_client(base_pool).proxy.get_library_versions()
            notes = []  # each environment has its own build of the installed packages

        reference = create_reference_client(pool, suite)
        plan = plan_benchmark(suite, pool, reference)
        devices = list(reference.proxy.list_devices())
        revisions = Revision("base", base_checkout, base_pool), Revision("new", new_checkout, pool)
        suite = plan.run.suite
        base_suite = _read_base_suite(base, base_checkout, notes) if base else None
        if base_suite:  # these determine which keywords of `param` are in a case's id
            base_suite.decoder_arguments = suite.decoder_arguments
        suite_diff = SuiteDiff(_resolve_cases(base_suite or suite, devices), _resolve_cases(suite, devices))
        comparisons = create_comparisons(plan, *revisions, reference, devices, suite_diff)
        same_settings_ids = _select_same_settings(suite_diff, base_suite, suite)
        yield GuardSession(
            plan.run, comparisons, base_checkout, base_versions, suite_diff, same_settings_ids, notes
        )


def create_comparisons(
    plan: BenchmarkPlan,
    base: Revision,
    new: Revision,
    reference: ReferenceClient,
    devices: list[str],
    suite_diff: SuiteDiff | None = None,
) -> list[CaseComparison]:
    """Return a comparison for every case of `plan` that has a workload.

    Without a `suite_diff`, both revisions run the plan's suite. The comparisons update the plan's records.
    """
    suite = plan.run.suite
    if suite_diff is None:
        cases = _resolve_cases(suite, devices)
        suite_diff = SuiteDiff(cases, cases)
    comparisons = []
    for record in plan.run.cases:
        workload = plan.workloads.get(record.case.workload_key)
        if workload is None:
            continue
        limits = suite_diff.get_limits(record.id)
        base_case = record.case.model_copy(update={"decoder": suite_diff.get_base_decoder(record.id)})
        comparison = CaseComparison(
            metric_tests=[
                MetricTest(metric, limits.get_threshold(metric, suite.threshold))
                for metric in _list_time_metrics(record.case)
            ],
            base=RevisionRun(base, CaseRecord(id=record.id, case=base_case), workload, suite.timeout),
            new=RevisionRun(new, record, workload, suite.timeout),
            limits=limits,
            reference=reference,
        )
        comparisons.append(comparison)
    return comparisons


def _read_base_suite(base: BaseCommit, checkout: SourceCheckout, notes: list[str]) -> Suite | None:
    """Return the base's version of the suite file, or None. The reason for None is appended to `notes`."""
    base_file = checkout.map_path(base.suite_file) if base.suite_file else None
    if base_file is None:
        return None
    cause = f"it has no {base.suite_file}"
    if base_file.is_file():
        try:
            return read_suite(base.suite_file, base.flags, base_file)
        except UsageError as error:
            cause = str(error)
    notes.append(f"removed cases and changed thresholds go unseen without the base's suite: {cause}")
    return None


def _resolve_cases(suite: Suite, devices: list[str]) -> SuiteCases:
    core_count = resources.count_usable_cores()
    cases = {case.id: case for case in expand_suite(suite, devices, core_count)}
    return SuiteCases(cases, resolve_case_limits(suite, devices, core_count), suite.threshold)


def _select_same_settings(suite_diff: SuiteDiff, base_suite: Suite | None, suite: Suite) -> set[str]:
    """Return the ids of the cases that need no check unless a file has changed."""
    new = suite_diff.new
    if base_suite is None:  # nothing shows that a budget was ever checked
        return {case_id for case_id, limits in new.limits.items() if not (limits.at_least or limits.at_most)}
    if base_suite.timeout != suite.timeout:
        return set()
    return set(filter(suite_diff.has_same_settings, new.cases))


def _list_time_metrics(case: Case) -> tuple[str, ...]:
    """Return the metrics to test. The time to the first token needs a call with more than one token."""
    if case.task_spec.generates_tokens and case.new_tokens > 1:
        return TIME_METRICS
    return ("latency_ms",)


def _create_base_pool(python: str, new_checkout: SourceCheckout, temporary_directory: Path) -> WorkerPool:
    """Return a pool on `python` that imports this package's measuring code, but none of our libraries."""
    executable = shutil.which(expand_user(python))
    if executable is None:
        raise UsageError(f"--base-python {python} is not an executable; name an environment's bin/python")
    if subprocess.run([executable, "-c", "lazy import sys"], capture_output=True).returncode:
        raise UsageError(
            f"--base-python {python} is not Python 3.15 or later; create the environment with that version"
        )
    if new_checkout.map_path(_PACKAGE_DIRECTORY):
        # This package is itself under test, which a worker detects by its path inside the repository.
        return create_worker_pool(executable, [str(_PACKAGE_DIRECTORY.parent)])
    import_directory = temporary_directory / "harness"
    shutil.copytree(_PACKAGE_DIRECTORY, import_directory / _PACKAGE_DIRECTORY.name)
    return create_worker_pool(executable, [str(import_directory)])
