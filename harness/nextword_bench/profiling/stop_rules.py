"""Stop rules of `profile`: short calls are repeated many times, and long calls only where necessary."""

from nextword_bench.measurement.statistics import MIN_SAMPLES_FOR_INTERVAL
from nextword_bench.profiling.cost_statistics import MIN_ROUNDS
from nextword_bench.profiling.schema import PhaseBreakdown

PAIR_BUDGET_S = 15  # per case, while the check of the phase sum is inconclusive

_INTERVAL_BUDGET_S = 30  # for the pairs that a confidence interval needs
_OPTIONAL_BUDGET_S = 3  # for calls that only reduce the noise
_MIN_PAIRS = 2  # one in either order
_TARGET_PAIRS = 12
_MAX_PAIRS = 100


def needs_another_pair(breakdown: PhaseBreakdown, elapsed_s: float, is_compared: bool) -> bool:
    """Return whether to time another pair of an instrumented and an uninstrumented call.

    A confidence interval is required only to tell decoders apart (`is_compared`), or to explain why the
    phases do not sum to the latency.
    """
    pair_count = len(breakdown.latency_samples_ms)
    has_phases = bool(breakdown.phases_ms)
    if pair_count < _MIN_PAIRS:
        return True
    if pair_count < MIN_SAMPLES_FOR_INTERVAL:
        exceeds_tolerance = has_phases and not breakdown.is_within_tolerance
        return is_compared or exceeds_tolerance or elapsed_s < _INTERVAL_BUDGET_S
    if pair_count < _TARGET_PAIRS and elapsed_s < _OPTIONAL_BUDGET_S:
        return True
    return (
        has_phases and not breakdown.is_conclusive and elapsed_s < PAIR_BUDGET_S and pair_count < _MAX_PAIRS
    )


def needs_another_round(round_count: int, elapsed_s: float, is_compared: bool) -> bool:
    """Return whether to make one more call under every profiler. Comparing decoders takes `MIN_ROUNDS`."""
    return round_count < MIN_ROUNDS and (is_compared or elapsed_s < _OPTIONAL_BUDGET_S)
