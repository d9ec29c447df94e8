"""Tests of the search and of the changes that it finds, on simulated commits."""

import pytest

from nextword_bench.guard.history.levels import compute_levels
from nextword_bench.results.verdicts import Verdict
from simulated_history import CASE, SimulatedCommits


def list_changes(history, metric="latency_ms"):
    """Return the kind, the first and the last suspect and the verdict of each change in `metric`."""
    return [
        (change.kind, change.suspects[0], change.suspects[-1], change.verdict.verdict)
        for change in history.cases[0].changes
        if change.verdict.metric == metric
    ]


def test_unchanged_range_spends_one_false_alarm_rate():
    for last_commit, stride in (1, None), (3, None), (8, None), (30, None), (30, 1), (30, 7):
        commits = SimulatedCommits(last_commit)
        history = commits.search(stride)
        assert history.passed
        assert not history.cases[0].changes
        assert sum(commits.rate_fractions) <= 1 + 1e-9
    assert len(SimulatedCommits().search().cases[0].comparisons) == 1


def test_step_at_any_commit_takes_two_comparisons():
    for step in range(1, 31):
        history = SimulatedCommits(latency={step: 1.15}).search()
        (case,) = history.cases
        assert list_changes(history) == [("step", step, step, "regressed")]
        assert case.changes[0].verdict.ratio == pytest.approx(1.15)
        assert len(case.comparisons) == 2
        assert len(case.estimates) <= 4 + 3
        assert not history.passed


def test_noise_never_blames_another_commit():
    for seed in range(90):
        step = seed % 30 + 1
        history = SimulatedCommits(latency={step: 1.15}, noise_sd=0.012, seed=seed).search()
        assert list_changes(history) == [("step", step, step, "regressed")]


@pytest.mark.parametrize("steps", [(3, 20), (9, 10), (9, 14), (1, 2, 30)])
@pytest.mark.parametrize("first_factor", [1.1, 3])
def test_several_steps(steps, first_factor):
    history = SimulatedCommits(latency=dict.fromkeys(steps, 1.1) | {steps[0]: first_factor}).search()
    assert list_changes(history) == [("step", step, step, "regressed") for step in steps]


def test_slowdown_that_short_trials_miss_is_bisected_by_comparisons():
    history = SimulatedCommits(1000, latency={260: 5}, is_hidden_from_estimates=True).search()
    assert list_changes(history) == [("step", 260, 260, "regressed")]
    assert len(history.cases[0].comparisons) <= 4 + 2 * 10


@pytest.mark.parametrize("expected_step", [12, 25])
def test_undecided_metric_joins_step_only_if_its_estimate_matches(expected_step):
    class CommitsWithNoisyFirstToken(SimulatedCommits):
        def compare_commits(self, base, new, rate_fraction):
            comparison = super().compare_commits(base, new, rate_fraction)
            ratio = 1.15 if base < expected_step <= new else 1
            kind = "inconclusive" if (base, new) == (11, 12) else "regressed" if ratio > 1 else "ok"
            interval = {"ratio": ratio, "low": ratio / 1.2, "high": ratio * 1.2}
            comparison.verdicts.append(Verdict(case=CASE, metric="ttft_ms", verdict=kind, **interval))
            return comparison

    history = CommitsWithNoisyFirstToken(latency={12: 1.15}).search()
    assert list_changes(history, "ttft_ms") == [("step", expected_step, expected_step, "regressed")]
    assert (len(history.cases[0].comparisons) == 2) == (expected_step == 12)


def test_unexplained_change_is_searched_only_around_the_known_step():
    class CommitsWithInflatedWholeRange(SimulatedCommits):
        def _measure_latency_ratio(self, base, new, noise_sd):
            return super()._measure_latency_ratio(base, new, noise_sd) * (1.08 if new - base == 30 else 1)

    history = CommitsWithInflatedWholeRange(latency={12: 1.5}).search()
    ranges = [(pair.base, pair.new) for pair in history.cases[0].comparisons]
    assert ranges == [(0, 30), (11, 12), (0, 11), (12, 30)]
    assert list_changes(history) == [("step", 12, 12, "regressed")]


def test_memory_step_beside_latency_step():
    history = SimulatedCommits(latency={10: 1.2}, memory={13: 1.5}).search()
    assert list_changes(history) == [("step", 10, 10, "regressed")]
    assert list_changes(history, "model_memory_mb") == [("step", 13, 13, "regressed")]
    assert set(compute_levels(history.cases[0], "model_memory_mb").values()) == {400, 600}


