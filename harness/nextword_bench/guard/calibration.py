"""`guard --calibrate`: record this machine's timing noise on unchanged code, and simulate guards with it."""

import itertools
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from nextword_bench.config.suite import Suite
from nextword_bench.errors import UsageError
from nextword_bench.guard.case_comparison import CaseComparison
from nextword_bench.guard.revision import RevisionFailedError
from nextword_bench.guard.sequential import CaseTest, MetricTest, run_sequential_tests
from nextword_bench.guard.session import open_guard_session
from nextword_bench.guard.trial_timings import PairedCall, Trial, estimate_pair_sd
from nextword_bench.report.progress import show_progress
from nextword_bench.workers.pool import WorkerPool

UNCHANGED_RUN_COUNT = 2000
SLOWED_RUN_COUNT = 400  # per slowdown
SLOWDOWNS = (0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0)
MIN_DETECTION_RATE = 0.95  # of runs, for a slowdown to count as detectable

_MIN_RECORDED_TRIALS = 4
_MIN_FINAL_SLOWDOWN = 0.1  # from this one on, the simulation stops at a detection rate of 100%
_SWAPPED_COLUMNS = [1, 0, 3, 2]  # of a `PairedCall`, with base and new exchanged


@dataclass
class NoiseSample:
    """The A/A timings of one case. The dictionaries are keyed by metric, and the lists indexed by trial."""

    thresholds: dict[str, float]
    trials: dict[str, list[Trial]] = field(default_factory=dict)
    pair_durations_s: dict[str, list[float]] = field(default_factory=dict)
    startup_durations_s: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class NoiseRecording:
    """The timing noise of all cases of a suite, and the budget that a guard of the suite has."""

    samples: Sequence[NoiseSample]
    budget_s: float

    @property
    def trial_count(self) -> int:
        """The number of recorded trials per case."""
        return len(self.samples[0].startup_durations_s)


@dataclass(frozen=True)
class CalibrationResult:
    """The outcome of the simulated guards at one injected slowdown."""

    slowdown: float
    run_count: int
    alarm_count: int  # runs in which the slowed case regressed; without a slowdown, any case
    inconclusive_count: int
    median_s: float  # of the timed trials, without planning, memory measurement and verification


def record_noise(suite: Suite, pool: WorkerPool) -> NoiseRecording:
    """Run trials of the working tree against itself for the suite's budget."""
    with open_guard_session(suite, pool, base=None) as session:
        comparisons = session.comparisons
        if not comparisons:
            raise UsageError(f"no case can run here: {session.run.cases[0].note}")
        samples = [
            NoiseSample({test.metric: test.threshold for test in comparison.metric_tests})
            for comparison in comparisons
        ]
        start_s = time.monotonic()
        with show_progress(len(comparisons)) as update_progress:
            for trial_count in itertools.count():
                budget_fraction = (time.monotonic() - start_s) / (session.budget_s or 1e-9)
                completed_fraction = min(trial_count / _MIN_RECORDED_TRIALS, budget_fraction)
                if completed_fraction >= 1:
                    break
                for comparison, sample in zip(comparisons, samples, strict=True):
                    update_progress(comparison.new.record.case, completed_fraction * len(comparisons))
                    _record_trial(comparison, sample)
    return NoiseRecording(samples, session.budget_s)


def _record_trial(comparison: CaseComparison, sample: NoiseSample) -> None:
    """Run one trial of `comparison`, and append its timings to `sample`."""
    try:
        with comparison.create_trial() as trial:
            start_s = time.monotonic()
            trial.start_workers()
            stepwise = comparison.should_interleave_steps(trial)
            sample.startup_durations_s.append(time.monotonic() - start_s)
            for test in comparison.metric_tests:
                recorded_trials = sample.trials.setdefault(test.metric, [])
                # The recorded trials advance the prompts. They are not analyzed, so none is replayed.
                start_s = time.monotonic()
                pairs = trial.time_pairs(replace(test, trials=recorded_trials), stepwise, lambda: True)
                pair_s = (time.monotonic() - start_s) / len(pairs)
                recorded_trials.append(pairs)
                sample.pair_durations_s.setdefault(test.metric, []).append(pair_s)
    except RevisionFailedError:
        record = next(run.record for run in comparison.runs if run.record.status)
        raise UsageError(f"{record.id} {record.status}: {record.note}; fix or remove the case") from None


