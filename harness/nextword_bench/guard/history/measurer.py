"""The measurement of one case at pairs of commits, with the guard's trials, statistics and verification."""

import sys
import time
from dataclasses import dataclass, field, replace

from nextword_bench.benchmark.planning import BenchmarkPlan
from nextword_bench.benchmark.reference import ReferenceClient
from nextword_bench.config.metrics import REGRESSION_RULES
from nextword_bench.guard.case_comparison import CaseComparison
from nextword_bench.guard.dependencies import CaseDependencies, list_declared_dependencies, trace_dependencies
from nextword_bench.guard.history.checkouts import CommitCheckouts
from nextword_bench.guard.history.schema import CommitComparison
from nextword_bench.guard.revision import Revision, RevisionFailedError
from nextword_bench.guard.sequential import run_sequential_tests
from nextword_bench.guard.session import create_comparisons
from nextword_bench.results.schema import CaseRecord
from nextword_bench.results.verdicts import STATUS_METRIC, Verdict
from nextword_bench.workers.pool import WorkerPool


@dataclass(frozen=True, kw_only=True)
class MeasurementContext:
    """What the cases of one history share."""

    plan: BenchmarkPlan  # of the working tree
    checkouts: CommitCheckouts
    pool: WorkerPool
    reference: ReferenceClient
    devices: list[str]
    budget_s: float  # for one comparison of one case
    false_alarm_rate: float  # of one case


@dataclass
class CaseMeasurer:
    """The `CommitMeasurer` of the planned case `record`."""

    context: MeasurementContext
    record: CaseRecord
    label: str  # of the case, for progress lines
    notes: list[str] = field(default_factory=list)  # the diagnostics of the first comparison
    _dependencies: dict[int, CaseDependencies] = field(default_factory=dict)  # by commit

    def resolve_thresholds(self) -> dict[str, float]:
        """Return the threshold of every guarded metric."""
        limits = self._create_comparison(0, 0).limits
        time_threshold = self.context.plan.run.suite.threshold
        return {metric: limits.get_threshold(metric, time_threshold) for metric in REGRESSION_RULES}

    def compare_commits(self, base: int, new: int, rate_fraction: float) -> CommitComparison:
        is_affected = bool(self.list_suspects(base, new))
        comparison = self._create_comparison(base, new)
        if not (is_affected or comparison.limits.at_least or comparison.limits.at_most):
            verdict = Verdict(case=self.record.id, metric=STATUS_METRIC, verdict="unchanged")
            return CommitComparison(base=base, new=new, verdicts=[verdict])

        self._print_progress("comparing", base, new)
        start_s = time.monotonic()

        def has_time() -> bool:
            return time.monotonic() - start_s < self.context.budget_s

        false_alarm_rate = rate_fraction * self.context.false_alarm_rate
        run_sequential_tests(
            [comparison], lambda _: comparison.run_trial(has_time), has_time, false_alarm_rate
        )
        self._verify_outputs(comparison)
        if (base, new) == (0, len(self.context.checkouts.commits) - 1):
            self.notes = [note for run in comparison.runs for note in run.list_notes()]
        records = {base: comparison.base.record, new: comparison.new.record}
        result = CommitComparison(
            base=base,
            new=new,
            verdicts=list(comparison.compute_verdicts()),
            failures={
                index: f"{'absent' if record.is_decoder_missing else record.status}: {record.note}"
                for index, record in records.items()
                if not record.is_comparable
            },
            seconds=round(time.monotonic() - start_s, 1),
        )
        print(f"  {result.describe_outcome()} ({result.seconds:.0f} s)", file=sys.stderr)
        return result

    def estimate_latency_ratio(self, base: int, new: int) -> float | None:
        self._print_progress("one short trial of", base, new)
        try:
            return self._create_comparison(base, new).estimate_latency_ratio()
        except RevisionFailedError:
            return None

    def list_suspects(self, base: int, new: int) -> list[int]:
        """Return the commits that change a file which the case uses at `base` or at `new`.

        A file that only the commits in between use must be introduced by a change to one of those files.
        """
        checkouts = self.context.checkouts
        declared = list_declared_dependencies(self.record.case, checkouts.working_tree)

        def is_suspect(index: int) -> bool:
            files = checkouts.changed_files[index]
            if not files or declared.find_change(files):
                return bool(files)
            return any(self._trace_dependencies(end).find_change(files) for end in (base, new))

        return list(filter(is_suspect, range(base + 1, new + 1)))

    def _create_comparison(self, base: int, new: int) -> CaseComparison:
        """Return a comparison with fresh records, since a failure in the working tree does not apply."""
        context = self.context
        record = CaseRecord(id=self.record.id, case=self.record.case)
        (comparison,) = create_comparisons(
            replace(context.plan, run=context.plan.run.model_copy(update={"cases": [record]})),
            Revision("base", context.checkouts.export_commit(base), context.pool),
            Revision("new", context.checkouts.export_commit(new), context.pool),
            context.reference,
            context.devices,
        )
        return comparison

    def _verify_outputs(self, comparison: CaseComparison) -> None:
        """Verify the commits that have the working tree's model, which is the one that the reference runs."""
        for run in comparison.runs:
            if run.record.status is None and run.record.revision != self.record.revision:
                run.record.status = "unverified"
                run.record.note = "its model differs from the working tree's, which the reference runs"
        comparison.verify_outputs()

    def _trace_dependencies(self, index: int) -> CaseDependencies:
        if index not in self._dependencies:
            checkouts = self.context.checkouts
            run = self._create_comparison(index, index).new
            changed_files = set().union(*checkouts.changed_files.values())
            directory = run.revision.checkout.directory
            files = [
                path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()
            ]
            self._dependencies[index] = trace_dependencies(run, files, changed_files)
        return self._dependencies[index]

    def _print_progress(self, action: str, base: int, new: int) -> None:
        commits = self.context.checkouts.commits
        revision_range = f"{commits[base].short_hash}..{commits[new].short_hash}"
        print(f"{self.label}: {action} {revision_range} (commits {base} and {new})", file=sys.stderr)
