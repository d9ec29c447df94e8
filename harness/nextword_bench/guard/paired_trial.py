"""A paired trial: one fresh worker per revision of a case, timed in strict alternation on the same inputs."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, Self

import numpy as np

from nextword_bench.benchmark.reference import ReferenceClient
from nextword_bench.errors import WorkerError, WorkerTimeoutError
from nextword_bench.guard.revision import RevisionName, RevisionRun
from nextword_bench.guard.sample_order import SampleOrder
from nextword_bench.guard.sequential import CACHE_SENSITIVE_MS, LONG_TRIAL_PAIRS, MetricTest
from nextword_bench.guard.trial_timings import PairedCall, PairTime, Trial, estimate_pair_sd
from nextword_bench.measurement.case_runner import CaseRunner, SegmentedCall
from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.tasks.loader import create_driver

MEMORY_GROWTH_METRIC = "memory_growth_mb"
# Resident memory is read after these numbers of pairs. Growth counts only if it shows in both intervals.
_MEMORY_READING_PAIRS = (1, (1 + LONG_TRIAL_PAIRS) // 2, LONG_TRIAL_PAIRS)
_MAX_CPU_USAGE_RATIO = 1.25  # new / base; background load does not explain more

type _Calls = dict[RevisionName, SegmentedCall[Any]]


class PairedTrial:
    """The workers of one trial, as a context manager that closes them.

    Every method raises `RevisionFailedError` as soon as one revision fails.
    """

    def __init__(self, runs: Sequence[RevisionRun]) -> None:
        """`runs` are called in the given order. There is only one if the other revision has failed."""
        self._runs = {run.revision.name: run for run in runs}
        self._case = runs[0].record.case
        self._workload = runs[0].workload
        self._sample_order = SampleOrder(self._workload)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._close_workers()

    def start_workers(self, for_memory_pass: bool = False) -> None:
        """Start a fresh worker for every revision, after closing the previous ones."""
        self._close_workers()
        for run in self._runs.values():
            run.start_worker(for_memory_pass)

    def can_interleave_steps(self) -> bool:
        """Return whether the revisions report equally many steps, long enough to tolerate cold CPU caches."""
        if self._case.device != "cpu":
            return False
        step_times = self._call_runners(lambda runner: runner.get_first_call_steps_ms())
        return all(
            1 < len(steps_ms) == len(step_times[0]) and statistics.median(steps_ms) >= CACHE_SENSITIVE_MS
            for steps_ms in step_times
        )

    def time_pairs(self, test: MetricTest, stepwise: bool, has_time: Callable[[], bool]) -> Trial:
        """Time as many paired calls as `test` requests. It requests fewer once `has_time()` is False.

        With `stepwise`, the revisions alternate at every step instead of at every call. A single revision's
        calls fill both sides of the pairs.
        """
        is_first_token = test.metric == "ttft_ms"
        new_tokens = 1 if is_first_token else None
        stepwise = stepwise and not is_first_token
        measures_growth = not is_first_token and test.screens_calls and not test.trials
        start_position, required_count = test.next_position, test.required_pair_count
        # A few pairs can underestimate the noise by chance, and so end the trial early.
        previous_pair_sd = estimate_pair_sd(test.trials[-1].pairs) if test.trials else 0
        latencies_ms: list[float] = []  # of the faster revision's whole calls
        pairs: list[PairedCall] = []
        warmups: list[PairTime] = []
        resident_history_mb: list[list[float | None]] = []
        start_s = time.monotonic()

        def needs_another_pair() -> bool:
            if len(pairs) < required_count:
                return True
            pair_s = (time.monotonic() - start_s) / len(pairs)
            pair_sd = max(previous_pair_sd, estimate_pair_sd(pairs))
            return len(pairs) < test.compute_pair_count(pair_s, pair_sd, has_time())

        while needs_another_pair():
            sample = self._sample_order.get_sample(start_position + len(pairs))
            original_item = item = self._workload.get_input(sample)
            if not is_first_token:  # the runner itself gives a single-token call a variant of the prompts
                item = self._replace_seen_prompts(item)
            warmups_ms = self._warm_up(item, new_tokens)
            # A short call is timed directly after a rehearsal, as it would run.
            rehearse = bool(latencies_ms) and statistics.median(latencies_ms) < CACHE_SENSITIVE_MS
            calls = self._interleave_calls(item, new_tokens, stepwise, rehearse)
            latencies_ms.append(min(call.latency_ms for call in calls.values()))
            if len({tuple(call.step_token_counts) for call in calls.values()}) > 1:
                # The revisions' steps differ, as when they accept different draft tokens. One would pay for
                # more context switches, so whole calls are paired from here on.
                stepwise = False
            pairs.append(_build_paired_call(calls, stepwise))
            warmups.append(
                PairTime(
                    *_select_sides({name: warmups_ms[name] + calls[name].rehearsal_ms for name in calls})
                )
            )
            for name, call in calls.items():
                self._runs[name].times_ms.setdefault(test.metric, []).append(_sum_elapsed_ms(call))
                if not is_first_token and item == original_item:
                    self._runs[name].outputs[sample] = call.output
            if measures_growth and len(pairs) in _MEMORY_READING_PAIRS:
                resident_history_mb.append(self._call_runners(lambda runner: runner.measure_resident_mb()))
        self._record_memory_growth(resident_history_mb)
        self._collect_diagnostics()
        self._check_cpu_usage()
        return Trial(pairs, warmups, start_position)

    def score_quality(self, reference: ReferenceClient) -> None:
        """Score every revision on all of the task's text."""
        driver = create_driver(self._case.task)
        for run in self._runs.values():
            with run.abort_on_failure():
                run.scores = driver.score_decoder(run.create_context(reference))

    def measure_memory(self) -> None:
        """Measure every revision's memory. This changes the allocator, so no call can be timed afterwards."""
        item = self._workload.memory_input
        needs_memory_worker = any(self._call_runners(lambda runner: runner.needs_memory_worker()))
        if needs_memory_worker or self._has_seen_input(item):
            self.start_workers(for_memory_pass=needs_memory_worker)
        for run in self._runs.values():
            with run.abort_on_failure():
                run.add_measurements(run.session.runner.measure_memory(item))

    def _call_runners[R](self, function: Callable[[CaseRunner], R]) -> list[R]:
        """Return the result of `function` on every revision's runner."""
        results = []
        for run in self._runs.values():
            with run.abort_on_failure():
                results.append(function(run.session.runner))
        return results

    def _close_workers(self) -> None:
        for run in self._runs.values():
            run.session.close()

    def _has_seen_input(self, item: object) -> bool:
        return any(self._call_runners(lambda runner: runner.has_seen(item)))

    def _replace_seen_prompts(self, item: object) -> object:
        """Return `item`, or a variant if a decoder could answer it from a cache. All have one history."""
        run = next(iter(self._runs.values()))
        with run.abort_on_failure():
            return run.session.runner.replace_seen_prompts(item)

    def _warm_up(self, item: object, new_tokens: int | None) -> dict[RevisionName, float]:
        """Warm up every revision for `item`, and return the time in ms that each one's calls took."""
        latencies_ms = self._call_runners(lambda runner: sum(runner.time_warm_up(item, new_tokens)))
        return dict(zip(self._runs, latencies_ms, strict=True))

    def _record_memory_growth(self, resident_history_mb: Sequence[Sequence[float | None]]) -> None:
        """Record each revision's growth per pair, given all revisions' memory at `_MEMORY_READING_PAIRS`."""
        for index, run in enumerate(self._runs.values()):
            resident_mb = [reading for row in resident_history_mb if (reading := row[index]) is not None]
            if len(resident_mb) < len(_MEMORY_READING_PAIRS):
                continue
            intervals = pairwise(zip(_MEMORY_READING_PAIRS, resident_mb, strict=True))
            slopes = [(end_mb - start_mb) / (end - start) for (start, start_mb), (end, end_mb) in intervals]
            measurements = MeasurementSet()
            measurements.add(MEMORY_GROWTH_METRIC, max(0, min(slopes)))
            run.add_measurements(measurements)

    def _collect_diagnostics(self) -> None:
        for run in self._runs.values():
            with run.abort_on_failure():
                run.session.collect_diagnostics()

    def _check_cpu_usage(self) -> None:
        """Fail a new revision that exceeds --threads by more than the base, which can hide a slowdown."""
        if len(self._runs) < 2:
            return
        base, new = self._runs["base"].session.diagnostics, self._runs["new"].session.diagnostics
        reason = new.describe_excess_cores(self._case.threads)
        if reason and new.cores_used > _MAX_CPU_USAGE_RATIO * base.cores_used:
            with self._runs["new"].abort_on_failure():
                raise WorkerError(reason)

    def _interleave_calls(
        self, item: object, new_tokens: int | None, stepwise: bool, rehearse: bool
    ) -> _Calls:
        """Make one call per revision, resuming them alternately until all have returned.

        The virtual cores of a shared host differ in speed from one moment to the next. So a whole call that
        mostly uses one thread starts on the core that the scheduler has chosen for the other revision's.
        """
        shares_core = self._case.threads == 1 or not self._case.task_spec.generates_tokens

        def time_segment(runner: CaseRunner) -> SegmentedCall[Any] | None:
            core = next((call.core for call in calls.values()), None) if shares_core else None
            # A worker that is suspended at a step treats any request as the signal to resume.
            return runner.time_segments(item, new_tokens, stepwise, rehearse, core)

        calls: _Calls = {}
        elapsed_s = dict.fromkeys(self._runs, 0.0)
        while unfinished_names := [name for name in self._runs if name not in calls]:
            for name in unfinished_names:
                start_s = time.monotonic()
                call = _call_within_timeout(self._runs[name], time_segment, elapsed_s[name])
                elapsed_s[name] += time.monotonic() - start_s
                if call is not None:
                    calls[name] = call
        return calls


