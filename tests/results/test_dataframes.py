"""`nb.read` and `nb.read_samples`, and the progress line of a run in a notebook."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest

from nextword_bench import read, read_samples
from nextword_bench.cli.main import main
from nextword_bench.errors import UsageError
from nextword_bench.report.progress import show_progress
from nextword_bench.results.csv_format import RESULT_COLUMNS
from nextword_bench.results.reader import read_run
from project_paths import STORED_DIRECTORY
from synthetic_runs import simulate_run

STORED_RUN = STORED_DIRECTORY / "run-1"
GRIDS = (
    {"decoder": ["hf", "cached", "=m.py:wrong", "m.py:broken"], "new_tokens": 4},
    {"task": "suggest", "model": ["ngram3", "lstm"]},
)


@pytest.fixture(scope="module")
def run_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return [
        simulate_run(root / "old" / "run", *GRIDS, commit="a" * 40),
        simulate_run(root / "new" / "run", *GRIDS, day=2, machine="Other CPU"),
    ]


def test_single_directory_has_only_result_columns(run_directories):
    table = read(run_directories[0])
    assert list(table) == RESULT_COLUMNS
    assert table.attrs["folder"] == str(run_directories[0])


def test_multiple_runs_have_origin_columns(run_directories):
    old, new = run_directories
    table = read(run_directories)
    assert table.index.is_unique
    assert table[["run", "machine", "commit", "started"]].drop_duplicates().to_numpy().tolist() == [
        ["old/run", "Test CPU, 2 cores, Linux", "a" * 40, pd.Timestamp("2030-01-01", tz="UTC")],
        ["new/run", "Other CPU, 2 cores, Linux", "", pd.Timestamp("2030-01-02", tz="UTC")],
    ]
    pd.testing.assert_frame_equal(table[table.run == "old/run"][RESULT_COLUMNS], read(old))
    pd.testing.assert_frame_equal(read(old, new), table)
    pd.testing.assert_frame_equal(read(iter([old, new, old / ".." / "run"])), table)
    assert list(read({"b": new, "a": old}).run.unique()) == ["b", "a"]


def test_empty_directory_list_is_rejected():
    with pytest.raises(UsageError, match="no directory"):
        read(iter([]))


def test_dirty_tree_marks_commit(run_directories, tmp_path):
    path = shutil.copytree(run_directories[0], tmp_path / "copy") / "run.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"git_dirty": True}))
    assert set(read([path.parent]).commit) == {f"{'a' * 40}-dirty"}


@pytest.mark.parametrize("read_table", [read, read_samples])
def test_dtypes_are_independent_of_contents(run_directories, tmp_path, read_table):
    empty_run = simulate_run(tmp_path / "empty", {"decoder": "hf"}, shard=(2, 2))
    expected = read_table([STORED_RUN]).dtypes.to_dict()
    assert read_table([empty_run]).dtypes.to_dict() == expected
    assert read_table([*run_directories, empty_run]).dtypes.to_dict() == expected


def test_wide_table_has_every_case_and_metric(run_directories):
    directories = [*run_directories, STORED_RUN]
    long_table = read(directories)
    wide_table = read(directories, wide=True).set_index(["run", "case"])
    assert list(wide_table.index) == list(dict.fromkeys(zip(long_table.run, long_table.case, strict=True)))
    wide_rows = wide_table.to_dict("index")
    for row in long_table.itertuples():
        actual = [wide_rows[row.run, row.case][row.metric + suffix] for suffix in ("", "_low", "_high")]
        np.testing.assert_array_equal(actual, [row.value, row.low, row.high])
    assert set(wide_table[wide_table.status == "mismatch"].note) == {"first differs at Once"}
    assert wide_table.speedup.dtype == float


@pytest.mark.usefixtures("_disable_charts")
def test_multi_run_report_has_origin_columns_but_no_samples(run_directories, tmp_path):
    assert main(["report", *map(str, run_directories), "--out", str(tmp_path)]) == 0
    expected = read(run_directories, wide=True).drop(columns="run")
    pd.testing.assert_frame_equal(read(tmp_path, wide=True), expected)
    with pytest.raises(UsageError, match="without their samples"):
        read_samples(tmp_path)


def test_samples_have_settings_and_reproduce_results(run_directories):
    samples = read_samples(run_directories)
    keys = ["run", "task", "model", "decoder"]
    medians = samples[samples.metric == "latency_ms"].groupby(keys).value.median()
    expected = read(run_directories, wide=True).dropna(subset="latency_ms").set_index(keys).latency_ms
    assert medians.to_dict() == pytest.approx(expected.to_dict())
    assert len(samples) == sum(len(pd.read_csv(directory / "samples.csv")) for directory in run_directories)


def test_notebook_progress_is_one_line_that_is_cleared(run_directories, monkeypatch, capsys):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    case = read_run(run_directories[0]).cases[0].case
    with show_progress(2, iter([0, 0, 1]).__next__) as report_progress:
        for finished_count in (0, 0, 1):
            report_progress(case, finished_count)
    stdout, stderr = capsys.readouterr()
    assert re.fullmatch(r"\r0/2 cases: gpt2[^\r\n]*\r1/2 cases[^\r\n]*\r +\r", stdout)
    assert stderr == ""
