"""An unwritable directory or a corrupt run gives a one-line error before any work, and changes no file."""

import errno
import json
import os
import tempfile
from pathlib import Path

import pytest

import nextword_bench as nb
from git_helpers import commit_all
from nextword_bench.cli import train_corpus
from nextword_bench.cli.main import main
from nextword_bench.workers.pool import WorkerPool
from synthetic_runs import make_measurements, write_run

MEASUREMENTS = {"hf": make_measurements([100] * 6), "cached": make_measurements([50] * 6)}
# These commands start workers or read a corpus.
WORK_COMMANDS = [
    *("run", "run --out new", "run --resume --out saved"),
    *("guard --against HEAD", "guard --against HEAD --out new", "guard --against HEAD --join saved"),
    *("profile", "profile --out new"),
    *("train ngram corpus.txt --out new", "train lstm corpus.txt --out new"),
]
REPORT_COMMANDS = [
    *("compare saved saved", "compare saved saved --join saved"),
    *("report saved --out new", "report saved --out saved"),
]
CORRUPTIONS = {
    "missing": None,
    "empty": lambda data: b"",
    "partial last row": lambda data: data[:-3],
    "missing last row": lambda data: data[: data.rindex(b"\n", 0, -1) + 1],
}


class WorkStarted(BaseException):
    """Raised instead of starting a worker or reading a corpus. No handler in the package catches it."""


@pytest.fixture(autouse=True)
def _create_run_and_forbid_work(tmp_path, monkeypatch):
    def raise_work_started(*arguments, **keywords):
        raise WorkStarted

    monkeypatch.chdir(tmp_path)
    write_run(Path("saved"), MEASUREMENTS)
    Path("corpus.txt").write_text("We sail at dawn.")
    # These attributes are looked up on every call. A patch of a function's defining module would not affect
    # a `lazy from` import that an earlier test has resolved.
    monkeypatch.setattr(WorkerPool, "__init__", lambda self, *arguments, **keywords: None)
    monkeypatch.setattr(WorkerPool, "__exit__", lambda self, *exception_info: None)
    monkeypatch.setattr(WorkerPool, "start_worker", raise_work_started)
    monkeypatch.setattr(train_corpus, "load_corpus", raise_work_started)


def read_directory_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def run_rejected_command(capsys, command):
    """Assert that `command` exits with 2 and changes no file, and return its one line of stderr."""
    original_tree = read_directory_tree()
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert read_directory_tree() == original_tree
    return line


@pytest.mark.slow
@pytest.mark.parametrize("command", WORK_COMMANDS)
def test_writable_directory_reaches_patched_functions(command):
    """This shows that the other tests would detect a command that starts its work."""
    if command.startswith("guard"):
        commit_all(Path.cwd())
    with pytest.raises(WorkStarted):
        main(command.split())


@pytest.mark.parametrize("command", WORK_COMMANDS + REPORT_COMMANDS)
def test_unwritable_directory_is_rejected_before_work(capsys, monkeypatch, command):
    for code, advice in ((errno.ENOSPC, "free some space"), (errno.EROFS, "writable")):

        def raise_os_error(*arguments, code=code, **keywords):
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(tempfile, "TemporaryFile", raise_os_error)
        line = run_rejected_command(capsys, command)
        assert os.strerror(code) in line
        assert advice in line


@pytest.mark.parametrize("command", ["run --out", "train ngram corpus.txt --out"])
def test_directory_below_file_is_rejected(capsys, command):
    assert "cannot write to" in run_rejected_command(capsys, f"{command} saved/run.json/new")


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("file_name", ["run.json", "samples.csv", "results.csv"])
def test_truncated_run_error_names_file(capsys, file_name, corruption):
    path = Path("saved", file_name)
    if truncate := CORRUPTIONS[corruption]:
        path.write_bytes(truncate(path.read_bytes()))
    else:
        path.unlink()
    commands = ["compare saved saved", "report saved --out new", "guard --join saved"]
    if file_name != "results.csv":  # resuming derives that file again
        commands.append("run --resume --out saved")
    for command in commands:
        assert file_name in run_rejected_command(capsys, command)
    if file_name != "samples.csv":
        with pytest.raises(nb.UsageError, match=file_name):
            nb.read("saved")


def test_resume_rejects_samples_saved_by_spreadsheet(capsys):
    path = Path("saved/samples.csv")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())  # a byte-order mark shifts the committed length
    assert "was edited" in run_rejected_command(capsys, "run --resume --out saved")


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("saved/run.json", "run --resume --out saved"),
        ("saved/run.json", "guard --join saved"),
        ("saved/run.json", "compare saved saved"),
        ("saved/run.json", "report saved --out new"),
        ("saved/verdicts.json", "report saved --out new"),
        ("model/nextword-model.json", "generate Hi --explain --model model"),
    ],
)
def test_newer_format_requests_upgrade(capsys, path, command):
    Path("model").mkdir()
    Path(path).write_text(json.dumps({"format": 2}))
    assert run_rejected_command(capsys, command).endswith("upgrade nextword-bench")
