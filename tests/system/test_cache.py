"""Tests of the cache of built directories."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nextword_bench.system import cache

BUILDER_SCRIPT = """
import sys
from pathlib import Path
from nextword_bench.system.cache import get_or_build_directory

def build_directory(directory):
    directory.mkdir()
    (directory / "partial").touch()
    print("building", flush=True)
    sys.stdin.read()

get_or_build_directory("entry", build_directory, Path.is_dir)
"""


@pytest.mark.slow
def test_waiting_process_rebuilds_after_builder_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def build_directory(directory):
        directory.mkdir()
        (directory / "complete").touch()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", BUILDER_SCRIPT], **pipes) as builder,
        ThreadPoolExecutor() as pool,
    ):
        assert builder.stdout.readline().strip() == b"building"
        future = pool.submit(cache.get_or_build_directory, "entry", build_directory, Path.is_dir)
        with pytest.raises(TimeoutError):
            future.result(timeout=0.2)
        builder.kill()
        assert [path.name for path in future.result().iterdir()] == ["complete"]
    assert not list((tmp_path / "cache").rglob("partial"))
