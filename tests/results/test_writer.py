"""Writing and resuming a run."""

import errno
import os
from pathlib import Path

import pytest

import nextword_bench as nb
from nextword_bench.results.writer import RunWriter
from synthetic_runs import make_measurements, make_run, write_run

MEASUREMENTS = {"hf": make_measurements([100] * 6), "cached": make_measurements([50] * 6)}


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def finish_case(writer, index):
    record = writer.run.cases[index]
    record.status, record.agreement_level = "ok", "same"
    writer.save_case(1, record, MEASUREMENTS[record.case.decoder])


def test_resume_rejects_another_machine(tmp_path):
    write_run(tmp_path, MEASUREMENTS)
    with pytest.raises(nb.UsageError, match="cpu was Test CPU and is now Other"):
        RunWriter.resume(tmp_path, make_run("Other", decoder=list(MEASUREMENTS)))


@pytest.mark.parametrize("failing_file", ["samples.csv", "results.csv", "run.json"])
def test_full_disk_loses_only_current_case(tmp_path, monkeypatch, failing_file):
    def write_half_then_fail(path, data, write_bytes=Path.write_bytes):
        if path.name != failing_file:
            return write_bytes(path, data)
        write_bytes(path, data[: len(data) // 2])
        return raise_disk_full()

    monkeypatch.chdir(tmp_path)
    with (
        RunWriter.create(Path("out"), make_run(decoder=list(MEASUREMENTS))) as writer,
        monkeypatch.context() as patch,
    ):
        finish_case(writer, 0)
        patch.setattr(Path, "write_bytes", write_half_then_fail)
        if failing_file == "samples.csv":  # it is appended to rather than replaced
            patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(nb.UsageError, match=r"free some space.* --resume --out out$"):
            finish_case(writer, 1)
    assert "hf" in set(nb.read("out").decoder)

    with RunWriter.resume(Path("out"), make_run(decoder=list(MEASUREMENTS))) as writer:
        finish_case(writer, 1)
    write_run(Path("expected"), MEASUREMENTS)
    assert sorted(path.name for path in Path("out").iterdir()) == ["results.csv", "run.json", "samples.csv"]
    assert nb.read("out").equals(nb.read("expected"))
    assert Path("out/samples.csv").read_bytes() == Path("expected/samples.csv").read_bytes()
