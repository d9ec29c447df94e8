"""Tests that Ctrl-C and SIGKILL lose no finished case and leave no process running."""

import json
import os
import signal
import subprocess

import psutil
import pytest

import nextword_bench as nb
from nextword_bench.cli.main import main
from run_helpers import (
    COMMAND,
    SMALL_SETTINGS,
    format_flags,
    get_custom_decoder,
    has_exited,
    wait_until,
)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
@pytest.mark.usefixtures("skip_charts")
def test_interrupted_run_keeps_finished_cases_and_resumes(
    get_tiny_model, tmp_path, monkeypatch, signal_number
):
    (tmp_path / "hang").touch()
    decoders = ["hf", get_custom_decoder("hang_on_request")]
    header = f'[[cases]]\nmodel = "{get_tiny_model()}"\n'
    (tmp_path / "suite.toml").write_text(
        f'{header}decoder = "cached"\n{header}batch = 2\ndecoder = {json.dumps(decoders)}\n'
    )
    process = subprocess.Popen(
        [*COMMAND, "run", "suite.toml", *format_flags(samples=2, out="out", **SMALL_SETTINGS)],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    wait_until((tmp_path / "hanging").exists)
    descendants = psutil.Process(process.pid).children(recursive=True)
    assert psutil.STATUS_STOPPED in {descendant.status() for descendant in descendants}
    os.kill(process.pid, signal_number)
    stderr = process.communicate()[1]
    wait_until(lambda: all(map(has_exited, descendants)))
    if signal_number == signal.SIGINT:
        assert (process.returncode, "run --resume --out out" in stderr) == (130, True)
    partial_results = nb.read(tmp_path / "out")
    assert (set(partial_results.decoder), set(partial_results.status)) == ({"cached"}, {"ok"})

    (tmp_path / "hang").unlink()
    with (tmp_path / "out" / "samples.csv").open("a") as samples_file:
        samples_file.write("2,truncated")
    monkeypatch.chdir(tmp_path)
    assert main(["run", "--resume", "--out", "out"]) == 0
    final_results = nb.read(tmp_path / "out")
    assert final_results.case.nunique() == 3
    assert final_results[final_results.decoder == "cached"].equals(partial_results)
    assert "truncated" not in (tmp_path / "out" / "samples.csv").read_text()