def _call_within_timeout[R](run: RevisionRun, function: Callable[[CaseRunner], R], elapsed_s: float) -> R:
    """Apply `function` to the runner. The timeout includes `elapsed_s` from the call's earlier steps."""
    with run.abort_on_failure():
        if elapsed_s < run.timeout:
            with suppress(WorkerTimeoutError):  # its message would state only the remaining time
                return function(run.session.get_proxy(run.timeout - elapsed_s))
        raise WorkerTimeoutError(
            f"timed out: a call took over {run.timeout:g} s; if it is only slow, raise --timeout"
        )


def _sum_elapsed_ms(call: SegmentedCall[Any]) -> float:
    return sum(segment.elapsed_ms for segment in call.segments)


def _select_sides[T](values: dict[RevisionName, T]) -> tuple[T, T]:
    """Return the base's value and the new revision's. A single revision's value is used for both."""
    only_value = next(iter(values.values()))
    return values.get("base", only_value), values.get("new", only_value)


def _build_paired_call(calls: _Calls, keep_segments: bool) -> PairedCall:
    """Arrange the calls as a `PairedCall`. Without `keep_segments`, each call's segments are summed."""
    base, new = (np.array(call.segments, dtype=np.float64) for call in _select_sides(calls))
    if not keep_segments:
        base, new = base.sum(axis=0, keepdims=True), new.sum(axis=0, keepdims=True)
    return np.stack([base, new], axis=-1).reshape(len(base), -1)
