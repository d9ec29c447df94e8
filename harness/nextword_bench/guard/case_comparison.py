"""The comparison of one case between two revisions, from its trials to its verdicts."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nextword_bench.benchmark.reference import ReferenceClient
from nextword_bench.config.metrics import DEFAULT_TIME_THRESHOLD, PROCESS_MEMORY_METRICS, TIME_METRICS
from nextword_bench.config.thresholds import RegressionLimits
from nextword_bench.decoders.specs import get_decoder_spec
from nextword_bench.errors import CALL_ERRORS, WorkerError
from nextword_bench.guard.paired_trial import MEMORY_GROWTH_METRIC, PairedTrial
from nextword_bench.guard.revision import RevisionFailedError, RevisionRun
from nextword_bench.guard.sample_order import SampleOrder
from nextword_bench.guard.sequential import LONG_TRIAL_PAIRS, MIN_TRIALS, CaseTest, MetricTest
from nextword_bench.guard.trial_timings import compute_interquartile_mean, list_log_ratios
from nextword_bench.results.verdicts import (
    Verdict,
    check_budgets,
    check_verified,
    compare_metrics,
    compare_statuses,
)
from nextword_bench.tasks.loader import create_driver

_MAX_VERIFIED_SAMPLES = 12
_EXTREME_SAMPLE_COUNT = 2  # the first samples of a `SampleOrder`: the longest prompt and the shortest
_RESIDENT_MEMORY_METRICS = (*PROCESS_MEMORY_METRICS, "post_prefill_memory_mb")
_MEMORY_PASS_METRICS = (*_RESIDENT_MEMORY_METRICS, "forward_calls", "draft_forward_calls", "tokens_fed")


@dataclass
class CaseComparison(CaseTest):
    """One case on the base and on the new revision.

    Call `run_trial` until the tests are decided, then `verify_outputs`, then `compute_verdicts`.
    """

    base: RevisionRun
    new: RevisionRun
    limits: RegressionLimits
    reference: ReferenceClient  # runs the working tree's reference decoder
    elapsed_s: float = 0
    trial_count: int = 0
    _is_base_first: bool = field(default_factory=lambda: random.random() < 0.5)

    @property
    def case_id(self) -> str:
        return self.new.record.id

    @property
    def runs(self) -> tuple[RevisionRun, RevisionRun]:
        return self.base, self.new

    def run_trial(self, has_time: Callable[[], bool]) -> None:
        """Add a trial to every undecided test, or clear the tests if a revision fails."""
        start_s = time.monotonic()
        self.trial_count += 1
        if any(run.record.status for run in self.runs):  # the decoder's file could not be imported
            self._run_remaining_revision()
            return
        try:
            self._run_paired_trial(has_time)
            if self.trial_count == MIN_TRIALS:
                self._confirm_memory()
        except RevisionFailedError:
            self._run_remaining_revision()
        self.elapsed_s += time.monotonic() - start_s

    def estimate_latency_ratio(self) -> float:
        """Return new / base from one short trial, which changes no test. Raise `RevisionFailedError`."""
        with self.create_trial() as trial:
            trial.start_workers()
            test = MetricTest("latency_ms", DEFAULT_TIME_THRESHOLD, screens_calls=False)
            timings = trial.time_pairs(test, self.should_interleave_steps(trial), lambda: True)
        (log_ratios,) = list_log_ratios([timings])
        return math.exp(compute_interquartile_mean(log_ratios))

    def create_trial(self) -> PairedTrial:
        """Return a trial of the revisions that have not failed, in the reverse of the previous order."""
        self._is_base_first = not self._is_base_first
        ordered_runs = self.runs if self._is_base_first else reversed(self.runs)
        return PairedTrial([run for run in ordered_runs if run.record.status is None])

    def should_interleave_steps(self, trial: PairedTrial) -> bool:
        """Return False if the case has an absolute time budget, since interleaved steps inflate the times."""
        bounded_metrics = {*self.limits.at_most, *self.limits.at_least}
        return bounded_metrics.isdisjoint(TIME_METRICS) and trial.can_interleave_steps()

    def verify_outputs(self) -> None:
        """Verify both revisions' outputs against the reference decoder, and set their records' status."""
        if self.new.record.status is None:
            self._verify_run(self.new)
        if self.base.record.status is None:
            if self.new.record.revision in ("", self.base.record.revision):
                # The probes on the base would add nothing to those that the same outputs have just passed.
                is_equivalent = (
                    self.new.record.status == "ok"
                    and self.new.record.case.min_agreement == 1
                    and not self._find_differing_samples()
                )
                self._verify_run(self.base, skip_probes=is_equivalent)
            else:
                self.base.record.status = "ok"  # it ran another model, to which the reference does not apply

    def compute_verdicts(self) -> Iterator[Verdict]:
        """Yield the verdicts on the case's status, times, other metrics and absolute budgets."""
        record = self.new.record
        new_values = self.new.derive_metric_values()
        status_verdict = self._compare_statuses()
        if status_verdict is not None:
            yield status_verdict
        elif record.is_comparable:
            for test in self.metric_tests:
                yield self._build_time_verdict(test)
            base_values = self.base.derive_metric_values()
            compared_values = dict(new_values)
            if "agreement" not in base_values:  # the base's output was not verified
                compared_values.pop("agreement", None)
            for verdict in compare_metrics(self.case_id, base_values, compared_values, self.limits):
                self._add_evidence_counts(verdict)
                yield verdict
        if record.is_comparable:
            yield from check_verified(record)
            yield from check_budgets(self.case_id, new_values, self.limits, record.missing)

    def _run_paired_trial(self, has_time: Callable[[], bool]) -> None:
        with self.create_trial() as trial:
            trial.start_workers()
            stepwise = self.should_interleave_steps(trial)
            for test in self.undecided_tests:
                test.trials.append(trial.time_pairs(test, stepwise, has_time))
            if self.trial_count == 1:
                trial.score_quality(self.reference)
            elif self.trial_count == MIN_TRIALS:  # the first trial has filled any cache of compiled code
                trial.measure_memory()

    def _confirm_memory(self) -> None:
        """Measure any changed memory again in fresh processes. A change counts only if the minima show it."""
        verdicts = compare_metrics(self.case_id, self.base.min_values, self.new.min_values, self.limits)
        changed_metrics = {verdict.metric for verdict in verdicts if verdict.verdict != "ok"}
        if MEMORY_GROWTH_METRIC in changed_metrics:
            with self.create_trial() as trial:
                trial.start_workers()
                trial.time_pairs(
                    MetricTest("latency_ms", DEFAULT_TIME_THRESHOLD), stepwise=False, has_time=lambda: False
                )
        if not changed_metrics.isdisjoint(_RESIDENT_MEMORY_METRICS):
            with self.create_trial() as trial:
                trial.start_workers()
                trial.measure_memory()

    def _build_time_verdict(self, test: MetricTest) -> Verdict:
        verdict = test.build_verdict(self.case_id, self.elapsed_s)
        order = SampleOrder(self.new.workload)
        positions = {trial.start_position + index for trial in test.trials for index in range(len(trial))}
        verdict.prompt_count = order.count_prompts(set(map(order.get_sample, positions)))
        return verdict

    def _add_evidence_counts(self, verdict: Verdict) -> None:
        """Record the prompts and the calls behind `verdict`, unless it is on the model or a scored text."""
        order = SampleOrder(self.new.workload)
        if verdict.metric == "agreement":
            samples = self._select_samples_to_verify(self.new)
        elif verdict.metric == MEMORY_GROWTH_METRIC:
            samples = list(map(order.get_sample, range(LONG_TRIAL_PAIRS)))
        elif verdict.metric in _MEMORY_PASS_METRICS:
            samples = [order.get_sample(0)]  # it has as many prompts as the input of the memory pass
        else:
            return
        verdict.prompt_count, verdict.call_count = order.count_prompts(set(samples)), len(samples)

    def _run_remaining_revision(self) -> None:
        """Cancel the tests after a failure, and find out whether the other revision works."""
        tests, self.metric_tests = self.metric_tests, []
        if all(run.record.status for run in self.runs):
            return
        needs_long_trial = MEMORY_GROWTH_METRIC in self.limits.at_most
        with suppress(RevisionFailedError), self.create_trial() as trial:
            trial.start_workers()
            for test in tests:
                fresh_test = MetricTest(test.metric, test.threshold, screens_calls=needs_long_trial)
                trial.time_pairs(fresh_test, stepwise=False, has_time=lambda: False)
            trial.score_quality(self.reference)
            trial.measure_memory()

    def _verify_run(self, run: RevisionRun, skip_probes: bool = False) -> None:
        outputs = {sample: run.outputs[sample] for sample in self._select_samples_to_verify(run)}
        driver = create_driver(run.record.case.task)
        context = run.create_context(self.reference)
        if skip_probes:  # the agreement of the timed outputs is still measured
            context = replace(context, case=context.case.model_copy(update={"min_agreement": 0}))
        try:
            result = driver.verify_outputs(context, outputs, {})
        except CALL_ERRORS as error:
            run.record.record_failure(WorkerError(f"its output could not be checked: {error}"))
            return
        run.record.status = result.status
        run.record.note = run.revision.strip_checkout_path(result.note)
        run.add_measurements(result.measurements)

    def _select_samples_to_verify(self, run: RevisionRun) -> list[int]:
        """Return the extremes, and samples on which the revisions differ, or any for an inexact decoder."""
        samples = list(run.outputs)
        if run.record.case.min_agreement == 1:
            differing_samples = [sample for sample in self._find_differing_samples() if sample in run.outputs]
            samples = list(dict.fromkeys([*samples[:_EXTREME_SAMPLE_COUNT], *differing_samples]))
        return samples[:_MAX_VERIFIED_SAMPLES]

    def _find_differing_samples(self) -> list[int]:
        """Return the samples for which the revisions' outputs differ, or only one revision has an output."""
        summarize_output = create_driver(self.new.record.case.task).summarize_output
        base, new = (
            {sample: summarize_output(output) for sample, output in run.outputs.items()} for run in self.runs
        )
        return [sample for sample in base | new if base.get(sample) != new.get(sample)]

    def _compare_statuses(self) -> Verdict | None:
        """Return the verdict on the case's status, or None if both revisions worked or were skipped."""
        base, new = self.base.record, self.new.record
        verdict = compare_statuses(base, new)
        # A reference from this package, or from other libraries, can change together with the output.
        is_first_party_reference = get_decoder_spec(new.case.reference_decoder).is_plain_loop
        may_reference_differ = (
            is_first_party_reference or self.base.revision.pool is not self.new.revision.pool
        )
        if verdict is not None and (base.status, new.status) == ("mismatch", "ok") and may_reference_differ:
            verdict.verdict = "inconclusive"
            verdict.note = f"the output has changed, and the reference's with it: {base.note}"
        return verdict
