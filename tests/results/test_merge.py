"""The `report` command on several directories: shards, machines and history."""

import re
import shutil
from typing import NamedTuple

import pandas as pd
import pytest

import nextword_bench as nb
from nextword_bench.cli.main import main
from nextword_bench.report.charts.timeline import draw_history_charts
from nextword_bench.report.result_group import build_result_groups
from nextword_bench.results.reader import RunReader, read_measurements, read_run
from synthetic_runs import simulate_run

pytestmark = pytest.mark.usefixtures("_disable_charts")

GRID = {"model": 'a "b",1,c', "decoder": ["hf", "cached"], "batch": [1, 2, 4], "new_tokens": 4}


class CommandResult(NamedTuple):
    exit_code: int
    output: str  # stdout followed by stderr


@pytest.fixture
def run_report(tmp_path, capsys):
    """Return a function that runs the `report` command, by default with `tmp_path / "out"` as its output."""

    def run_command(*arguments, output_directory=tmp_path / "out"):
        exit_code = main(["report", *map(str, arguments), "--out", str(output_directory)])
        return CommandResult(exit_code, "".join(capsys.readouterr()))

    return run_command


def simulate_shards(root, *numbers, count=3, **settings):
    return [
        simulate_run(root / f"shard{number}", GRID, shard=(number, count), **settings) for number in numbers
    ]


def read_all_files(*directories):
    return {path: path.read_bytes() for directory in directories for path in directory.iterdir()}


def test_merged_shards_equal_unsharded_run(run_report, tmp_path):
    shards = simulate_shards(tmp_path, 4, 2, 3, 1, count=4)
    unsharded, merged = simulate_run(tmp_path / "unsharded", GRID), tmp_path / "out"
    original_files = read_all_files(*shards)
    exit_code, output = run_report(*shards, "--strict")
    assert exit_code == 0
    assert "missing" not in output
    assert read_all_files(*shards) == original_files
    pd.testing.assert_frame_equal(nb.read(merged), nb.read(unsharded))

    merged_run = read_run(merged)
    measurements = read_measurements(merged, merged_run)
    expected = list(read_measurements(unsharded, read_run(unsharded)).values())
    assert [measurements[record.group_index, record.id] for record in merged_run.cases] == expected
    assert [record.group_index for record in merged_run.cases] == [1, 1, 2, 2, 3, 3]


@pytest.mark.slow
def test_missing_shards_are_listed_until_added(run_report, tmp_path):
    shards, merged = simulate_shards(tmp_path, 1, 2, 3, 4, 5, 6, count=6), tmp_path / "out"
    assert run_report(shards[0], shards[2]).exit_code == 0
    assert run_report(shards[0], shards[2], "--strict").exit_code == 1
    output = run_report(merged).output
    for text in (output, (merged / "index.html").read_text(), (merged / "summary.md").read_text()):
        assert re.search(r"2 and 4 to 6 are missing.* 6 shards.* 1 and 3", text)
    assert run_report(*shards, merged, "--strict").exit_code == 0
    assert nb.read(merged).case.nunique() == 6


@pytest.mark.parametrize("difference", [{"commit": "b" * 40}, {"count": 4}, {"baseline": "cached"}])
def test_shards_of_different_runs_are_not_merged(run_report, tmp_path, difference):
    shards = [*simulate_shards(tmp_path, 1, 2), *simulate_shards(tmp_path, 3, day=2, **difference)]
    exit_code, output = run_report(*shards, "--strict")
    assert exit_code == 1
    assert "from 2 runs" in output
    assert "are missing" in output


def test_rerun_shard_replaces_older_copy(run_report, tmp_path):
    rerun = simulate_shards(tmp_path / "rerun", 2, day=2, slowdown={"hf": 2})
    exit_code, output = run_report(*simulate_shards(tmp_path, 1, 2, 3), *rerun, "--strict")
    assert exit_code == 0
    assert "missing" not in output
    speedup_range = re.search(r"over 3 cases.* ([\d.]+)x to ([\d.]+)x", output).groups()
    assert list(map(float, speedup_range)) == pytest.approx([2, 4], rel=0.05)


