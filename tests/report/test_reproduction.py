"""Tests of the command that repeats a run."""

import shlex

import pytest

from nextword_bench.cli import run as run_command
from nextword_bench.cli.main import main
from nextword_bench.config.suite import Suite
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.report.reproduction import build_reproduction_command, make_repeatable

GRIDS = [
    {"model": ["it's; $HOME", "-x"], "strategy": "top_p=0.9,top_k=5", "stop_at_eos": [True, False]},
    {"task": "translate", "prefix": 'say "é":', "decoder": ["hf", "my file.py:f"]},
]


@pytest.mark.parametrize("grid_count", [1, 2])
def test_reproduction_command_selects_same_cases(tmp_path, monkeypatch, grid_count):
    suite = Suite(cases=GRIDS[:grid_count], samples=7, baseline="cached", strict=True, shard="2/3")
    command, toml = build_reproduction_command(suite)
    (tmp_path / "again.toml").write_text(toml)
    monkeypatch.chdir(tmp_path)
    recorded_arguments = []
    monkeypatch.setattr(run_command, "main", lambda arguments: recorded_arguments.append(arguments) or 0)

    assert main(shlex.split(command)[1:]) == 0
    (arguments,) = recorded_arguments
    flags = run_command.collect_case_flags(arguments, "baseline", "samples", "strict", "shard")
    parsed_suite = read_suite(arguments.suite, flags)
    assert expand_suite(parsed_suite, ["cpu"], 2) == expand_suite(suite, ["cpu"], 2)
    assert parsed_suite.model_dump(exclude={"cases"}) == suite.model_dump(exclude={"cases"})


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("nextword-bench guard --out 'a b' --base 'HEAD~1'", "nextword-bench guard --base 'HEAD~1'"),
        ("nextword-bench profile --out=a --model b", "nextword-bench profile --model b"),
        ("nextword-bench guard --join a s.toml", "nextword-bench guard --join reports/latest s.toml"),
    ],
)
def test_repeated_command_omits_used_directory(command, expected):
    assert make_repeatable(command) == expected
