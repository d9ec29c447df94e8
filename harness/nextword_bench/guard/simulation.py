"""Guards on synthetic timings, with noise that the estimator does not assume."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nextword_bench.config.metrics import DEFAULT_TIME_THRESHOLD
from nextword_bench.guard.sequential import CaseTest, MetricTest, run_sequential_tests
from nextword_bench.guard.trial_timings import Trial

_CASE_COUNT = 4
_MAX_TRIALS_PER_RUN = 40  # about what the default budget allows
_HEAVY_TAIL_DEGREES_OF_FREEDOM = 3
# The time of a call, and the standard deviation of a pair's log-ratio, like those of distilgpt2 on a CPU.
_CALLS = {"latency_ms": (400.0, 0.04), "ttft_ms": (50.0, 0.12)}


@dataclass(frozen=True)
class NoiseModel:
    """Timing noise. The standard deviations are those of the log-ratio of two processes."""

    process_sd: float = 0.01  # of an offset that lasts for a trial
    has_heavy_tails: bool = False  # if True, all noise follows Student's t distribution
    drift_sd: float = 0  # of each step of a random walk, from one pair of a trial to the next
    mean_wait_fraction: float = 0  # of a call: the scheduler wait that background load causes

    def simulate_trial(self, rng: np.random.Generator, test: MetricTest, factors: Slowdown) -> Trial:
        """Return the next trial of `test`, in which `factors` slows down the new revision."""
        call_ms, pair_sd = _CALLS[test.metric]
        pair_count, start = test.compute_pair_count(2 * call_ms / 1e3, pair_sd), test.next_position
        log_ratios = self._draw_noise(rng, self.process_sd, 1) + self._draw_noise(rng, pair_sd, pair_count)
        log_ratios += self._draw_noise(rng, self.drift_sd, pair_count).cumsum()
        times_ms = np.full((pair_count, 2), call_ms)
        times_ms[:, 1] *= np.exp(log_ratios) * [factors(index, start + index) for index in range(pair_count)]
        waits_ms = times_ms * rng.exponential(self.mean_wait_fraction, times_ms.shape)
        return Trial(list(np.hstack([times_ms + waits_ms, waits_ms])[:, None]), start_position=start)

    def _draw_noise(self, rng: np.random.Generator, sd: float, count: int) -> np.ndarray:
        if not self.has_heavy_tails:
            return rng.normal(0, sd, count)
        variance = _HEAVY_TAIL_DEGREES_OF_FREEDOM / (_HEAVY_TAIL_DEGREES_OF_FREEDOM - 2)
        return np.asarray(sd / variance**0.5 * rng.standard_t(_HEAVY_TAIL_DEGREES_OF_FREEDOM, count))


# Returns new / base for a call, given its index in the trial and the position of its input.
type Slowdown = Callable[[int, int], float]


class SimulationResult(NamedTuple):
    """Counts of simulated runs."""

    alarm_count: int  # in which the slowed test regressed; without a slowdown, any test
    inconclusive_count: int  # in which any test stayed undecided
    pass_count: int  # in which the first case's latency was `ok` or `improved`
    improved_count: int  # in which it was `improved`


def simulate_runs(
    noise: NoiseModel,
    run_count: int,
    slowdown: Slowdown | None = None,
    threshold: float = DEFAULT_TIME_THRESHOLD,
) -> SimulationResult:
    """Simulate guards of four cases, with a fixed seed. `slowdown` applies to the first case's latency."""
    rng = np.random.default_rng(0)
    alarm_count = inconclusive_count = pass_count = improved_count = 0
    for _ in range(run_count):
        verdicts = [test.verdict for test in _simulate_run(rng, noise, slowdown, threshold)]
        alarm_count += "regressed" in (verdicts if slowdown is None else verdicts[:1])
        inconclusive_count += "inconclusive" in verdicts
        pass_count += verdicts[0] in ("ok", "improved")
        improved_count += verdicts[0] == "improved"
    return SimulationResult(alarm_count, inconclusive_count, pass_count, improved_count)


def _simulate_run(
    rng: np.random.Generator, noise: NoiseModel, slowdown: Slowdown | None, threshold: float
) -> list[MetricTest]:
    case_tests = [CaseTest([MetricTest(metric, threshold) for metric in _CALLS]) for _ in range(_CASE_COUNT)]
    tests = [test for case_test in case_tests for test in case_test.metric_tests]
    trial_count = 0

    def run_trial(case_test: CaseTest) -> None:
        nonlocal trial_count
        trial_count += 1
        for test in case_test.undecided_tests:
            factors = slowdown if slowdown is not None and test is tests[0] else lambda *_: 1.0
            test.trials.append(noise.simulate_trial(rng, test, factors))

    run_sequential_tests(case_tests, run_trial, lambda: trial_count < _MAX_TRIALS_PER_RUN)
    return tests
