"""The identity of cases through a rename, and the limits that apply when a suite changes."""

import pytest

from nextword_bench.config.suite import Suite
from nextword_bench.config.suite_expansion import expand_suite, resolve_case_limits
from nextword_bench.guard.suite_diff import SuiteCases, SuiteDiff


def make_cases(*grids, threshold="5%"):
    suite = Suite(cases=list(grids), threshold=threshold)
    cases = {case.id: case for case in expand_suite(suite, ["cpu"], 1)}
    return SuiteCases(cases, resolve_case_limits(suite, ["cpu"], 1), suite.threshold)


def map_decoders(diff):
    return {diff.base.cases[base].decoder: diff.new.cases[new].decoder for new, base in diff.base_ids.items()}


@pytest.mark.parametrize(
    ("base", "new", "expected"),
    [
        (["hf", "a.py:f"], ["hf", "b.py:g"], {"hf": "hf", "a.py:f": "b.py:g"}),
        (["a.py:f", "a.py:g"], ["pkg.b:g", "pkg.b:f"], {"a.py:f": "pkg.b:f", "a.py:g": "pkg.b:g"}),
        (["a.py:f", "b.py:f"], ["b.py:g", "a.py:h"], {"a.py:f": "a.py:h", "b.py:f": "b.py:g"}),
        (["a.py:f", "a.py:g"], ["a.py:h"], {}),
        (["cached"], ["a.py:f"], {}),
        (["cached"], ["fast"], {}),
    ],
)
def test_decoders_match_only_without_ambiguity(base, new, expected):
    diff = SuiteDiff(make_cases({"decoder": base}), make_cases({"decoder": new}))
    assert map_decoders(diff) == expected
    assert len(diff.list_removed_ids()) == len(base) - len(expected)


@pytest.mark.parametrize(
    ("base", "new", "is_matched"),
    [
        ({"decoder": "cached", "name": "x"}, {"decoder": "a.py:f", "name": "x"}, True),
        ({"decoder": "a.py:f"}, {"decoder": "a.py:f", "name": "x"}, True),
        ({"decoder": "a.py:f", "name": "x"}, {"decoder": "a.py:f", "name": "y"}, True),
        ({"decoder": "a.py:f", "name": "x"}, {"decoder": "b.py:f", "name": "y"}, False),
        ({"decoder": "a.py:f"}, {"decoder": "b.py:f", "new_tokens": 4}, False),
    ],
)
def test_name_and_settings_determine_identity(base, new, is_matched):
    diff = SuiteDiff(make_cases(base), make_cases(new))
    (case_id,) = diff.new.cases
    assert (case_id in diff.base_ids) == is_matched
    assert diff.get_base_decoder(case_id) == (base if is_matched else new)["decoder"]
    assert not diff.has_same_settings(case_id)


def test_stricter_threshold_applies_and_changes_are_noted():
    base = make_cases({"thresholds": {"top3": "9%"}, "at_most": {"model_memory_mb": 600}})
    new = make_cases({"thresholds": {"top3": "2%"}, "at_most": {"model_memory_mb": 900}}, threshold="30%")
    diff = SuiteDiff(base, new)
    (case_id,) = new.cases
    limits = diff.get_limits(case_id)
    assert (limits.thresholds["latency_ms"], limits.thresholds["top3"]) == (0.05, 0.02)
    assert limits.at_most == {"model_memory_mb": 900}
    assert [note.removeprefix(f"{case_id}: ") for note in diff.list_notes()] == [
        "the threshold of latency_ms, ttft_ms was 5% and is now 30%; the stricter one applies",
        "the threshold of top3 was 9% and is now 2%; the stricter one applies",
        "the budget model_memory_mb at most 600 is now 900",
    ]


def test_changed_budget_affects_only_its_case():
    base, new = (make_cases({"decoder": "hf"}, {"at_most": {"latency_ms": limit}}) for limit in (9, 8))
    assert list(map(SuiteDiff(base, new).has_same_settings, new.cases)) == [True, False]
