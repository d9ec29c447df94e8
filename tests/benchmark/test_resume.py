"""Tests of `run --resume` after a failed write, a failed case, or a change to this package."""

import errno
import os
import re
from pathlib import Path

import pytest

import nextword_bench as nb
from nextword_bench.cli.main import main
from nextword_bench.results import writer
from nextword_bench.results.reader import read_run
from run_helpers import SMALL_SETTINGS, format_flags, select_case

DECODER = """
import pathlib

def decode(model, input_ids, attention_mask, max_new_tokens):
    if pathlib.Path("unavailable").exists():
        raise TimeoutError
    return model.generate(input_ids, attention_mask=attention_mask, max_new_tokens=max_new_tokens)
"""


def get_statuses():
    return [record.status for record in read_run(Path("out")).cases]


@pytest.mark.usefixtures("skip_charts")
@pytest.mark.slow
def test_resume_after_write_error_retries_failed_baseline(get_tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("flaky.py").write_text(DECODER)
    original_fsync, samples_file, errors = os.fsync, Path("out/samples.csv"), [errno.EFBIG]

    def fail_first_sample_write(descriptor):
        if errors and samples_file.read_bytes().count(b"\n") > 1:
            os.truncate(samples_file, samples_file.stat().st_size - 3)  # as a file-size limit cuts a row
            raise OSError(errors.pop(), "File too large")
        original_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_first_sample_write)
    flags = format_flags(
        model=get_tiny_model(),
        decoder=["flaky.py:decode", "cached"],
        baseline="flaky.py:decode",
        **SMALL_SETTINGS,
    )
    assert main(["run", *flags, "--samples", "3", "--out", "out"]) == 2
    assert get_statuses() == [None, None]
    assert set(re.findall(r"\d+/\d+ cases", capsys.readouterr().err)) == {"0/2 cases"}

    Path("unavailable").touch()
    assert main(["run", "--resume", "--out", "out"]) == 1
    assert get_statuses() == ["failed", "ok"]

    Path("unavailable").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(writer, "_PACKAGE_DIRECTORY", tmp_path)  # other source files
        assert main(["run", "--resume", "--out", "out"]) == 2
        assert "own source has changed" in capsys.readouterr().err
    assert main(["run", "--resume", "--timeout", "60", "--out", "out"]) == 0
    assert get_statuses() == ["ok", "ok"]
    assert select_case(nb.read("out"), "cached").value["speedup"] > 0
