"""The time ratio of paired trials, on simulated noise."""

import numpy as np
import pytest

from nextword_bench.guard.trial_timings import (
    Trial,
    estimate_geometric_mean,
    estimate_process_sd,
    estimate_ratio,
)
from synthetic_timings import simulate_trial


def simulate_stepwise_trials(rng, is_starved):
    """Return four trials of 10% slower calls. `is_starved` marks segments whose threads shared a core."""
    times_ms = 25 * np.exp(rng.normal(0, 0.03, (4, 4, 16, 2))) * [1, 1.1]
    waits_ms = is_starved * rng.uniform(50, 400, times_ms.shape)
    return [Trial(list(pairs)) for pairs in np.concatenate([times_ms + waits_ms, 1.2 * waits_ms], axis=-1)]


@pytest.mark.parametrize("trial_count", [2, 3, 6])
def test_interval_has_its_nominal_coverage_with_few_trials(trial_count):
    log_ratios = np.random.default_rng(0).normal(0, 0.2, (4000, trial_count)).tolist()
    miss_rate = np.mean([estimate_geometric_mean(row, 0.025).low > 1 for row in log_ratios])
    assert miss_rate == pytest.approx(0.025, abs=0.007)


def test_segments_starved_by_background_load_are_excluded():
    rng = np.random.default_rng(0)
    ratio, _, _ = estimate_ratio(simulate_stepwise_trials(rng, rng.random((4, 4, 16, 1)) < 0.2), 0.001)
    assert 1.04 < ratio.low < 1.1 < ratio.high < 1.17


def test_segment_starved_in_one_revision_is_included():
    is_starved = np.zeros((16, 2))
    is_starved[7, 1] = 1
    ratio, _, _ = estimate_ratio(simulate_stepwise_trials(np.random.default_rng(0), is_starved), 0.001)
    assert ratio.value > 1.4


def test_wait_of_one_revision_counts_as_its_time():
    rng = np.random.default_rng(0)
    ratio, _, _ = estimate_ratio([simulate_trial(rng, 4, 0.7, new_wait=0.6) for _ in range(6)], 0.001)
    assert ratio.value == pytest.approx(0.7 * 1.6, rel=0.03)


def test_process_spread_is_separated_from_pair_noise():
    rng = np.random.default_rng(0)
    trials = [simulate_trial(rng, 4, np.exp(rng.normal(0, 0.05)), noise=0.1) for _ in range(500)]
    assert estimate_process_sd(trials) == pytest.approx((0.05, 0.1), rel=0.12)
