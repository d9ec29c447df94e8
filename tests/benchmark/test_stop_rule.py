"""Tests of the adaptive stop rule, on synthetic latencies and a simulated clock."""

from itertools import cycle, islice

import pytest

from nextword_bench.benchmark.stop_rule import compute_sampling_progress

STABLE_MS = [100, 101]
NOISY_MS = [100, 150]


def count_samples_until_stop(patterns, sample_s, group_count=1):
    """Return when sampling ends if each case repeats one of `patterns`, and a round takes `sample_s`."""
    sample_count, progress = 0, 0
    while progress < 1:
        sample_count += 1
        latencies_by_case = [list(islice(cycle(pattern), sample_count)) for pattern in patterns]
        progress = compute_sampling_progress(
            latencies_by_case, sample_count, sample_count * sample_s, group_count
        )
        assert 0 < progress <= 1
    return sample_count


@pytest.mark.parametrize(
    ("patterns", "sample_s", "expected_count"),
    [
        pytest.param([STABLE_MS, STABLE_MS], 0.01, 12, id="all cases converge"),
        pytest.param([[100] * 9 + [500]], 0.01, 20, id="a stall extends the sampling to a p95"),
        pytest.param([STABLE_MS, NOISY_MS], 0.01, 100, id="one noisy case reaches the sample limit"),
        pytest.param([NOISY_MS], 0.5, 20, id="the time budget ends"),
        pytest.param([NOISY_MS, NOISY_MS], 0.5, 40, id="each case adds to the budget"),
        pytest.param([STABLE_MS], 60, 6, id="slow calls still give an interval"),
    ],
)
def test_sampling_stops_at_expected_count(patterns, sample_s, expected_count):
    assert count_samples_until_stop(patterns, sample_s) == expected_count


@pytest.mark.parametrize(
    ("pattern", "sample_s", "expected_count"), [(STABLE_MS, 60, 42), (NOISY_MS, 0.01, 105)]
)
def test_prompt_groups_get_equal_counts_with_intervals(pattern, sample_s, expected_count):
    assert count_samples_until_stop([pattern], sample_s, group_count=7) == expected_count
