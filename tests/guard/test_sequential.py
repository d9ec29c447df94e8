"""The guard's sequential tests, on simulated noise."""

import numpy as np
import pytest

from nextword_bench.guard.sequential import (
    MAX_TRIALS_PAST_BUDGET,
    MIN_TRIALS,
    CaseTest,
    MetricTest,
    run_sequential_tests,
)
from nextword_bench.guard.simulation import NoiseModel, simulate_runs
from nextword_bench.guard.trial_timings import Trial
from synthetic_timings import simulate_trial

DEFAULT_NOISE = NoiseModel()
NORMAL_SEGMENT = [110, 110, 10, 10]  # the times of the base and the new revision, then their waits, in ms


def run_test(slowdown, has_time=True, noise=DEFAULT_NOISE, seed=0):
    """Return a finished test of one case's latency, under `slowdown`."""
    rng, test = np.random.default_rng(seed), MetricTest("latency_ms", 0.05)

    def run_trial(_):
        test.trials.append(noise.simulate_trial(rng, test, slowdown))

    run_sequential_tests([CaseTest([test])], run_trial, lambda: has_time and len(test.trials) < 20)
    return test


@pytest.mark.parametrize(
    "noise",
    [
        NoiseModel(process_sd=0.01, mean_wait_fraction=0.15),
        NoiseModel(process_sd=0.03, has_heavy_tails=True, drift_sd=0.01),
        NoiseModel(process_sd=0.05),
    ],
)
def test_false_alarm_rate_is_at_most_1_percent(noise):
    assert simulate_runs(noise, 100).alarm_count <= 1


@pytest.mark.parametrize(
    ("slowdown", "threshold", "min_alarm_count"),
    [
        pytest.param(lambda *_: 1.1, 0.05, 20, id="10%"),
        pytest.param(lambda *_: 1.05, 0.03, 16, id="5% under a threshold of 3%"),
    ],
)
def test_even_slowdown_is_detected(slowdown, threshold, min_alarm_count):
    assert simulate_runs(NoiseModel(), 20, slowdown, threshold).alarm_count >= min_alarm_count


def test_twice_the_threshold_rarely_passes_despite_repeated_analyses():
    assert simulate_runs(NoiseModel(process_sd=0.05), 60, lambda *_: 1.1).pass_count <= 3


@pytest.mark.parametrize(
    ("slowdown", "expected_ratio", "expected_note"),
    [
        pytest.param(lambda index, _: 5 if index % 10 == 8 else 1, 5, "timed call 9 ", id="periodic stall"),
        pytest.param(lambda _, position: 1.3 if position == 0 else 1, 1.3, "timed call 1 ", id="one input"),
        pytest.param(lambda _, position: 3 if position == 15 else 1, 3, "timed call 2 ", id="a later input"),
    ],
)
def test_slow_call_regresses_although_typical_call_does_not(slowdown, expected_ratio, expected_note):
    test = run_test(slowdown, has_time=False)
    verdict = test.build_verdict("case", 10)
    assert (verdict.verdict, test.typical_verdict) == ("regressed", "ok")
    assert verdict.ratio == pytest.approx(expected_ratio, rel=0.06)
    assert verdict.low > 1
    assert expected_note in verdict.note


def test_only_shortest_recurring_suspect_is_replayed_again():
    test = run_test(lambda _, position: 5 if position in (0, 9) else 1, has_time=False)
    assert test.confirmed_suspect.pair_index == 0
    assert list(map(len, test.trials))[:4] == [11, 11, 3, 3]


def test_stalls_at_varying_calls_regress_the_total():
    stalled_indices = iter([2, 7, 4, 9, 5, 8, 3, 6])
    stalled_index = None

    def stall_one_call(index, _):
        nonlocal stalled_index
        stalled_index = next(stalled_indices) if index == 0 else stalled_index
        return 5 if index == stalled_index else 1

    verdict = run_test(stall_one_call, has_time=False).build_verdict("case", 10)
    assert verdict.verdict == "regressed"
    assert verdict.ratio == pytest.approx(15 / 11, rel=0.05)
    assert "the mean of 11 consecutive calls" in verdict.note


def run_test_on_segments(make_segments):
    """Return a finished test. `make_segments(trial_index, pair_index)` gives a call, or None if normal."""
    test = MetricTest("latency_ms", 0.05)

    def run_trial(_):
        pairs = [
            np.array(make_segments(len(test.trials), index) or [NORMAL_SEGMENT] * 4)
            for index in range(test.required_pair_count)
        ]
        test.trials.append(Trial(pairs, start_position=test.next_position))

    run_sequential_tests([CaseTest([test])], run_trial, lambda: False)
    return test


@pytest.mark.parametrize("stalled_step_count", [1, 4])
def test_stall_in_starved_steps_regresses(stalled_step_count):
    segments = [[200, 1000, 120, 600]] * stalled_step_count + [NORMAL_SEGMENT] * (4 - stalled_step_count)
    test = run_test_on_segments(lambda _, pair_index: segments if pair_index == 8 else None)
    assert test.verdict == "regressed"


