"""Sequential tests that decide from paired timings whether a case became slower.

A trial is a series of paired calls by one fresh process per revision. This module measures nothing, so the
guard and its simulation share it.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nextword_bench.guard.suspects import Suspect, find_suspects
from nextword_bench.guard.trial_timings import Trial, estimate_ratio, should_subtract_waits
from nextword_bench.measurement.statistics import PROCESS_SD, Estimate
from nextword_bench.results.verdicts import Verdict, VerdictKind, classify_time_ratio

FALSE_ALARM_RATE = 0.01  # per guard run, divided among the tests and their interim analyses
MIN_TRIALS = 3
MAX_TRIALS_PAST_BUDGET = 8  # a case that looks regressed gets up to this many trials, regardless of the time
LONG_TRIAL_PAIRS = 11  # with its first call, a process of the first trial makes 12 calls
# A call or step this short fits in the CPU caches, which the other revision would evict in between.
CACHE_SENSITIVE_MS = 10

# An estimate within the threshold cannot raise a false alarm, so it gets an ordinary 95% interval.
_PASSING_TAIL_PROBABILITY = 0.025
_SUSPECT_RATE_FRACTION = 0.2  # of a test's false-alarm rate; the typical call has the remainder
_SPENDING_HALF_LIFE = 4  # this many analyses, or suspects, spend half of their false-alarm rate
_MIN_PAIRS_PER_TRIAL = {"latency_ms": 3, "ttft_ms": 10}
# A trial gets more pairs until it lasts `_MIN_TRIAL_S`, and then until its standard error is this fraction of
# the threshold. A call whose weights barely fit in a shared CPU cache can vary by 20% from pair to pair.
_TARGET_ERROR_FRACTION = 0.5
_MIN_TRIAL_S = 1.0
_MAX_TRIAL_S = 4.0
_OVER_BUDGET_TRIAL_S = 0.2  # once the budget has run out
_MAX_PAIRS_PER_TRIAL = 100


@dataclass
class MetricTest:
    """The sequential test of one time metric of one case: of its typical call, and of any suspects.

    Without `screens_calls`, it tests only the typical call, and its first trial is as short as the others.
    """

    metric: str
    threshold: float
    trials: list[Trial] = field(default_factory=list)
    screens_calls: bool = True
    ratio: Estimate | None = None  # new / base, for the typical call
    base_ms: float = 0
    new_ms: float = 0
    typical_verdict: VerdictKind = "inconclusive"
    suspects: list[Suspect] = field(default_factory=list)

    @property
    def verdict(self) -> VerdictKind:
        if self.confirmed_suspect is not None:
            return "regressed"
        if self._pending_suspects and self.typical_verdict != "regressed":
            return "inconclusive"
        return self.typical_verdict

    @property
    def confirmed_suspect(self) -> Suspect | None:
        return next((suspect for suspect in self.suspects if suspect.verdict == "regressed"), None)

    @property
    def is_decided(self) -> bool:
        if self.confirmed_suspect is not None:
            return self.ratio is not None
        return self.typical_verdict != "inconclusive" and not self._pending_suspects

    @property
    def looks_regressed(self) -> bool:
        is_slower = self.ratio is not None and self.ratio.value > 1 + self.threshold
        return is_slower or bool(self._pending_suspects)

    @property
    def next_position(self) -> int:
        """The position of the next trial's first input: that of a replay, or else the first unused one."""
        if suspects := self._replayed_suspects:
            return suspects[0].source.start_position
        return self._count_positions(self.trials)

    @property
    def required_pair_count(self) -> int:
        """The number of pairs that the next trial needs however long they take."""
        if self.screens_calls and not self.trials:
            return LONG_TRIAL_PAIRS
        replay_counts = [suspect.pair_count for suspect in self._replayed_suspects]
        return max([_MIN_PAIRS_PER_TRIAL[self.metric], *replay_counts])

    def compute_pair_count(self, pair_s: float, pair_sd: float, has_time: bool = True) -> int:
        """Return the number of pairs for the next trial.

        One pair takes `pair_s` seconds, and its log-ratio has the standard deviation `pair_sd`.
        `has_time` is False once the budget has run out.
        """
        target_error = max(PROCESS_SD, _TARGET_ERROR_FRACTION * self.threshold)
        duration_s = min(_MAX_TRIAL_S, max(_MIN_TRIAL_S, pair_s * (pair_sd / target_error) ** 2))
        if not has_time:
            duration_s = _OVER_BUDGET_TRIAL_S
        count = min(_MAX_PAIRS_PER_TRIAL, math.ceil(duration_s / pair_s))
        return max(self.required_pair_count, count)

    def update_verdict(self, false_alarm_rate: float) -> None:
        """Run an interim analysis. Call this once after each trial, with this test's `false_alarm_rate`."""
        if self.screens_calls:
            self._update_suspects(_SUSPECT_RATE_FRACTION * false_alarm_rate)
            false_alarm_rate *= 1 - _SUSPECT_RATE_FRACTION
        if len(self.trials) < MIN_TRIALS or self.typical_verdict == "regressed":
            return
        self.ratio, self.base_ms, self.new_ms = estimate_ratio(self.trials, _PASSING_TAIL_PROBABILITY)
        if self.ratio.value > 1 + self.threshold:
            tail_probability = false_alarm_rate * _compute_rate_fraction(len(self.trials) - MIN_TRIALS)
            self.ratio, _, _ = estimate_ratio(self.trials, tail_probability)
        self.typical_verdict = classify_time_ratio(self.ratio, self.threshold)

    def build_verdict(self, case_id: str, elapsed_s: float) -> Verdict:
        """Return the final verdict. `elapsed_s` is the time that the case's trials took.

        If a suspect decides the verdict, the times and the ratio are the suspect's.
        """
        assert self.ratio is not None
        ratio, base_ms, note = self.ratio, self.base_ms, ""
        suspect = self.confirmed_suspect
        if suspect is None and self.verdict == "inconclusive":
            suspect = next(iter(self._pending_suspects), None)
        if suspect is not None:
            ratio = suspect.ratio or Estimate(math.exp(suspect.source_time.log_ratio))
            base_ms = statistics.fmean(time.base_ms for time in [suspect.source_time, *suspect.replay_times])
            base_ms /= len(suspect.source) if suspect.pair_index is None else 1
            note = self._describe_suspect(suspect, self.ratio.value)
        elif self.verdict == "inconclusive" and ratio.high:
            note = self._describe_sensitivity(ratio.value, ratio.high, elapsed_s)
        return Verdict(
            case=case_id,
            metric=self.metric,
            base=base_ms,
            new=base_ms * ratio.value,
            ratio=ratio.value,
            low=ratio.low,
            high=ratio.high,
            verdict=self.verdict,
            note=note,
            call_count=sum(map(len, self.trials)),
            trial_count=len(self.trials),
        )

    @property
    def _pending_suspects(self) -> list[Suspect]:
        return [suspect for suspect in self.suspects if suspect.verdict == "inconclusive"]

    @property
    def _replayed_suspects(self) -> list[Suspect]:
        """The suspects that the next trial replays: the pending ones of one trial.

        One confirmed suspect decides the test. So once some have recurred, the shortest replay comes first.
        """
        pending = self._pending_suspects
        suspects = [suspect for suspect in pending if suspect.source is pending[0].source]
        if recurred := [suspect for suspect in suspects if suspect.has_recurred]:
            return [min(recurred, key=lambda suspect: suspect.pair_count)]
        return suspects

    @staticmethod
    def _count_positions(trials: Sequence[Trial]) -> int:
        return max((trial.start_position + len(trial) for trial in trials), default=0)

    def _update_suspects(self, false_alarm_rate: float) -> None:
        """Add the last trial to the suspects that it replays, or screen it if its inputs are new."""
        *earlier_trials, trial = self.trials
        if trial.start_position >= self._count_positions(earlier_trials):
            self.suspects += find_suspects(trial, self.trials, self.threshold)
            return
        for index, suspect in enumerate(self.suspects):
            if suspect.verdict == "inconclusive" and suspect.is_replayed_by(trial):
                suspect.add_replay(trial, should_subtract_waits(self.trials))
                # The first replay gives no interval, and so spends nothing.
                analysis_fraction = _compute_rate_fraction(max(0, len(suspect.replay_times) - 2))
                suspect.update_verdict(false_alarm_rate * _compute_rate_fraction(index) * analysis_fraction)

    def _describe_suspect(self, suspect: Suspect, typical_ratio: float) -> str:
        subject = f"the mean of {len(suspect.source)} consecutive calls"
        if suspect.pair_index is not None:
            subject = f"timed call {suspect.pair_index + 1} of a process (a stall or a slow input)"
        note = f"this is {subject}, with warm-ups; the typical call's ratio is {typical_ratio:.2f}"
        return note if suspect.verdict == "regressed" else f"{note}; more --budget would decide it"

    def _describe_sensitivity(self, ratio: float, upper_bound: float, elapsed_s: float) -> str:
        """State the detectable slowdown, and the budget that would narrow the interval to a decision."""
        half_width = math.log(upper_bound / ratio)
        if ratio > 1 + self.threshold:
            required_half_width = math.log(ratio)
        else:
            required_half_width = math.log((1 + 2 * self.threshold) / ratio)
        extra_s = elapsed_s * ((half_width / max(required_half_width, 1e-3)) ** 2 - 1)
        return (
            f"it could have detected a slowdown of {max(self.threshold, math.expm1(half_width)):.0%}; "
            f"about {10 * math.ceil(extra_s / 10):,} s more of --budget would decide it"
        )


