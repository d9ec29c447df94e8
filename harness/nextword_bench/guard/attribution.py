"""Attribution of a slowdown to functions and operators, by profiling both revisions of a regressed case."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from nextword_bench.benchmark.session import WorkerSession
from nextword_bench.config.metrics import TIME_METRICS
from nextword_bench.guard.case_comparison import CaseComparison
from nextword_bench.guard.revision import RevisionRun
from nextword_bench.guard.sample_order import SampleOrder
from nextword_bench.profiling.cost_statistics import (
    MIN_ROUNDS,
    compute_median_costs,
    find_significant_increases,
)
from nextword_bench.profiling.schema import Cost, CostKind, Costs, get_token_limit
from nextword_bench.profiling.worker import ProfilingRunner
from nextword_bench.results.schema import CaseRecord
from nextword_bench.results.verdicts import HotspotDelta, Verdict

_COST_KINDS: tuple[CostKind, ...] = ("function", "operator")
_MAX_ROUNDS = 15  # per kind
_ROUND_BUDGET_S = 2  # per kind; after this time, `MIN_ROUNDS` suffice
_MAX_HOTSPOTS = 3  # per kind
_MIN_SLOWDOWN_FRACTION = 0.1  # that a hotspot must explain


def attribute_slowdowns(
    comparisons: Sequence[CaseComparison], verdicts: Sequence[Verdict]
) -> tuple[list[HotspotDelta], list[str]]:
    """Return the hotspots of all cases whose time regressed, and a note for every such case without any."""
    deltas: list[HotspotDelta] = []
    notes: list[str] = []
    for comparison in comparisons:
        case_id = comparison.case_id
        regressions = [
            verdict
            for verdict in verdicts
            if verdict.case == case_id and verdict.metric in TIME_METRICS and verdict.verdict == "regressed"
        ]
        if not regressions:
            continue
        try:
            case_deltas = _find_hotspots(comparison, regressions[0])
        except _ProfilingError as error:
            notes.append(f"{case_id} could not be profiled: {error}")
            continue
        deltas += case_deltas
        if not case_deltas:
            notes.append(f"{case_id}: no function or operator stands out from the noise as the cause")
    return deltas, notes


class _ProfilingError(Exception):
    """A revision failed under a profiler. The message is the cause."""


class _ProfiledRevision:
    """The profiling worker of one revision. It has its own record, so that a failure changes no verdict."""

    def __init__(self, run: RevisionRun) -> None:
        self._run = run
        case = run.record.case
        self.session = WorkerSession(
            run.revision.pool,
            partial(ProfilingRunner, case, run.revision.checkout),
            CaseRecord(id=run.record.id, case=case),
            run.timeout,
            run.workload.memory_input,
        )

    def start_worker(self) -> None:
        """Start the worker, and time one call. Otherwise it would rehearse every call, however long."""
        with self._abort_on_failure():
            self.session.start()
            self.session.runner.measure_latency_ms(self._run.workload.get_input(_MAX_ROUNDS))

    def measure_costs(self, kind: CostKind, sample: int, new_tokens: int | None) -> Costs:
        item = self._run.workload.get_input(sample)
        with self._abort_on_failure():
            return self.session.runner.measure_costs(kind, item, new_tokens, attribute_library_time=True)

    @contextmanager
    def _abort_on_failure(self) -> Iterator[None]:
        with self.session.record_failure():
            yield
        if self.session.has_failed:
            raise _ProfilingError(self._run.revision.strip_checkout_path(self.session.record.note))


def _find_hotspots(comparison: CaseComparison, regression: Verdict) -> list[HotspotDelta]:
    """Profile whole calls, or single-token calls if `regression` is in the time to the first token."""
    assert regression.base is not None
    assert regression.ratio is not None
    is_first_token = regression.metric == "ttft_ms"
    call_tokens = 1 if is_first_token else comparison.new.record.case.new_tokens
    slowdown_ms = regression.base * (regression.ratio - 1)
    samples = _select_samples(comparison, regression.metric)
    deltas: list[HotspotDelta] = []
    base, new = _ProfiledRevision(comparison.base), _ProfiledRevision(comparison.new)
    with base.session, new.session:
        base.start_worker()
        new.start_worker()
        for kind in _COST_KINDS:
            token_limit = 1 if is_first_token else get_token_limit(kind, call_tokens)
            base_rounds, new_rounds = _profile_rounds(base, new, kind, token_limit, samples)
            profiled_fraction = (token_limit or call_tokens) / call_tokens
            min_increase_ms = _MIN_SLOWDOWN_FRACTION * slowdown_ms * profiled_fraction
            deltas += _select_hotspots(regression.case, kind, base_rounds, new_rounds, min_increase_ms)
    return deltas


def _select_samples(comparison: CaseComparison, metric: str) -> list[int]:
    """Return the sample of each round. If one call regressed, it is always that call's sample."""
    for test in comparison.metric_tests:
        suspect = test.confirmed_suspect
        if test.metric == metric and suspect is not None and suspect.pair_index is not None:
            position = suspect.source.start_position + suspect.pair_index
            return [SampleOrder(comparison.new.workload).get_sample(position)] * _MAX_ROUNDS
    return list(range(_MAX_ROUNDS))


def _profile_rounds(
    base: _ProfiledRevision,
    new: _ProfiledRevision,
    kind: CostKind,
    token_limit: int | None,
    samples: Sequence[int],
) -> tuple[list[Costs], list[Costs]]:
    """Profile interleaved calls of both revisions, and return the costs of every round for each."""
    base_rounds: list[Costs] = []
    new_rounds: list[Costs] = []
    start_s = time.monotonic()
    for sample in samples:
        if len(new_rounds) >= MIN_ROUNDS and time.monotonic() - start_s >= _ROUND_BUDGET_S:
            break
        base_rounds.append(base.measure_costs(kind, sample, token_limit))
        new_rounds.append(new.measure_costs(kind, sample, token_limit))
    return base_rounds, new_rounds


def _select_hotspots(
    case_id: str, kind: CostKind, base_rounds: list[Costs], new_rounds: list[Costs], min_increase_ms: float
) -> Iterator[HotspotDelta]:
    """Yield the largest significant increases of at least `min_increase_ms`, in descending order."""
    increases_ms = find_significant_increases(base_rounds, new_rounds, lambda cost: cost.attributed_ms)
    names = [name for name, increase_ms in increases_ms.items() if increase_ms >= min_increase_ms]
    base_costs, new_costs = compute_median_costs(base_rounds), compute_median_costs(new_rounds)
    for name in names[:_MAX_HOTSPOTS]:
        base_cost, new_cost = base_costs.get(name, Cost()), new_costs[name]
        yield HotspotDelta(
            case=case_id,
            kind=kind,
            name=name,
            base_ms=base_cost.attributed_ms,
            new_ms=new_cost.attributed_ms,
            base_calls=base_cost.call_count,
            new_calls=new_cost.call_count,
        )
