"""On simulated noise, the intervals cover the true value about 95% of the time."""

import numpy as np
import pytest

from nextword_bench.measurement import statistics

SIMULATION_COUNT = 1000


def compute_coverage(simulate_estimate, true_value):
    rng = np.random.default_rng(0)
    estimates = [simulate_estimate(rng) for _ in range(SIMULATION_COUNT)]
    return np.mean([estimate.low <= true_value <= estimate.high for estimate in estimates])


def simulate_latencies(rng, count):
    """Return latencies with a median of 100, a heavy tail and occasional stalls."""
    noise = rng.standard_t(2, count) * 0.05
    return 100 * np.exp(np.where(noise > 0, 2 * noise, noise))


@pytest.mark.parametrize("count", [6, 10, 30, 100])
def test_median_coverage(count):
    def simulate_estimate(rng):
        return statistics.estimate_median(simulate_latencies(rng, count))

    assert 0.935 <= compute_coverage(simulate_estimate, 100) <= 0.99


@pytest.mark.parametrize("count", [6, 7, 10, 30])
def test_paired_ratio_coverage_with_drift(count):
    def simulate_estimate(rng):
        drift = np.linspace(1, 1.2, count)
        numerators = 1.3 * drift * simulate_latencies(rng, count)
        return statistics.estimate_paired_ratio(numerators, drift * simulate_latencies(rng, count))

    assert 0.935 <= compute_coverage(simulate_estimate, 1.3) <= 0.99


def test_ratio_of_sums_coverage_with_heterogeneous_blocks():
    def simulate_estimate(rng):
        word_counts = rng.integers(20, 200, 60)
        return statistics.estimate_ratio_of_sums(rng.binomial(word_counts, rng.beta(3, 7, 60)), word_counts)

    assert 0.925 <= compute_coverage(simulate_estimate, 0.3) <= 0.97


@pytest.mark.slow
def test_clustered_median_coverage():
    def simulate_estimate(rng):
        clusters = np.exp(rng.normal(size=(30, 1)) + rng.normal(size=(30, 10)))
        return statistics.estimate_clustered_quantile(clusters, 0.5)

    assert 0.92 <= compute_coverage(simulate_estimate, 1) <= 0.98


def test_five_samples_have_no_interval():
    values = [1.0, 2.0, 3.0, 4.0, 5.0]
    assert statistics.estimate_median(values) == statistics.estimate_mean(values) == statistics.Estimate(3)
    assert statistics.estimate_paired_ratio(values, values) == statistics.Estimate(1)
