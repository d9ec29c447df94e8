"""The `profile` command's measurement. Decoders with the same workload are profiled in interleaved order."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

from nextword_bench.benchmark.planning import plan_benchmark
from nextword_bench.benchmark.reference import create_reference_client
from nextword_bench.benchmark.session import (
    WorkerSession,
    count_resident_workers,
    run_interleaved,
    split_into_groups,
)
from nextword_bench.config.case import Case
from nextword_bench.config.suite import Suite
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.errors import UsageError
from nextword_bench.measurement.statistics import estimate_median
from nextword_bench.profiling.cost_statistics import (
    MIN_ROUNDS,
    compute_median_costs,
    find_significant_increases,
)
from nextword_bench.profiling.schema import (
    OPTIONAL_PHASES,
    CaseProfile,
    CostKind,
    Costs,
    Phase,
    PhaseBreakdown,
    Profile,
    get_token_limit,
)
from nextword_bench.profiling.stop_rules import PAIR_BUDGET_S, needs_another_pair, needs_another_round
from nextword_bench.profiling.worker import ProfilingRunner
from nextword_bench.report.progress import show_progress
from nextword_bench.results.schema import CaseRecord
from nextword_bench.system import resources
from nextword_bench.tasks.protocol import Workload
from nextword_bench.workers.pool import WorkerPool
from nextword_bench.workers.source_checkout import SourceCheckout

MAX_CASES = 8  # the number of distinct series colors

# The fraction of a group's work that is complete when the timed pairs, the rounds and the memory pass start.
_PAIRS_PROGRESS, _ROUNDS_PROGRESS, _MEMORY_PROGRESS = 0.1, 0.6, 0.9


class CallPair(NamedTuple):
    """An instrumented and an uninstrumented call on the same input."""

    phases_ms: dict[Phase, float]
    latency_ms: float

    @property
    def phase_sum_ratio(self) -> float:
        return sum(self.phases_ms.values()) / self.latency_ms


def run_profile(suite: Suite, command: str, pool: WorkerPool) -> tuple[Profile, dict[str, bytes]]:
    """Profile the cases of `suite`, and return the profile and its traces by file name.

    `command` is the command line to store in the profile.
    """
    reference = create_reference_client(pool)
    case_count = len(
        expand_suite(suite, list(reference.proxy.list_devices()), resources.count_usable_cores())
    )
    if case_count > MAX_CASES:
        raise UsageError(f"{case_count} cases exceed the limit of {MAX_CASES} per profile; name fewer")
    plan = plan_benchmark(suite, pool, reference)
    run = plan.run
    profiles = {record.id: CaseProfile(record=record) for record in run.cases}
    traces: dict[str, bytes] = {}  # by case id
    with show_progress(case_count) as update_progress:
        for workload_key, records in run.group_cases(lambda case: case.workload_key).items():
            if all(record.status for record in records):
                continue
            workload = plan.workloads[workload_key]
            group_size = count_resident_workers(reference, workload_key, workload)
            for group in split_into_groups(records, group_size, partial(_select_baseline, records)):
                sessions = [
                    _ProfilingSession(pool, profiles[record.id], workload, suite.timeout) for record in group
                ]
                _profile_group(sessions, _scale_progress(update_progress, run.cases, group))
                traces |= {session.record.id: session.trace for session in sessions if session.trace}

    trace_files = {}
    for number, (case_id, profile) in enumerate(profiles.items(), start=1):
        if case_id in traces:
            profile.trace_file = f"trace-{number}.json.gz" if len(profiles) > 1 else "trace.json.gz"
            trace_files[profile.trace_file] = traces[case_id]
    environment = run.machine | run.versions
    return Profile(command=command, environment=environment, cases=list(profiles.values())), trace_files


def compute_phase_breakdown(pairs: Sequence[CallPair]) -> PhaseBreakdown:
    """Average the middle half of `pairs`, ranked by `phase_sum_ratio`, which excludes disturbed calls."""
    ranked_pairs = sorted(pairs, key=lambda pair: pair.phase_sum_ratio)
    trim_count = len(pairs) // 4
    central_pairs = ranked_pairs[trim_count : len(pairs) - trim_count]
    phases_ms = {
        phase: statistics.fmean(pair.phases_ms.get(phase, 0) for pair in central_pairs)
        for phase in get_args(Phase)
        if phase not in OPTIONAL_PHASES or any(pair.phases_ms.get(phase) for pair in central_pairs)
    }
    latencies_ms = [pair.latency_ms for pair in pairs]
    if not phases_ms["prefill"]:  # no forward pass was detected
        median_ms = statistics.median(latencies_ms)
        return PhaseBreakdown(phases_ms={}, latency_ms=median_ms, latency_samples_ms=latencies_ms)
    gap = estimate_median([pair.phase_sum_ratio - 1 for pair in pairs])
    return PhaseBreakdown(
        phases_ms=phases_ms,
        latency_ms=statistics.fmean(pair.latency_ms for pair in central_pairs),
        latency_samples_ms=latencies_ms,
        gap_low=gap.low,
        gap_high=gap.high,
    )


class _ProfilingSession(WorkerSession[ProfilingRunner]):
    """The profiling worker of one case in the working tree, and the samples that it has returned."""

    def __init__(self, pool: WorkerPool, profile: CaseProfile, workload: Workload, timeout: float) -> None:
        directory = Path.cwd().resolve()
        factory = partial(ProfilingRunner, profile.record.case, SourceCheckout(directory, directory))
        super().__init__(pool, factory, profile.record, timeout, workload.memory_input)
        self.profile = profile
        self.pairs: list[CallPair] = []
        self.pairs_elapsed_s = 0.0
        self.rounds: dict[CostKind, list[Costs]] = {kind: [] for kind in get_args(CostKind)}
        self.trace = b""
        self._workload = workload

    def needs_pair(self, is_compared: bool) -> bool:
        if self.has_failed:
            return False
        if not self.pairs:
            return True
        return needs_another_pair(compute_phase_breakdown(self.pairs), self.pairs_elapsed_s, is_compared)

    def time_pair(self) -> None:
        """Time a `CallPair`. The order of its calls alternates, because the second call is faster."""
        item = self._workload.get_input(len(self.pairs))
        self.runner.warm_up(item)
        start_s = time.monotonic()
        if not self.record.case.task_spec.generates_tokens:  # only token generation has these phases
            pair = CallPair({}, self.runner.measure_latency_ms(item))
        elif len(self.pairs) % 2:
            pair = CallPair(self.runner.measure_phases_ms(item), self.runner.measure_latency_ms(item))
        else:
            latency_ms = self.runner.measure_latency_ms(item)
            pair = CallPair(self.runner.measure_phases_ms(item), latency_ms)
        self.pairs.append(pair)
        self.pairs_elapsed_s += time.monotonic() - start_s

    def profile_round(self) -> None:
        """Make one call under the operator profiler, and one under the function profiler."""
        for kind, rounds in self.rounds.items():
            item = self._workload.get_input(len(rounds))
            token_limit = get_token_limit(kind, self.record.case.new_tokens)
            rounds.append(self.runner.measure_costs(kind, item, token_limit))

    def complete_profile(self, group: Sequence[_ProfilingSession]) -> None:
        """Profile the memory, close the worker, and fill in `profile` relative to `group`'s first case."""
        if self.record.status:  # profiled in an earlier group, and rerun only as the baseline
            self.close()
            return
        profile = self.profile
        profile.is_compiled = self.runner.has_compiled()
        self.trace = self.runner.export_trace()
        # A fresh worker has none of the profilers' memory.
        self.restart(for_memory_pass=self.runner.needs_memory_worker())
        profile.memory = self.runner.profile_memory(self._workload.memory_input)
        self.close()
        profile.breakdown = compute_phase_breakdown(self.pairs)
        self.record.status = "ok"
        notes = self.diagnostics.to_measurements(self.record.case.threads).notes
        self.record.note = "; ".join(filter(None, [*notes, self._workload.note]))
        baseline = next(
            session for session in group if session.record.status == "ok" and not session.has_failed
        )
        for kind, rounds in self.rounds.items():
            profile.costs[kind] = compute_median_costs(rounds)
            baseline_rounds = baseline.rounds[kind]
            for lower_rounds, higher_rounds in ((baseline_rounds, rounds), (rounds, baseline_rounds)):
                profile.significant_names += find_significant_increases(
                    lower_rounds, higher_rounds, lambda cost: cost.self_ms
                )


