"""The imports of the command line, and the handling of errors on its standard output."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from nextword_bench.cli.main import main
from run_helpers import COMMAND

SUBCOMMANDS = [
    *("run", "guard", "compare", "report", "profile", "generate", "suggest", "playground"),
    *("train ngram", "train lstm"),
]


def find_imported_libraries(code, libraries):
    """Run `code` in a new interpreter, and return those of `libraries` that it imported."""
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); {code}"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    modules = set(process.stderr.split())
    assert "nextword_bench" in modules
    return modules & set(libraries)


def test_help_imports_no_heavy_library():
    code = "from nextword_bench.cli.main import main; main(['--help'])"
    assert find_imported_libraries(code, ["torch", "pandas", "numpy", "pydantic"]) == set()


@pytest.mark.slow
def test_results_and_report_do_not_import_torch():
    code = "import nextword_bench.report.rendering, nextword_bench.results.writer"
    assert find_imported_libraries(code, ["torch", "pandas"]) == {"pandas"}


@pytest.mark.parametrize("subcommand", SUBCOMMANDS)
def test_subcommand_prints_help(capsys, subcommand):
    with pytest.raises(SystemExit) as exit_info:
        main([*subcommand.split(), "--help"])
    assert exit_info.value.code == 0
    assert f"nextword-bench {subcommand}" in capsys.readouterr().out


def test_version_flag_prints_installed_version(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["--version"])
    assert exit_info.value.code == 0
    assert capsys.readouterr().out == f"nextword-bench {version('nextword-bench')}\n"


@pytest.fixture
def train_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("We sail at dawn.")
    return [*COMMAND, "train", "ngram", "text.txt"]


@pytest.mark.slow
def test_broken_pipe_preserves_files_and_exit_code(train_command):
    read_end, write_end = os.pipe()
    os.close(read_end)
    process = subprocess.run(
        [*train_command, "--out", "日本語", "--arpa", "last.arpa"],
        stdout=write_end,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},  # as for redirected output on Windows
    )
    os.close(write_end)
    assert (process.returncode, process.stderr) == (0, b"")
    assert Path("last.arpa").exists()


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_stdout_on_full_disk_is_error(train_command):
    with Path("/dev/full").open("wb") as full_device:
        process = subprocess.run(
            [*train_command, "--out", "model"], stdout=full_device, stderr=subprocess.PIPE, text=True
        )
    assert process.returncode == 2
    (line,) = process.stderr.splitlines()
    assert line.startswith("error: cannot write the output: No space left on device")
