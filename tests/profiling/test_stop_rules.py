"""The check of the phase sum, and the stop rules that depend on it."""

from itertools import count

import pytest

from nextword_bench.profiling.runner import CallPair, compute_phase_breakdown
from nextword_bench.profiling.stop_rules import needs_another_pair, needs_another_round


@pytest.mark.parametrize(
    ("python_ms", "expected_gap", "is_within_tolerance"), [(5, 0.03, True), (8, 0.06, False)]
)
def test_phase_sum_check_ignores_outlier(python_ms, expected_gap, is_within_tolerance):
    typical_pair = CallPair({"prefill": 20, "forward": 78, "python": python_ms}, 100.0)
    breakdown = compute_phase_breakdown([typical_pair] * 11 + [CallPair({"prefill": 900}, 100.0)])
    assert breakdown.gap == pytest.approx(expected_gap)
    assert (breakdown.is_within_tolerance, breakdown.is_conclusive) == (is_within_tolerance, True)


def test_call_without_forward_pass_has_no_phases():
    assert compute_phase_breakdown([CallPair({"python": 100}, 100.0)] * 6).phases_ms == {}


@pytest.mark.parametrize(
    ("call_s", "gaps", "is_compared", "expected_pairs", "expected_rounds"),
    [
        (0.01, [0.01], False, 12, 5),
        (0.01, [0, 0.1], False, 100, 5),
        (1, [0.01], False, 6, 2),
        (1, [0, 0.1], False, 8, 2),
        (10, [0.01], False, 2, 1),
        (10, [0.1], False, 6, 1),
        (10, [0.01], True, 6, 5),
    ],
)
def test_long_call_is_repeated_only_for_comparison_or_gap(
    call_s, gaps, is_compared, expected_pairs, expected_rounds
):
    def is_last_pair(pair_count):
        pairs = [CallPair({"prefill": 1 + gaps[index % len(gaps)]}, 1.0) for index in range(pair_count)]
        return not needs_another_pair(compute_phase_breakdown(pairs), 2 * call_s * pair_count, is_compared)

    def is_last_round(round_count):
        return not needs_another_round(round_count, 2 * call_s * round_count, is_compared)

    assert next(filter(is_last_pair, count(1))) == expected_pairs
    assert next(filter(is_last_round, count(1))) == expected_rounds