def simulate_slowdowns(recording: NoiseRecording) -> Iterator[CalibrationResult]:
    """Yield the result without a slowdown, then for increasing `SLOWDOWNS` until one is always detected."""
    yield simulate_guard(recording, 0, UNCHANGED_RUN_COUNT)
    for slowdown in SLOWDOWNS:
        result = simulate_guard(recording, slowdown, SLOWED_RUN_COUNT)
        yield result
        if slowdown >= _MIN_FINAL_SLOWDOWN and result.alarm_count == result.run_count:
            return


def simulate_guard(recording: NoiseRecording, slowdown: float, run_count: int) -> CalibrationResult:
    """Simulate `run_count` guards, in each of which one case's latency increases by the fraction `slowdown`.

    The time to the first token stays unchanged, which is the hardest slowdown to detect.
    """
    generator = random.Random(0)
    alarm_count = inconclusive_count = 0
    durations_s = []
    for run_index in range(run_count):
        case_tests = [_SimulatedCaseTest.from_sample(sample, generator) for sample in recording.samples]
        slowed_case = case_tests[run_index % len(case_tests)]
        slowed_case.latency_factor = 1 + slowdown
        durations_s.append(_run_simulated_tests(case_tests, recording.budget_s))
        observed_cases = [slowed_case] if slowdown else case_tests
        alarm_count += any(case_test.has_regressed for case_test in observed_cases)
        inconclusive_count += any(case_test.undecided_tests for case_test in case_tests)
    median_s = statistics.median(durations_s)
    return CalibrationResult(slowdown, run_count, alarm_count, inconclusive_count, median_s)


def _run_simulated_tests(case_tests: Sequence[_SimulatedCaseTest], budget_s: float) -> float:
    """Run the sequential tests on a simulated clock, and return its final value in seconds."""

    def get_elapsed_s() -> float:
        return sum(case_test.elapsed_s for case_test in case_tests)

    run_sequential_tests(case_tests, _SimulatedCaseTest.run_trial, lambda: get_elapsed_s() < budget_s)
    return get_elapsed_s()


@dataclass
class _SimulatedCaseTest(CaseTest):
    """A case whose trials are resampled from recorded noise, with an injected slowdown."""

    sample: NoiseSample
    generator: random.Random
    latency_factor: float = 1
    elapsed_s: float = 0
    _unused_trials: dict[str, list[Trial]] = field(default_factory=dict)  # by metric

    @classmethod
    def from_sample(cls, sample: NoiseSample, generator: random.Random) -> Self:
        tests = [MetricTest(metric, threshold) for metric, threshold in sample.thresholds.items()]
        return cls(tests, sample, generator)

    @property
    def has_regressed(self) -> bool:
        return any(test.verdict == "regressed" for test in self.metric_tests)

    def run_trial(self) -> None:
        self.elapsed_s += statistics.median(self.sample.startup_durations_s)
        for test in self.undecided_tests:
            pair_s = statistics.median(self.sample.pair_durations_s[test.metric])
            pairs = self._draw_trial(test.metric)
            pair_count = test.compute_pair_count(pair_s, estimate_pair_sd(pairs))
            while len(pairs) < pair_count:
                pairs += self._draw_trial(test.metric)
            factor = self.latency_factor if test.metric == "latency_ms" else 1
            slowed_pairs = [pair * [1, factor, 1, factor] for pair in pairs[:pair_count]]
            test.trials.append(Trial(slowed_pairs, start_position=test.next_position))
            self.elapsed_s += pair_count * pair_s

    def _draw_trial(self, metric: str) -> list[PairedCall]:
        """Draw a recorded trial without replacement, and assign its processes to the revisions at random.

        Whole trials are drawn to preserve their process offsets and their bursts of noise. The pairs are
        shuffled, or an outlier would recur at the same call, like a stall.
        """
        if not self._unused_trials.get(metric):
            trials = self.sample.trials[metric]
            self._unused_trials[metric] = self.generator.sample(trials, len(trials))
        trial = self._unused_trials[metric].pop()
        pairs = self.generator.sample(trial.pairs, len(trial))
        return pairs if self.generator.random() < 0.5 else [pair[:, _SWAPPED_COLUMNS] for pair in pairs]
