"""The adaptive rule that ends a group's sampling when `--samples` is not given."""

import math
from collections.abc import Sequence

from nextword_bench.measurement.statistics import MIN_SAMPLES_FOR_INTERVAL, estimate_median
from nextword_bench.tasks.protocol import MIN_SAMPLES_FOR_P95

MAX_ADAPTIVE_SAMPLES = 100
_BUDGET_PER_CASE_S = 10
_MAX_RELATIVE_WIDTH = 0.04  # a confidence interval this narrow, relative to its median, needs no more samples
_MIN_SAMPLES_TO_CONVERGE = 12  # fewer samples can give a narrow interval by chance, or miss a periodic stall
_STALL_FACTOR = 2  # after a call this many times the median, sampling continues until there is a p95


def compute_sampling_progress(
    latencies_by_case: Sequence[Sequence[float]], sample_count: int, elapsed_s: float, group_count: int = 1
) -> float:
    """Return the completed fraction of the sampling, which ends at 1.

    It ends when every case's median latency has converged, or when the time budget or the sample limit is
    reached and there are sufficient samples for an interval. Each of `group_count` prompt groups needs those
    samples, and the last cycle through the groups is completed.
    """
    round_count = max(math.ceil(sample_count / group_count), MIN_SAMPLES_FOR_INTERVAL)
    max_progress = sample_count / (round_count * group_count)
    if sample_count >= _MIN_SAMPLES_TO_CONVERGE and all(map(_has_converged, latencies_by_case)):
        return max_progress
    budget_s = _BUDGET_PER_CASE_S * max(1, len(latencies_by_case))
    budget_fraction = max(elapsed_s / budget_s, sample_count / MAX_ADAPTIVE_SAMPLES)
    return min(budget_fraction, max_progress)


def _has_converged(latencies: Sequence[float]) -> bool:
    median = estimate_median(latencies)
    if len(latencies) < MIN_SAMPLES_FOR_P95 and max(latencies) > _STALL_FACTOR * median.value:
        return False
    return median.compute_relative_width() <= _MAX_RELATIVE_WIDTH
