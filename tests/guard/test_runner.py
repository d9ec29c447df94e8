"""The `guard` command, in temporary repositories. The only injected slowdown is a fivefold sleep."""

import contextlib
import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pandas as pd
import pytest

import nextword_bench
from git_helpers import commit_all
from nextword_bench.cli.main import main
from nextword_bench.decoders import cached
from nextword_bench.generation import sampling
from nextword_bench.guard import sequential
from run_helpers import SMALL_SETTINGS, format_flags, run_command

pytestmark = pytest.mark.slow

PACKAGE_DIRECTORY = Path(nextword_bench.__file__).parent
DECODERS_SOURCE = """
import helpers.steps

def _create_decoder(name):
    def decode(model, input_ids, max_new_tokens, tick):
        return helpers.steps.decode(name, model, input_ids, max_new_tokens, tick)
    return decode

globals().update({name: _create_decoder(name) for name in %r})
"""
STEPS_SOURCE = """
import time, torch
IS_CHANGED = %r
with open("passes.txt") as file:  # a tracked data file, by a path relative to the working directory
    PASS_COUNT = int(file.read())

def run_slow_check():
    time.sleep(0.048)

def decode(name, model, tokens, new_tokens, tick):
    change = name if IS_CHANGED else ""
    if change == "raises" or (name == "fixed" and not IS_CHANGED):
        raise ValueError("<b>")
    is_timed = new_tokens in (1, 3) and tokens.shape[1] == 8  # and not one of verification's long probes
    buffer = torch.ones(10_000_000 if change == "more_memory" and is_timed else 1)
    for _ in range(new_tokens):
        for _ in range(PASS_COUNT if name == "more_passes" else 1):
            logits = model(tokens).logits
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
        if name == "slower" and is_timed:
            time.sleep(0.012)
            if change:
                run_slow_check()
        tick()
    tokens[:, -1] = (tokens[:, -1] + (change == "wrong_token")) %% logits.shape[-1]
    return tokens
"""
# For one strategy, the base's entry.py returns a value that the working tree's measuring code cannot use.
INCOMPATIBLE_ENTRY_SOURCE = """
def _make_request(*arguments, original=MeasuredModel.make_request, **keywords):
    return None if "top_p=0.5" in [*arguments, *keywords.values()] else original(*arguments, **keywords)

MeasuredModel.make_request = _make_request
"""
COMMON_DECODERS = ["slower", "more_passes", "more_memory", "wrong_token", "raises", "fixed"]
IGNORE_TIME = "100000%"  # as a threshold; noise would otherwise cause more trials, and profiling
HAS_CTRANSLATE2 = find_spec("ctranslate2") is not None


def write_project(directory, model, decoder_names, is_changed):
    """Write decoders that import their helpers through PYTHONPATH, as from an editable install."""
    (directory / "src" / "helpers").mkdir(parents=True, exist_ok=True)
    (directory / "src" / "helpers" / "__init__.py").touch()
    (directory / "src" / "helpers" / "steps.py").write_text(STEPS_SOURCE % is_changed)
    (directory / "passes.txt").write_text("2" if is_changed else "1")
    (directory / "custom.py").write_text(DECODERS_SOURCE % decoder_names)
    table = (
        f"[[cases]]\nmodel = {model!r}\ndevice = 'cpu'\nthreads = 1\n"
        "prompt_tokens = 8\nnew_tokens = 3\nat_most = { decode_memory_mb = 20 }\n"
    )
    untimed_decoders = [f"custom.py:{name}" for name in decoder_names if name != "slower"]
    (directory / "suite.toml").write_text(
        f"{table}decoder = 'custom.py:slower'\n{table}decoder = {untimed_decoders}\n"
        f"thresholds = {{ latency_ms = '{IGNORE_TIME}', ttft_ms = '{IGNORE_TIME}' }}\n"
    )


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def replace_in_copy(package_copy, module, old, new):
    """Edit the file of `module` in `package_copy`, and fail if it does not contain `old`."""
    path = package_copy / Path(module.__file__).relative_to(PACKAGE_DIRECTORY)
    source = path.read_text()
    assert old in source
    path.write_text(source.replace(old, new))