@pytest.mark.parametrize("factor", [1.003, 1.01, 1.03])
def test_creep_blames_no_commit(factor):
    history = SimulatedCommits(latency=dict.fromkeys(range(1, 31), factor)).search()
    assert list_changes(history) == [("creep", 1, 30, "regressed")]
    assert not history.passed


def test_creep_is_narrowed_to_its_commits():
    history = SimulatedCommits(100, latency=dict.fromkeys(range(26, 51), 1.004)).search()
    assert list_changes(history) == [("creep", 26, 50, "regressed")]


def test_creep_after_step():
    history = SimulatedCommits(latency={5: 1.3} | dict.fromkeys(range(6, 31), 1.004)).search()
    assert list_changes(history) == [("step", 5, 5, "regressed"), ("creep", 6, 30, "regressed")]


def test_creep_in_memory():
    history = SimulatedCommits(memory=dict.fromkeys(range(1, 31), 1.005)).search()
    assert list_changes(history, "model_memory_mb") == [("creep", 1, 30, "regressed")]


def test_reverted_step_is_named_and_passes():
    history = SimulatedCommits(latency={5: 1.2, 20: 1 / 1.2}).search()
    assert list_changes(history) == [("step", 5, 5, "regressed"), ("step", 20, 20, "improved")]
    assert history.cases[0].changes[0].is_reverted
    assert history.passed


@pytest.mark.parametrize("latency", [{5: 1.5, 20: 1 / 1.2}, {5: 0.5, 20: 1.2}])
def test_other_improvement_does_not_revert_step(latency):
    history = SimulatedCommits(latency=latency).search()
    assert [change.is_reverted for change in history.cases[0].changes] == [False, False]
    assert not history.passed


def test_step_reverted_within_segment_needs_stride():
    latency = {9: 1.2, 11: 1 / 1.2}
    assert not list_changes(SimulatedCommits(latency=latency).search())
    expected = [("step", 9, 9, "regressed"), ("step", 11, 11, "improved")]
    assert list_changes(SimulatedCommits(latency=latency).search(stride=2)) == expected


def test_first_failing_commit():
    for step in range(1, 31):
        history = SimulatedCommits(failing=range(step, 31)).search()
        assert list_changes(history, "status") == [("step", step, step, "regressed")]
        assert len(history.cases[0].comparisons) <= 10
        assert not history.passed


def test_step_among_failing_commits_names_them_all():
    history = SimulatedCommits(latency={14: 1.2}, failing=range(13, 17)).search()
    assert list_changes(history, "status") == [("step", 13, 13, "regressed"), ("step", 17, 17, "improved")]
    assert list_changes(history) == [("unresolved", 13, 17, "regressed")]
    assert [change.is_failure for change in history.cases[0].changes] == [False, True, False]


def test_step_beside_failing_commit():
    for failing_commit in set(range(1, 30)) - {11, 12}:
        commits = SimulatedCommits(latency={12: 1.2}, failing=range(failing_commit, failing_commit + 1))
        assert list_changes(commits.search()) == [("step", 12, 12, "regressed")]


def test_creep_after_failing_start():
    history = SimulatedCommits(latency=dict.fromkeys(range(1, 31), 1.004), failing=range(4)).search()
    assert list_changes(history) == [("creep", 5, 30, "regressed")]


def test_case_that_never_works_fails():
    history = SimulatedCommits(failing=range(31)).search()
    assert not history.has_comparison
    assert not history.passed


def test_commits_that_change_no_used_file_are_skipped():
    history = SimulatedCommits(1000, latency={400: 1.2}, used_commits=[7, 400, 900]).search()
    assert list_changes(history) == [("step", 400, 400, "regressed")]
    assert history.cases[0].compared_commits == [0, 7, 400, 1000]
    assert len(SimulatedCommits(used_commits=[]).search().cases[0].comparisons) == 1


def test_inconclusive_fails_only_under_strict():
    assert SimulatedCommits(half_width=0.2).search().passed
    assert not SimulatedCommits(half_width=0.2).search(strict=True).passed


def test_levels_follow_ratios():
    levels = compute_levels(SimulatedCommits(latency={12: 1.15}).search().cases[0], "latency_ms")
    assert {0, 11, 12, 30} <= levels.keys()
    assert levels == pytest.approx({index: 1.15 if index >= 12 else 1 for index in levels})
