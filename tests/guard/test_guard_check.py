"""Tests of bench/guard_check.py: the size of its injected slowdowns, and how it judges a run."""

import json
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from project_paths import BENCH_DIRECTORY

FAULTY_CASE, OTHER_CASE = "generate/distilgpt2/faulty.py:decode/greedy", "generate/distilgpt2/hf/greedy"
PREFILL_S, STEP_S = 3.0, 1.0
CALL_S = PREFILL_S + 15 * STEP_S


@pytest.fixture
def guard_check(monkeypatch):
    monkeypatch.syspath_prepend(BENCH_DIRECTORY)
    return import_module("guard_check")


@pytest.fixture
def time_faulty_call(monkeypatch):
    """Provide a function that returns the duration of a call of faulty.decode on a fake clock."""
    monkeypatch.syspath_prepend(BENCH_DIRECTORY / "decoders")
    faulty = import_module("faulty")
    clock = SimpleNamespace(now_s=0.0)

    def advance_clock(duration_s):
        clock.now_s += duration_s

    def decode(model, input_ids, attention_mask, max_new_tokens, tick, logits_processor):
        for step in range(max_new_tokens):
            advance_clock(STEP_S if step else PREFILL_S)
            tick()
        return input_ids

    def time_call(fault, slowdown, prompt_tokens=32, new_tokens=16):
        faulty.FAULT, faulty.SLOWDOWN = fault, slowdown
        start_s = clock.now_s
        faulty.decode(None, torch.zeros(1, prompt_tokens), None, new_tokens, lambda: None, None)
        return clock.now_s - start_s

    faulty.time = SimpleNamespace(perf_counter=lambda: clock.now_s)
    faulty.greedy = SimpleNamespace(decode=decode)
    faulty._busy_wait = advance_clock
    yield time_call
    del sys.modules["faulty"], sys.modules["greedy"]


@pytest.mark.parametrize(
    ("fault", "first_token_s"),
    [("evenly", 1.1 * PREFILL_S), ("prefill", PREFILL_S + 0.1 * CALL_S), ("one_step", PREFILL_S)],
)
def test_injected_slowdown_has_its_size(time_faulty_call, fault, first_token_s):
    time_faulty_call(fault, 0.1)
    assert time_faulty_call(fault, 0.1) == pytest.approx(1.1 * CALL_S)
    assert time_faulty_call(fault, 0.1, new_tokens=1) == pytest.approx(first_token_s)


def test_stall_and_long_prompts_affect_only_their_calls(time_faulty_call):
    assert [time_faulty_call("stall", 4) / CALL_S for _ in range(20)] == 2 * [*9 * [1], 5]
    assert [time_faulty_call("slow_long_prompts", 4, length) / CALL_S for length in (32, 140)] == [1, 5]


@pytest.mark.parametrize(
    ("scenario", "exit_code", "regressions", "expected"),
    [
        ("evenly", 1, [(FAULTY_CASE, "latency_ms", "")], True),
        ("evenly", 0, [(FAULTY_CASE, "latency_ms", "")], False),
        ("evenly", 1, [(FAULTY_CASE, "status", "failed now")], False),
        ("evenly", 1, [(OTHER_CASE, "latency_ms", "")], False),
        ("evenly", 1, [(FAULTY_CASE, "latency_ms", ""), (OTHER_CASE, "ttft_ms", "")], False),
        ("wrong_long_prompts", 1, [(FAULTY_CASE, "status", "mismatch now")], True),
        ("wrong_long_prompts", 1, [(FAULTY_CASE, "status", "failed now")], False),
        ("quiet", 0, [], True),
        ("quiet", 1, [(OTHER_CASE, "latency_ms", "")], False),
        ("readme", 0, [], False),
    ],
)
def test_alarm_counts_only_for_right_case_and_reason(guard_check, scenario, exit_code, regressions, expected):
    record = guard_check.RunRecord(scenario=scenario, exit_code=exit_code)
    verdicts = [
        {"case": case, "metric": metric, "note": note, "verdict": "regressed", "ratio": 1.1}
        for case, metric, note in regressions
    ]
    guard_check.evaluate_verdicts(record, guard_check.SCENARIOS[scenario], verdicts)
    assert record.passed is expected


@pytest.mark.parametrize(
    ("scenario", "changed_count", "fields", "expected_text"),
    [
        ("five_percent", 2, {"passed": False}, "| five_percent | 8 of 10 | 0 | 10 s |  | met |"),
        ("five_percent", 3, {"passed": False}, "MISS: failed runs 3 > 2"),
        ("quiet", 1, {"inconclusive_count": 3}, "| quiet | 10 of 10 | 1 | 10 s |  | met |"),
        ("quiet", 2, {"inconclusive_count": 1}, "MISS: inconclusive runs 2 > 1"),
        ("prefill", 3, {"seconds": 101}, "MISS: median s 101 > 100"),
        ("readme", 1, {"seconds": 21}, "MISS: longest run s 21 > 20"),
        ("stall", 1, {"scenario": "leak"}, "incomplete: 2 of 3 runs"),
    ],
)
def test_summary_checks_targets(
    guard_check, tmp_path, capsys, scenario, changed_count, fields, expected_text
):
    lines = [
        json.dumps(
            {"scenario": name, "passed": True, "seconds": 10}
            | (fields if name == scenario and index < changed_count else {})
        )
        for name, definition in guard_check.SCENARIOS.items()
        for index in range(definition.target.run_count * definition.target.is_required)
    ]
    (tmp_path / "log").write_text("\n".join(lines))
    exit_code = guard_check.main(["--summary", str(tmp_path / "log")])
    assert expected_text in capsys.readouterr().out
    assert exit_code == (0 if expected_text.endswith("met |") else 1)


def test_script_imports_no_torch():
    source = "import sys, guard_check; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source], cwd=BENCH_DIRECTORY).returncode == 0