@dataclass
class CaseTest:
    """The sequential tests of one case, which share their trials' processes."""

    metric_tests: list[MetricTest]

    @property
    def undecided_tests(self) -> list[MetricTest]:
        return [test for test in self.metric_tests if not test.is_decided]


def run_sequential_tests[C: CaseTest](
    case_tests: Sequence[C],
    run_trial: Callable[[C], None],
    has_time: Callable[[], bool],
    false_alarm_rate: float = FALSE_ALARM_RATE,
) -> None:
    """Run trials of the undecided cases round-robin, until all are decided or `has_time` returns False.

    Regardless of the time, every case gets `MIN_TRIALS`, and one that looks regressed gets up to
    `MAX_TRIALS_PAST_BUDGET`. `run_trial` must append a trial to every undecided test of its case, or clear
    the case's tests. `false_alarm_rate` is that of all tests together.
    """
    test_count = sum(len(case_test.metric_tests) for case_test in case_tests)

    def needs_trial(test: MetricTest) -> bool:
        required_count = MAX_TRIALS_PAST_BUDGET if test.looks_regressed else MIN_TRIALS
        return len(test.trials) < required_count or has_time()

    has_run_trial = True
    while has_run_trial:
        has_run_trial = False
        for case_test in case_tests:
            if any(map(needs_trial, case_test.undecided_tests)):
                has_run_trial = True
                run_trial(case_test)
                for test in case_test.undecided_tests:
                    test.update_verdict(false_alarm_rate / test_count)


def _compute_rate_fraction(index: int) -> float:
    """Return the fraction of a false-alarm rate for the analysis or suspect `index`. They sum to 1."""
    return _SPENDING_HALF_LIFE / ((index + _SPENDING_HALF_LIFE) * (index + _SPENDING_HALF_LIFE + 1))