@pytest.fixture(scope="module")
def changed_guard(get_tiny_model, tmp_path_factory):
    """A finished guard of a project in which every decoder has another change."""
    directory = tmp_path_factory.mktemp("guard")
    project, output_directory = directory / "my project", directory / "out"
    # With only one removed decoder, the added one would count as its new name.
    write_project(project, get_tiny_model(), [*COMMON_DECODERS, "removed", "dropped"], is_changed=False)
    commit_all(project)
    write_project(project, get_tiny_model(), [*COMMON_DECODERS, "added"], is_changed=True)
    original_files = read_all_files(project)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(project / "src"), *filter(None, [os.getenv("PYTHONPATH")])]),
        "GITHUB_STEP_SUMMARY": str(directory / "job.md"),
        # Stale variables of a distributed launch.
        "RANK": "1",
        "MASTER_ADDR": "127.0.0.1",
    }
    flags = format_flags(against="HEAD", budget=0, out=output_directory)
    process = run_command("guard", "suite.toml", *flags, cwd=project, env=environment)
    assert output_directory.is_dir(), process.stderr
    table = pd.read_csv(output_directory / "verdicts.csv")
    return SimpleNamespace(
        project=project,
        original_files=original_files,
        process=process,
        output_directory=output_directory,
        job_summary=(directory / "job.md").read_text(),
        page=(output_directory / "index.html").read_text(),
        stored=json.loads((output_directory / "verdicts.json").read_text()),
        table=table,
        verdicts={
            (row.case.split(":")[1].split("/")[0], row.metric): row.verdict for row in table.itertuples()
        },
    )


@pytest.mark.parametrize(
    ("decoder", "metric", "expected"),
    [
        ("slower", "latency_ms", "regressed"),
        ("slower", "ttft_ms", "regressed"),
        ("slower", "tokens_fed", "ok"),
        ("slower", "decode_memory_mb", "ok"),
        ("slower", "agreement", "ok"),
        ("slower", "decode_memory_mb at most", "ok"),
        ("more_passes", "forward_calls", "regressed"),
        ("more_memory", "decode_memory_mb", "regressed"),
        ("more_memory", "decode_memory_mb at most", "regressed"),
        ("wrong_token", "status", "regressed"),
        ("raises", "status", "regressed"),
        ("fixed", "status", "base_failed"),
        ("added", "status", "new"),
        ("removed", "status", "missing"),
    ],
)
def test_change_gets_expected_verdict(changed_guard, decoder, metric, expected):
    assert changed_guard.verdicts[decoder, metric] == expected


def test_mismatching_decoder_gets_only_status_verdict(changed_guard):
    assert [metric for decoder, metric in changed_guard.verdicts if decoder == "wrong_token"] == ["status"]


def test_slowdown_is_attributed_to_added_function(changed_guard):
    deltas = changed_guard.stored["growth"]
    delta = next(delta for delta in deltas if ":slower/" in delta["case"])
    name = "run_slow_check (src/helpers/steps.py)"
    assert (delta["kind"], delta["name"], delta["base_calls"], delta["new_calls"]) == ("function", name, 0, 3)
    assert name in changed_guard.process.stdout
    assert name in changed_guard.page
    time_rows = changed_guard.table[changed_guard.table.metric.isin(["latency_ms", "ttft_ms"])]
    assert {delta["case"] for delta in deltas} <= set(time_rows.case[time_rows.verdict == "regressed"])


def test_repository_is_unmodified(changed_guard):
    assert read_all_files(changed_guard.project) == changed_guard.original_files


def test_imported_files_are_recorded_for_both_revisions(changed_guard):
    expected = ["custom.py", "src/helpers/__init__.py", "src/helpers/steps.py"]
    assert changed_guard.stored["imported"] == {"base": expected, "new": expected}


def test_verdicts_are_written_to_every_output(changed_guard):
    process, output_directory = changed_guard.process, changed_guard.output_directory
    assert process.returncode == 1
    assert process.stdout.splitlines()[-1].startswith("Regressed: ")
    assert "\nmissing: " in process.stdout
    assert list(changed_guard.table) == ["case", "metric", "base", "new", "ratio", "low", "high", "verdict"]
    assert "ValueError: &lt;b&gt; (at steps.py:" in changed_guard.page
    failures = ElementTree.parse(output_directory / "junit.xml").findall(".//failure")
    verdicts = list(changed_guard.verdicts.values())
    assert len(failures) == verdicts.count("regressed") + verdicts.count("missing")  # removed cases fail
    assert (output_directory / "summary.md").read_text() in changed_guard.job_summary


def test_pairs_file_has_one_row_per_interleaved_segment(changed_guard):
    pairs = pd.read_csv(changed_guard.output_directory / "pairs.csv")
    time_columns = ["base_ms", "new_ms", "base_waited_ms", "new_waited_ms"]
    assert list(pairs) == ["case", "metric", "bout", "pair", "piece", *time_columns]
    rows = pairs[pairs.case.str.contains(":slower/") & (pairs.metric == "latency_ms")]
    assert set(rows["bout"]) >= {0, 1, 2}
    assert set(rows["piece"]) == {0, 1, 2, 3}
    step_rows = rows[rows["piece"] < 3]  # the last segment is from the last step to the return
    assert step_rows.base_ms.min() >= 12
    assert step_rows.new_ms.min() >= 60


