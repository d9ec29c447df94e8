"""Tests of the code paths for macOS and Windows, on any platform."""

import os
from pathlib import Path

import pytest

import nextword_bench as nb
from project_paths import TESTS_DIRECTORY
from run_helpers import SMALL_SETTINGS, format_flags, run_command


@pytest.mark.slow
def test_run_needs_neither_fork_nor_proc(get_tiny_model, tmp_path):
    search_path = [TESTS_DIRECTORY / "other_platform", Path(nb.__file__).parents[1]]
    variables = {"NEXTWORD_PORTABLE": "1", "PYTHONPATH": os.pathsep.join(map(str, search_path))}
    flags = format_flags(model=get_tiny_model(), samples=2, out="out", **SMALL_SETTINGS)
    process = run_command("run", *flags, cwd=tmp_path, env=os.environ | variables)
    assert process.returncode == 0, process.stderr
    values = nb.read(tmp_path / "out").set_index("metric").value
    assert values[["agreement", "forward_calls", "tokens_fed"]].tolist() == [1, 6, 13]
    assert values["decode_memory_mb"] > 0