def test_one_replay_with_starved_base_does_not_dismiss_a_stall():
    def make_segments(trial_index, pair_index):
        if pair_index == 8:
            return [[220, 220, 130, 20] if trial_index == 1 else [110, 510, 10, 10]] * 4
        return None

    suspect = run_test_on_segments(make_segments).suspects[0]
    assert (suspect.pair_index, suspect.has_recurred) == (8, True)
    assert suspect.verdict != "ok"


def test_stall_is_not_ok_if_the_base_always_waits_as_long():
    test = run_test_on_segments(lambda _, pair_index: [[510, 510, 410, 10]] * 4 if pair_index == 8 else None)
    assert (test.verdict, test.suspects[0].pair_index) == ("inconclusive", 8)


def test_stall_regresses_although_the_base_waited_as_long_in_the_first_trial():
    def make_segments(trial_index, pair_index):
        if pair_index == 8:
            return [[510, 510, 410, 10] if trial_index == 0 else [110, 510, 10, 10]] * 4
        return None

    verdict = run_test_on_segments(make_segments).build_verdict("case", 10)
    assert (verdict.verdict, verdict.ratio) == ("regressed", pytest.approx(510 / 110))


@pytest.mark.parametrize(("mean_wait_fraction", "factor"), [(0.6, 1.5), (1.2, 5)])
def test_stall_is_never_ok_under_extreme_load(mean_wait_fraction, factor):
    noise = NoiseModel(mean_wait_fraction=mean_wait_fraction)
    tests = [run_test(lambda index, _: factor if index == 8 else 1, False, noise, seed) for seed in range(20)]
    assert {test.verdict for test in tests} <= {"regressed", "inconclusive"}
    assert all(8 in [suspect.pair_index for suspect in test.suspects] for test in tests)


def test_starved_call_that_does_not_recur_is_dismissed():
    starved_segments = [[110, 400, 10, 300]] * 4
    test = run_test_on_segments(lambda *indices: starved_segments if indices == (0, 8) else None)
    assert (test.verdict, test.suspects[0].pair_index) == ("ok", 8)


def test_outlier_that_does_not_recur_is_dismissed():
    factors = iter([1, 1, 1, 5])
    test = run_test(lambda *_: next(factors, 1))
    assert [suspect.verdict for suspect in test.suspects] == ["ok", "ok"]  # the call, and the total
    assert (test.verdict, [trial.start_position for trial in test.trials]) == ("ok", [0, 0, 0])


@pytest.mark.parametrize(
    ("pair_s", "pair_sd", "expected_count"),
    [(1, 0.02, 3), (0.0625, 0.02, 16), (0.0625, 0.16, 41), (0.0625, 0.5, 64)],
)
def test_noisy_calls_get_more_pairs(pair_s, pair_sd, expected_count):
    test = MetricTest("latency_ms", 0.05, screens_calls=False)
    assert test.compute_pair_count(pair_s, pair_sd) == expected_count


def test_speedup_is_improved():
    assert run_test(lambda *_: 0.8).verdict == "improved"


@pytest.mark.parametrize(("factor", "expected_count"), [(0.97, MIN_TRIALS), (1.1, MAX_TRIALS_PAST_BUDGET)])
def test_only_apparent_regression_gets_trials_past_budget(factor, expected_count):
    rng, test = np.random.default_rng(0), MetricTest("latency_ms", 0.05, screens_calls=False)
    offsets = iter([1.2, 1, 1 / 1.2] * 3)

    def run_trial(_):
        test.trials.append(simulate_trial(rng, 4, factor * next(offsets), noise=0))

    run_sequential_tests([CaseTest([test])], run_trial, lambda: False)
    assert (test.verdict, len(test.trials)) == ("inconclusive", expected_count)


def test_only_undecided_cases_get_more_trials():
    rng = np.random.default_rng(0)
    stable, noisy = tests = [MetricTest("latency_ms", 0.05, screens_calls=False) for _ in range(2)]
    noisy_factors = iter([1.3, 0.7, 1, 1.2, 0.8])

    def run_trial(case_test):
        (test,) = case_test.metric_tests
        test.trials.append(simulate_trial(rng, 8, 1 if test is stable else next(noisy_factors), noise=0.01))

    run_sequential_tests([CaseTest([test]) for test in tests], run_trial, lambda: len(noisy.trials) < 5)
    assert (stable.verdict, len(stable.trials)) == ("ok", MIN_TRIALS)
    assert (noisy.verdict, len(noisy.trials)) == ("inconclusive", 5)
    verdict = noisy.build_verdict("case", 10)
    assert verdict.call_count == 40
    assert "could have detected" in verdict.note
    assert "--budget" in verdict.note


def test_trial_is_short_once_budget_has_run_out():
    test = MetricTest("latency_ms", 0.05, screens_calls=False)
    assert test.compute_pair_count(pair_s=0.05, pair_sd=1, has_time=True) == 80
    assert test.compute_pair_count(pair_s=0.05, pair_sd=1, has_time=False) == 4