@pytest.fixture(scope="module")
def unchanged_guard(get_tiny_model, tmp_path_factory):
    """A finished guard with a budget, of a custom decoder, `fast` and `ctranslate2` without any change.

    The threshold is far above what background load can cause. At the default, up to 1% of runs would fail.
    """
    project = tmp_path_factory.mktemp("unchanged")
    (project / "custom.py").write_text(
        "def decode(model, input_ids, max_new_tokens):\n"
        "    return model.generate(input_ids, max_new_tokens=max_new_tokens)\n"
    )
    commit_all(project)
    decoders = ["custom.py:decode", "fast", *(["ctranslate2"] if HAS_CTRANSLATE2 else [])]
    flags = format_flags(model=get_tiny_model(), decoder=decoders, **SMALL_SETTINGS)
    flags += format_flags(against="HEAD", budget=600, threshold="50%", out="out", all=[])
    with contextlib.chdir(project), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(sequential, "_MAX_PAIRS_PER_TRIAL", 10)
        exit_code = main(["guard", *flags])
    return SimpleNamespace(exit_code=exit_code, table=pd.read_csv(project / "out" / "verdicts.csv"))


def test_unchanged_code_passes_within_budget(unchanged_guard):
    table = unchanged_guard.table
    assert unchanged_guard.exit_code == 0, table.to_string()
    assert set(table.verdict) <= {"ok", "improved"}, table.to_string()  # every case was decided


@pytest.mark.parametrize(
    ("decoder", "counters"),
    [
        ("custom.py:decode", ["forward_calls", "tokens_fed"]),
        ("fast", ["forward_calls", "tokens_fed"]),
        pytest.param("ctranslate2", [], marks=pytest.mark.skipif(not HAS_CTRANSLATE2, reason="is an extra")),
    ],
)
def test_decoder_is_timed_measured_and_verified_on_both_revisions(unchanged_guard, decoder, counters):
    table = unchanged_guard.table
    rows = table[table.case.str.contains(f"/{decoder}/", regex=False)].set_index("metric")
    times = rows.loc[["latency_ms", "ttft_ms"]]
    assert ((times.base > 0) & (times.low < times.ratio) & (times.ratio < times.high)).all()
    assert rows.loc[["model_memory_mb", "decode_memory_mb"], ["base", "new"]].notna().all(axis=None)
    assert rows.loc["agreement", ["base", "new"]].tolist() == [1, 1]
    assert rows.ratio[counters].tolist() == [1] * len(counters)


def test_package_guards_itself_with_base_python(tmp_path):
    """In the working tree, `cached` has lost its cache, and sampling uses other noise."""
    package = tmp_path / "repository" / "nextword_bench"
    shutil.copytree(PACKAGE_DIRECTORY, package, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "text.txt").write_text("".join(f"we say {index} and we mean it\n" for index in range(200)))
    assert main(["train", "ngram", str(tmp_path / "text.txt"), "--out", str(tmp_path / "model")]) == 0
    entry_file = package / "entry.py"
    entry_source = entry_file.read_text()
    entry_file.write_text(entry_source + INCOMPATIBLE_ENTRY_SOURCE)
    commit_all(package.parent)
    entry_file.write_text(entry_source)
    replace_in_copy(
        package, cached, "LoopDecoder(model, decode)", "LoopDecoder(UncachedModel(model), decode)"
    )
    replace_in_copy(package, sampling, ".div_(noise)", ".div_(noise.flip(-1))")

    flags = format_flags(
        model=tmp_path / "model",
        task=["generate", "suggest"],
        words=200,
        strategy=["greedy", "top_k=50", "top_p=0.5"],
        device="cpu",
        threads=1,
        against="HEAD",
        budget=0,
        threshold=IGNORE_TIME,
        out=tmp_path / "out",
        base_python=sys.executable,
    )
    process = run_command("guard", *flags, cwd=package.parent)
    assert process.returncode == 1, process.stderr
    verdicts = pd.read_csv(tmp_path / "out" / "verdicts.csv").set_index("metric").verdict
    assert verdicts["tokens_fed"] == "regressed"
    assert verdicts["status"].tolist() == ["inconclusive", "base_failed"]
    assert "base_failed: " in process.stdout
    assert verdicts[["top3", "perplexity", "agreement"]].tolist() == ["ok"] * 4


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell script")
def test_outdated_base_python_is_rejected(tmp_path, monkeypatch, capfd):
    outdated_python = tmp_path / "python"
    outdated_python.write_text("#!/bin/sh\necho SyntaxError >&2; exit 1\n")
    outdated_python.chmod(0o755)
    commit_all(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["guard", *format_flags(model="ngram3", against="HEAD", base_python=outdated_python)]) == 2
    (message,) = capfd.readouterr().err.splitlines()
    assert "Python 3.15" in message
