"""Accepted regressions and removed cases, in isolation and through `compare` and `nb.compare_runs`."""

import pytest

import nextword_bench as nb
from git_helpers import run_git
from nextword_bench.cli.main import main
from nextword_bench.guard.acceptance import apply_acceptances, parse_acceptances, read_commit_acceptances
from nextword_bench.guard.repository import Repository
from nextword_bench.results.reader import read_run
from nextword_bench.results.verdicts import Verdict
from synthetic_runs import make_measurements, write_run

CASE_ID = "generate/gpt2/a.py:decode/greedy"


@pytest.mark.parametrize(
    ("text", "metric", "ratio", "expected"),
    [
        ("*:latency_ms=10%", "latency_ms", 1.1, "accepted"),
        ("*:latency_ms=10%", "latency_ms", 1.11, "regressed"),
        ("*:latency_ms=10%", "ttft_ms", 1.06, "regressed"),
        ("*a.py:decode*:*_ms=10%", "ttft_ms", 1.06, "accepted"),
        ("*b.py*:latency_ms=10%", "latency_ms", 1.06, "regressed"),
        ("*:top3=3%", "top3", 0.98, "accepted"),
        ("*:top3=3%", "top3", 0.96, "regressed"),
        ("*:decode_memory_mb=900%", "decode_memory_mb", None, "regressed"),
        ("*:decode_memory_mb=any", "decode_memory_mb", None, "accepted"),
        ("*:*=any", "status", None, "regressed"),
        ("*:*=any", "latency_ms at most", None, "regressed"),
        ("*:missing", "latency_ms", 1.06, "regressed"),
    ],
)
def test_acceptance_covers_only_its_case_metric_and_size(text, metric, ratio, expected):
    verdict = Verdict(case=CASE_ID, metric=metric, ratio=ratio, verdict="regressed")
    apply_acceptances([verdict], parse_acceptances(text), [])
    assert verdict.verdict == expected
    assert verdict.is_failure(strict=True) == (expected == "regressed")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("latency_ms=10%", "write CASE_GLOB:METRIC=10%"),
        ("*:latency_ms", "write CASE_GLOB:METRIC=10%"),
        ("*:latency=10%", "did you mean 'latency_ms'"),
        ("*:latency_ms=10", "write a percentage"),
    ],
)
def test_invalid_acceptance_is_rejected(text, message):
    with pytest.raises(nb.UsageError, match=message):
        parse_acceptances(text)


def test_trailers_are_read_only_after_base(origin):
    for message in (
        "Old\n\nAccept-Regression: *:top3=9%",
        "Squashed\n\nAccept-Regression: *:ttft_ms=20%\n\n* Another commit",
        "New\n\nAccept-Regression: old:missing\nAccept-Regression: slower",
    ):
        run_git(origin, "commit", "--allow-empty", "-qm", message)
    acceptances, (note,) = read_commit_acceptances(Repository(origin), "HEAD~2")
    rules = [(item.case_glob, item.metric_glob, item.max_degradation) for item in acceptances]
    assert rules == [("old", None, float("inf")), ("*", "ttft_ms", 0.2)]
    assert note.startswith(f"ignored: commit {run_git(origin, 'rev-parse', 'HEAD')[:10]}")


@pytest.fixture
def write_runs(tmp_path, monkeypatch):
    """A function that writes the runs `base` and `new`, from their latency in ms by decoder."""
    monkeypatch.chdir(tmp_path)

    def write_latencies(base, new, **new_settings):
        for name, latencies, settings in (("base", base, {}), ("new", new, new_settings)):
            measurements = {
                decoder: make_measurements([time_ms] * 8) for decoder, time_ms in latencies.items()
            }
            write_run(tmp_path / name, measurements, **settings)

    return write_latencies


def test_renamed_slower_decoder_regresses_despite_raised_threshold(write_runs):
    write_runs({"cached": 100, "a.py:f": 100}, {"cached": 100, "b.py:g": 127}, threshold="30%")
    table = nb.compare_runs("base", "new", drift="0%", out="out")
    regressions = table[table.verdict != "ok"]
    assert regressions[["metric", "ratio", "verdict"]].round(6).to_numpy().tolist() == [
        ["latency_ms", 1.27, "regressed"],
        ["ttft_ms", 1.27, "regressed"],
    ]
    assert not table.attrs["passed"]
    with pytest.raises(nb.RegressionError, match=r"regressed: b.py:g\b[^/]*: ttft_ms .* from 8 calls"):
        nb.compare_runs("base", "new", drift="0%", check=True)
    assert nb.compare_runs("base", "new", drift="0%", accept="b.py:g:*_ms=30%", check=True).attrs["passed"]


def test_report_shows_acceptance_and_suite_changes(write_runs, tmp_path, capsys):
    write_runs({"a.py:f": 100}, {"b.py:g": 127}, threshold="30%")
    accept = ["--accept", "*:*_ms=30%", "--accept", "*:top3=1%"]
    assert main(["compare", "base", "new", "--drift", "0%", "--strict", "--out", "out", *accept]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "out" / "index.html").read_text()):
        assert "No regression beyond those accepted in 1 case" in text
        assert "accepted by --accept" in text
        assert "was 5% and is now 30%" in text
        assert "the decoder was a.py:f and is now b.py:g" in text
        assert "matches no regression" in text


@pytest.mark.parametrize(
    ("flags", "expected_exit_code", "expected_headline"),
    [([], 1, "Removed: "), (["--accept", "naive:missing"], 0, "No regression beyond those accepted")],
)
def test_removed_case_fails_unless_accepted(write_runs, capsys, flags, expected_exit_code, expected_headline):
    write_runs({"cached": 100, "naive": 100}, {"cached": 100})
    assert main(["compare", "base", "new", "--drift", "0%", *flags]) == expected_exit_code
    assert capsys.readouterr().out.splitlines()[-1].startswith(expected_headline)


def test_compare_reads_trailers_between_commits_of_runs(write_runs, origin, tmp_path, monkeypatch):
    write_runs({"cached": 100, "naive": 100}, {"cached": 100})
    run_git(origin, "commit", "--allow-empty", "-qm", "Remove\n\nAccept-Regression: naive:missing")
    for name, ref in (("base", "HEAD~1"), ("new", "HEAD")):
        run = read_run(tmp_path / name)
        run.git_commit = run_git(origin, "rev-parse", ref)
        (tmp_path / name / "run.json").write_bytes(run.to_json())
    monkeypatch.chdir(origin)
    assert nb.compare_runs(tmp_path / "base", tmp_path / "new", check=True).verdict.iloc[-1] == "accepted"
