"""Tests of what `history` prints and writes."""

import pytest

from nextword_bench.errors import UsageError
from nextword_bench.guard.history.output import check_history_directory, publish_history
from nextword_bench.guard.history.schema import History
from nextword_bench.guard.history.summary import format_case_label, list_case_statements, summarize_history
from nextword_bench.results.verdicts import Verdict
from simulated_history import CASE, CAUSE, SimulatedCommits
from synthetic_runs import make_run

STEP = 'at c120000 "Edit <12>"'
STEP_SIZE = "latency_ms 100 to 115, +15.0% (+12.7% to +17.3%)"


def list_texts(history):
    return [statement.text for statement in list_case_statements(history, history.cases[0])]


def test_report_names_step(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "job.md"))
    history, directory = SimulatedCommits(latency={12: 1.15}).search(), tmp_path / "out"
    assert publish_history(history, directory) == 1
    assert capsys.readouterr().out.splitlines()[-1] == f"Regressed {STEP}: {STEP_SIZE}"
    assert History.model_validate_json((directory / "history.json").read_bytes()) == history
    page = (directory / "index.html").read_text()
    assert "<h3>latency: +15% at c120000</h3>" in page
    assert "Edit &lt;12&gt;" in page
    assert "Edit <12>" not in page
    assert "](case1-latency_ms.png)" in (directory / "summary.md").read_text()
    assert (directory / "case1-latency_ms.png").read_bytes().startswith(b"\x89PNG")
    assert r'regressed at c120000 "Edit \<12\>"' in (tmp_path / "job.md").read_text()
    with pytest.raises(UsageError, match=r"already holds history\.json"):
        check_history_directory(str(directory))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "No regression found in 30 commits of c000000..c300000"),
        ({"half_width": 0.2}, "No regression found in 30 commits of c000000..c300000, with 1 inconclusive"),
        ({"latency": {12: 1.15, 20: 1 / 1.15}}, "Every regression in 30 commits of c000000..c300000 was rev"),
        ({"latency": dict.fromkeys(range(31), 1.004)}, "Regressed gradually over 30 commits of c000000..c3"),
        ({"failing": range(12, 31)}, f"Regressed {STEP}: {CAUSE}"),
        ({"failing": range(31)}, "Nothing was compared"),
    ],
)
def test_headline(settings, expected):
    assert summarize_history(SimulatedCommits(**settings).search()).text.startswith(expected)


def test_case_is_labeled_by_decoder_and_model():
    history = SimulatedCommits().search()
    history.case_settings = {CASE: make_run(model="org/model", decoder="src/m.py:f").cases[0].case}
    assert format_case_label(history, CASE) == "m.py:f on org/model"


def test_exceeded_budget_fails_without_change():
    history = SimulatedCommits().search()
    budget = Verdict(case=CASE, metric="model_memory_mb at most", base=300, new=400, verdict="regressed")
    history.cases[0].comparisons[0].verdicts.append(budget)
    assert not history.passed
    assert summarize_history(history).text.endswith("model_memory_mb at most 300, and it is 400")


def test_merge_and_unmeasured_commits_are_stated():
    history = SimulatedCommits(latency={12: 1.15}, used_commits=list(range(11, 31))).search()
    history.commits[12].merged_range = "aaaaaaa..bbbbbbb"
    assert list_texts(history) == [
        f"regressed {STEP}: {STEP_SIZE}. It is a merge; to search its branch, run `history aaaaaaa..bbbbbbb`",
        "Compared 4 of 31 commits. 10 commits changed no file that the case uses. A change that was "
        "reverted within 18 commits (for the latency, 5) can be missed; --stride 1 compares every commit.",
    ]


def test_change_among_failing_commits_is_not_blamed_on_one():
    texts = list_texts(SimulatedCommits(latency={15: 1.15}, failing=range(15, 17)).search())
    assert (
        f"regressed within 3 commits of c140000..c170000: {STEP_SIZE}. "
        "The case does not work at the commits in between"
    ) in texts
    assert f"not comparable at c150000, c160000: {CAUSE}" in texts
