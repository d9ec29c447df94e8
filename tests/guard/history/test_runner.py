"""The `history` command in a temporary repository. No assertion depends on a time."""

import pytest

from git_helpers import commit_all, run_git
from nextword_bench.cli.main import main
from nextword_bench.guard import sequential
from nextword_bench.guard.history.runner import accept_changes
from nextword_bench.guard.history.schema import History
from nextword_bench.guard.repository import Repository
from simulated_history import SimulatedCommits

DECODER_SOURCE = """
import torch
import settings

def decode(model, input_ids, max_new_tokens):
    for _ in range(max_new_tokens):
        for _ in range(settings.PASS_COUNT):
            logits = model(input_ids).logits
        input_ids = torch.cat([input_ids, logits[:, -1:].argmax(-1)], dim=1)
    return input_ids
"""
EDITS = [
    ("README.md", "One"),
    ("settings.py", "PASS_COUNT = 2"),
    ("README.md", "Two"),
    ("settings.py", "PASS_COUNT = None"),
]


@pytest.mark.slow
def test_names_commits_of_counter_step_and_failure(get_tiny_model, tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(DECODER_SOURCE)
    (tmp_path / "settings.py").write_text("PASS_COUNT = 1")
    commit_all(tmp_path)
    for name, text in EDITS:
        (tmp_path / name).write_text(text)
        commit_all(tmp_path)
    (tmp_path / "settings.py").write_text("PASS_COUNT = 3")  # uncommitted, so no part of the range
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sequential, "_MAX_PAIRS_PER_TRIAL", 3)
    flags = "--decoder mine.py:decode --device cpu --threads 1 --prompt-tokens 8 --new-tokens 1"
    limits = "--threshold 100000% --budget 0 --out out"

    assert (
        main(["history", "HEAD~4..HEAD", "--model", get_tiny_model(), *flags.split(), *limits.split()]) == 1
    )

    (case,) = History.model_validate_json((tmp_path / "out" / "history.json").read_bytes()).cases
    changes = {change.verdict.metric: change for change in case.changes}
    assert changes["forward_calls"].suspects == changes["tokens_fed"].suspects == [2]
    assert (changes["forward_calls"].verdict.base, changes["forward_calls"].verdict.new) == (1, 2)
    assert changes["status"].suspects == [4]
    assert "TypeError" in changes["status"].verdict.note
    assert [pair.suspects for pair in case.comparisons if not pair.failures] == [[2], [2]]
    output, progress = capsys.readouterr()
    assert f"mine.py:decode on {get_tiny_model()}: comparing " in progress
    for ref in ("HEAD~2", "HEAD"):
        assert f"regressed at {run_git(tmp_path, 'rev-parse', ref)[:7]}" in output


def test_trailer_accepts_no_later_step(origin):
    run_git(origin, "commit", "--allow-empty", "-m", "Slower\n\nAccept-Regression: *:latency_ms=25%")
    run_git(origin, "commit", "--allow-empty", "-m", "Slower again")
    history = SimulatedCommits(2, latency={1: 1.1, 2: 1.1}).search()
    for commit, ref in zip(history.commits, ("HEAD~2", "HEAD~1", "HEAD"), strict=True):
        commit.hash = run_git(origin, "rev-parse", ref)
    assert accept_changes(history, Repository(origin), [], []) == []
    assert [change.verdict.verdict for change in history.cases[0].changes] == ["accepted", "regressed"]
    assert not history.passed


def test_stride_must_be_positive(capsys):
    assert main(["history", "HEAD~1..HEAD", "--stride", "0"]) == 2
    assert "--stride 0 is not positive" in capsys.readouterr().err