def test_shards_from_different_machines_are_complete_but_separate(run_report, tmp_path):
    shards = [*simulate_shards(tmp_path, 1, 2), *simulate_shards(tmp_path, 3, machine="=Other CPU")]
    exit_code, output = run_report(*shards, "--strict")
    assert exit_code == 0
    assert "2 machines" in output
    assert nb.read(tmp_path / "out").groupby("machine").batch.unique().map(list).to_dict() == {
        "Test CPU, 2 cores, Linux": [1, 2],
        "=Other CPU, 2 cores, Linux": [4],
    }
    assert not (tmp_path / "out" / "run.json").exists()  # `compare` would attribute it to one machine


@pytest.mark.slow
def test_history_is_per_machine(run_report, tmp_path):
    grid = GRID | {"batch": 1}
    runs = [
        simulate_run(tmp_path / "1", grid, commit="a" * 40, day=1),
        simulate_run(
            tmp_path / "2", grid, commit="b" * 40, day=2, machine="Slow CPU", slowdown={"cached": 9}
        ),
        simulate_run(tmp_path / "3", grid, commit="c" * 40, day=3),
        simulate_run(tmp_path / "4", grid, commit="d" * 40, day=4, slowdown={"cached": 2}),
    ]
    assert "Decline" not in run_report(*runs[:3]).output
    last_line = run_report(*runs[::-1]).output.splitlines()[-1]
    assert re.match(
        r"Decline: .*cached.* in run 3 \(ccccccc\) to .* in run 4 \(ddddddd\), on machine 1", last_line
    )
    assert nb.read(tmp_path / "out").commit.nunique() == 4

    first_machine, slow_machine = build_result_groups(list(map(RunReader, runs)))
    charts = list(draw_history_charts(first_machine))
    assert [chart.file_name for chart in charts] == [
        "history-speedup-machine1.png",
        "history-latency-machine1.png",
    ]
    assert all("ccccccc" in chart.svg and "bbbbbbb" not in chart.svg for chart in charts)
    assert not list(draw_history_charts(slow_machine))


def test_duplicate_run_counts_once(run_report, tmp_path):
    run = simulate_run(tmp_path / "run", GRID)
    (tmp_path / "latest").symlink_to(run)
    assert (
        "Built from"
        not in run_report(run, tmp_path / "latest", shutil.copytree(run, tmp_path / "copy")).output
    )
    pd.testing.assert_frame_equal(nb.read(tmp_path / "out"), nb.read(run))


def test_report_overwrites_no_measurement_or_user_file(run_report, tmp_path):
    first, second = simulate_run(tmp_path / "first", GRID), simulate_run(tmp_path / "second", GRID, day=2)
    user_directory = tmp_path / "user"
    user_directory.mkdir()
    (user_directory / "index.html").write_text("a user's page")
    run_report(first)
    directories = first, second, user_directory, tmp_path / "out"
    original_files = read_all_files(*directories)
    for inputs, output_directory, expected_message in (
        ([first], second, "holds a run"),
        ([first, second], second, "holds a run"),
        ([first], user_directory, "could be overwritten"),
        ([second], tmp_path / "out", "runs that are not among these"),
        ([first], user_directory / "index.html", "is a file"),
        ([first, user_directory], tmp_path / "new", "holds no run"),
    ):
        exit_code, output = run_report(*inputs, output_directory=output_directory)
        assert exit_code == 2
        assert expected_message in output
        assert output.count("\n") == 1
    assert read_all_files(*directories) == original_files


@pytest.mark.slow
def test_rebuilt_report_keeps_verdicts(run_report, tmp_path):
    run = simulate_run(tmp_path / "run", GRID)
    assert main(["compare", str(run), str(run), "--join", str(run)]) == 0
    for output_directory in (run, tmp_path / "out"):
        assert run_report(run, output_directory=output_directory).exit_code == 0
        assert "Verdicts" in (output_directory / "index.html").read_text()


def test_report_without_cases_fails_under_strict(run_report, tmp_path):
    (empty_shard,) = simulate_shards(tmp_path, 4, count=4)
    exit_code, output = run_report(empty_shard, "--strict")
    assert exit_code == 1
    assert "Nothing was measured" in output.splitlines()[-1]
