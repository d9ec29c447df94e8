"""Measures one group of cases: each has its own worker, and their calls on the same inputs interleave."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, override

from nextword_bench.benchmark.distributed_scoring import map_across_ranks
from nextword_bench.benchmark.reference import ReferenceClient
from nextword_bench.benchmark.session import WorkerSession, run_interleaved
from nextword_bench.benchmark.stop_rule import compute_sampling_progress
from nextword_bench.config.case import Case
from nextword_bench.config.metrics import ENERGY_METRIC
from nextword_bench.config.suite import Suite
from nextword_bench.decoders.specs import is_custom_decoder
from nextword_bench.errors import WorkerError
from nextword_bench.measurement.case_runner import CaseRunner
from nextword_bench.measurement.first_token import FirstTokenTimer
from nextword_bench.measurement.measurements import MeasurementSet, average_by_sample
from nextword_bench.measurement.statistics import MIN_SAMPLES_FOR_INTERVAL
from nextword_bench.results.schema import CaseRecord
from nextword_bench.tasks.loader import create_driver, create_runner
from nextword_bench.tasks.protocol import RunContext, Workload
from nextword_bench.verification.schema import VerificationResult
from nextword_bench.workers.pool import WorkerPool

_UNTIMED_CALLS = 2  # the first call, and the memory pass
_TYPICAL_SAMPLE_COUNT = 8  # an estimate for the progress bar, until adaptive sampling starts
_TIMING_METRICS = ("latency_ms", "ttft_ms", "step_ms", "tokens", "steps", "step_mb", "warmup_ms")

type SaveCallback = Callable[[CaseRecord, MeasurementSet], None]


@dataclass(frozen=True)
class RunEnvironment:
    """The settings, inputs and workers that all groups of a run share."""

    suite: Suite
    workloads: Mapping[Case, Workload]  # by workload key; those of one comparison group have the same inputs
    pool: WorkerPool
    reference: ReferenceClient


class ActiveCase(WorkerSession[CaseRunner]):
    """The worker session of a case in a group, with its results so far."""

    def __init__(
        self, environment: RunEnvironment, record: CaseRecord, workload: Workload, save_case: SaveCallback
    ) -> None:
        factory = partial(create_runner, record.case)
        super().__init__(environment.pool, factory, record, environment.suite.timeout, workload.memory_input)
        self.is_rerun_baseline = record.status is not None  # it is timed again only to be compared with
        self.measurements = MeasurementSet()
        self.outputs: list[Any] = []  # by sample
        validates_ticks = is_custom_decoder(record.case.decoder) and not record.case.task_spec.forces_tokens
        self.first_token_timer = FirstTokenTimer(validates_ticks)
        self._save_case = save_case

    @property
    def latencies_ms(self) -> list[float]:
        return list(average_by_sample(self.measurements.values, "latency_ms").values())

    @override
    def _store_failure(self, error: Exception) -> None:
        super()._store_failure(error)
        self._save_case(self.record, MeasurementSet())


class CaseGroup:
    """Cases that are loaded together, and sampled in a shuffled, interleaved order."""

    def __init__(
        self,
        environment: RunEnvironment,
        records: Sequence[CaseRecord],
        save_case: SaveCallback,
        report_progress: Callable[[float], None],
    ) -> None:
        """Create the group. The baselines must come first in `records`, so that they are saved first.

        `save_case` is called as each case ends. `report_progress` is called between calls to workers, with
        the completed fraction of the group.
        """
        first_case = records[0].case
        self._environment = environment
        self._suite = environment.suite
        self._workload = environment.workloads[first_case.workload_key]
        self._prompt_group_count = len(self._workload.prompt_groups) or 1
        self._task = first_case.task_spec
        samples_per_group = self._suite.samples or self._task.default_samples  # None if it is adaptive
        self._sample_count = samples_per_group and samples_per_group * self._prompt_group_count
        self._driver = create_driver(first_case.task)
        self._save_case = save_case
        self._report_progress = report_progress
        self._cases = [ActiveCase(environment, record, self._workload, save_case) for record in records]
        self._restart_samples: list[int] = []  # the samples before which workers were replaced
        self._has_stopped_early = False  # for lack of unseen prompts

    def measure_cases(self) -> None:
        """Start every case, sample them all, and then verify and save them one after another."""
        call_count = (self._sample_count or _TYPICAL_SAMPLE_COUNT) + _UNTIMED_CALLS
        for started_count, active_case in enumerate(self._cases, start=1):
            with active_case.record_failure():
                active_case.measurements.extend(active_case.start())
            self._report_sampling_progress(started_count / len(self._cases) / call_count)
        self._collect_samples()
        for active_case in self._running_cases:
            with active_case.record_failure():
                self._finish_case(active_case)
            if not active_case.has_failed:  # outside the block, since a write error must end the run
                self._save_case(active_case.record, active_case.measurements)

    @property
    def _running_cases(self) -> list[ActiveCase]:
        return [active_case for active_case in self._cases if not active_case.has_failed]

    def _collect_samples(self) -> None:
        start_s, shuffler = time.monotonic(), random.Random(self._workload.seed)
        order: list[ActiveCase] = []
        sample, progress = 0, 0.0
        while progress < 1 and not all(active_case.is_rerun_baseline for active_case in self._running_cases):
            if not self._ensure_unseen_prompts(sample):
                return
            order = _shuffle_order(self._running_cases, order, shuffler)
            run_interleaved(order, partial(self._warm_up, sample))
            run_interleaved(order, partial(self._time_sample, sample))
            sample += 1
            progress = self._compute_progress(sample, time.monotonic() - start_s)
            expected_call_count = sample / progress + _UNTIMED_CALLS
            self._report_sampling_progress((sample + 1) / expected_call_count)

    def _ensure_unseen_prompts(self, sample: int) -> bool:
        """Replace the workers that have seen the prompts of `sample`, or return False to end the sampling."""
        stale_cases = []

        def check_prompts(active_case: ActiveCase) -> None:
            if active_case.runner.has_seen(self._workload.get_input(sample)):
                stale_cases.append(active_case)

        run_interleaved(self._cases, check_prompts)
        if not stale_cases:
            return True
        round_count, group_index = divmod(sample, self._prompt_group_count)
        if not self._sample_count and round_count >= MIN_SAMPLES_FOR_INTERVAL and group_index == 0:
            self._has_stopped_early = True
            return False
        self._restart_samples.append(sample)
        run_interleaved(stale_cases, ActiveCase.restart)
        return True

    def _warm_up(self, sample: int, active_case: ActiveCase) -> None:
        for latency_ms in active_case.runner.time_warm_up(self._workload.get_input(sample)):
            active_case.measurements.add("warmup_ms", latency_ms, sample)

    def _time_sample(self, sample: int, active_case: ActiveCase) -> None:
        runner, call_input = active_case.runner, self._workload.get_input(sample)

        def time_single_token() -> float:
            runner.warm_up(call_input, new_tokens=1)
            return runner.time_first_token(call_input)

        output, measurements = runner.time_sample_with_rehearsal(call_input, sample)
        active_case.outputs.append(output)
        active_case.measurements.extend(measurements)
        if self._task.generates_tokens and not self._driver.is_malformed(output):
            active_case.first_token_timer.add_sample(sample, measurements, time_single_token)

    def _compute_progress(self, sample_count: int, elapsed_s: float) -> float:
        """Return the completed fraction of the sampling, which ends at 1."""
        if self._sample_count:
            return sample_count / self._sample_count
        latencies_by_case = [active_case.latencies_ms for active_case in self._running_cases]
        return compute_sampling_progress(latencies_by_case, sample_count, elapsed_s, self._prompt_group_count)

    def _finish_case(self, active_case: ActiveCase) -> None:
        """Run the untimed passes and the verification, store the result in the record, and end the worker."""
        record, measurements = active_case.record, active_case.measurements
        ttft_method = active_case.first_token_timer.apply_method(measurements)
        if not active_case.is_rerun_baseline:
            record.ttft_method = ttft_method
            context = self._create_context(active_case)
            measurements.extend(self._driver.complete_outputs(context, active_case.outputs))
            self._run_untimed_passes(active_case)
            result = self._verify_outputs(active_case, context)
            measurements.extend(result.measurements)
            record.record_verification(result.add_notes(*measurements.notes), measurements.missing)
        active_case.close()

    def _create_context(self, active_case: ActiveCase) -> RunContext:
        case, reference = active_case.record.case, self._environment.reference.proxy
        report_progress = partial(self._report_scoring_progress, active_case)
        return RunContext(
            case=case,
            workload=self._environment.workloads[case.workload_key],
            reference=reference,
            timeout=self._suite.timeout,
            open_worker=active_case.open_worker,
            close_worker=active_case.close,
            report_progress=report_progress,
            map_across_ranks=partial(map_across_ranks, reference, case, report_progress),
        )

    def _run_untimed_passes(self, active_case: ActiveCase) -> None:
        """Measure energy and then memory, whose pass changes the allocator."""
        measurements, memory_input = active_case.measurements, self._workload.memory_input
        active_case.collect_diagnostics()
        measurements.extend(active_case.diagnostics.to_measurements(active_case.record.case.threads))
        if self._task.generates_tokens:
            measurements.extend(active_case.runner.measure_energy(memory_input))
        needs_memory_worker = active_case.runner.needs_memory_worker()
        if needs_memory_worker or active_case.runner.has_seen(memory_input):
            active_case.restart(for_memory_pass=needs_memory_worker)
        measurements.extend(active_case.runner.measure_memory(memory_input))
        if self._task.generates_tokens:
            self._account_for_repeated_prompts(active_case)

    def _account_for_repeated_prompts(self, active_case: ActiveCase) -> None:
        """Note how repeats were avoided. A remote server outlives a worker, so its repeats are dropped."""
        measurements, sample_count = active_case.measurements, len(active_case.outputs)
        measurements.notes.append(self._workload.note)
        has_remote_model = active_case.runner.has_remote_model()
        if has_remote_model:
            measurements.remove(ENERGY_METRIC)
        if self._restart_samples and has_remote_model:
            measurements.remove(*_TIMING_METRICS, from_sample=self._restart_samples[0])
            consequence = f"only {self._restart_samples[0]} of its samples count"
        elif self._restart_samples:
            consequence = f"{sample_count} samples took {len(self._restart_samples) + 1} fresh workers"
        elif self._has_stopped_early:
            consequence = f"sampling ended after {sample_count} samples"
        else:
            return
        measurements.notes.append(
            f"no timed call repeats a prompt, so {consequence} "
            f"(distinct prompts: {self._workload.distinct_input_count})"
        )

    def _verify_outputs(self, active_case: ActiveCase, context: RunContext) -> VerificationResult:
        outputs = active_case.outputs
        reference_outputs = self._find_reference_outputs(context.case)
        try:
            result = self._driver.verify_outputs(context, dict(enumerate(outputs)), reference_outputs)
            active_case.close()
            return self._driver.evaluate_outputs(context, outputs, active_case.measurements, result)
        except WorkerError as error:
            raise WorkerError(f"its output could not be checked: {error}") from None

    def _find_reference_outputs(self, case: Case) -> dict[int, Any]:
        """Return the outputs of the reference decoder of `case` by sample, if it is in this group."""
        outputs: dict[int, Any] = {}
        for active_case in self._cases:
            other_case = active_case.record.case
            if other_case.workload_key == case.workload_key and other_case.decoder == case.reference_decoder:
                outputs.update(enumerate(active_case.outputs))
        return outputs

    def _report_sampling_progress(self, fraction: float) -> None:
        self._report_progress(self._task.sampling_fraction * fraction)

    def _report_scoring_progress(self, active_case: ActiveCase, fraction: float) -> None:
        """Report that `fraction` of a case is scored. Cases are weighted by latency, as scoring time is."""
        weights = [sum(other_case.latencies_ms) for other_case in self._cases]
        index = self._cases.index(active_case)
        scored_fraction = (sum(weights[:index]) + fraction * weights[index]) / sum(weights)
        sampling_fraction = self._task.sampling_fraction
        self._report_progress(sampling_fraction + (1 - sampling_fraction) * scored_fraction)


def _shuffle_order[T](items: Sequence[T], previous_order: Sequence[T], shuffler: random.Random) -> list[T]:
    """Return `items` shuffled. The last of `previous_order` is not first: consecutive calls run faster."""
    order = shuffler.sample(items, len(items))
    if previous_order and order[:1] == [previous_order[-1]]:
        order.append(order.pop(0))
    return order