def _profile_group(sessions: Sequence[_ProfilingSession], report_progress: Callable[[float], None]) -> None:
    """Run all instruments on `sessions`, interleaved. A failure ends only the case in which it occurs."""
    is_compared = len(sessions) > 1
    run_interleaved(sessions, _ProfilingSession.start)

    while pending_sessions := [session for session in sessions if session.needs_pair(is_compared)]:
        budget_fraction = min(1, pending_sessions[0].pairs_elapsed_s / PAIR_BUDGET_S)
        report_progress(_PAIRS_PROGRESS + (_ROUNDS_PROGRESS - _PAIRS_PROGRESS) * budget_fraction)
        run_interleaved(pending_sessions, _ProfilingSession.time_pair)

    round_count, start_s = 0, time.monotonic()
    while not round_count or needs_another_round(round_count, time.monotonic() - start_s, is_compared):
        report_progress(_ROUNDS_PROGRESS + (_MEMORY_PROGRESS - _ROUNDS_PROGRESS) * round_count / MIN_ROUNDS)
        run_interleaved(sessions, _ProfilingSession.profile_round)
        round_count += 1

    report_progress(_MEMORY_PROGRESS)
    run_interleaved(sessions, lambda session: session.complete_profile(sessions))


def _select_baseline(records: Sequence[CaseRecord], _pending: Sequence[CaseRecord]) -> list[CaseRecord]:
    """Return the first profiled case of `records`, if any, which every later group reruns for comparison."""
    return [record for record in records if record.status == "ok"][:1]


def _scale_progress(
    update_progress: Callable[[Case, float], None], records: Sequence[CaseRecord], group: Sequence[CaseRecord]
) -> Callable[[float], None]:
    """Return a callback that converts the completed fraction of `group` to a count of all `records`."""
    finished_count = sum(record.status is not None for record in records)
    pending_count = sum(record.status is None for record in group)
    workload_key = group[0].case.workload_key
    return lambda fraction: update_progress(workload_key, finished_count + fraction * pending_count)
