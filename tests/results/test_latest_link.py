"""Tests of `reports/latest`, and of concurrent writers of result directories."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nextword_bench as nb
from nextword_bench.cli.main import main
from nextword_bench.results.output_directory import LATEST_LINK, resolve_run_directory
from nextword_bench.results.writer import RunWriter
from synthetic_runs import make_measurements, make_run, write_run

MEASUREMENTS = {"cached": make_measurements([100] * 6)}


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def disable_symlinks(monkeypatch):
    def raise_permission_error(*arguments, **keywords):
        raise OSError(22, "A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", raise_permission_error)


@pytest.fixture(params=["links", "no links"])
def _symlink_support(request, monkeypatch):
    if request.param == "no links":
        disable_symlinks(monkeypatch)


@pytest.mark.usefixtures("_symlink_support")
def test_latest_follows_new_run_but_resolved_path_does_not():
    write_run(None, MEASUREMENTS, model="first")
    resolved_directory = resolve_run_directory(LATEST_LINK)
    write_run(None, MEASUREMENTS, model="second")
    assert [nb.read(path).model[0] for path in (resolved_directory, "reports/latest")] == ["first", "second"]
    with RunWriter.resume(resolve_run_directory(LATEST_LINK), make_run(model="second")) as writer:
        assert writer.path.name.startswith("2")
    assert main(["compare", "reports/latest", "reports/latest", "--out", "verdicts"]) == 0


@pytest.mark.usefixtures("_symlink_support")
def test_concurrent_runs_get_separate_directories():
    barrier = threading.Barrier(4, timeout=60)

    def write_after_barrier(model):
        barrier.wait()
        write_run(None, MEASUREMENTS, model=model)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_after_barrier, "abcd"))
    assert sorted(nb.read(path).model[0] for path in Path("reports").glob("2*")) == list("abcd")
    assert nb.read(LATEST_LINK).model[0] in "abcd"
    assert not list(Path("reports").rglob(".*"))


def test_latest_is_redirect_page_without_symlinks(monkeypatch):
    write_run(None, MEASUREMENTS, model="first")
    disable_symlinks(monkeypatch)
    write_run(None, MEASUREMENTS, model="second")
    target = (LATEST_LINK / "index.html").read_text().split('content="0; url=')[1].split('"')[0]
    assert (LATEST_LINK / target).name == "index.html"
    assert nb.read((LATEST_LINK / target).parent.resolve()).model[0] == "second"


@pytest.mark.usefixtures("_symlink_support")
def test_existing_latest_directory_is_not_replaced():
    write_run(LATEST_LINK, MEASUREMENTS, model="custom")
    write_run(None, MEASUREMENTS)
    assert (nb.read(LATEST_LINK).model[0], (LATEST_LINK / "index.html").exists()) == ("custom", False)


def test_output_directory_is_locked_while_writing():
    with (
        RunWriter.create(Path("out"), make_run(model="gpt2")),
        pytest.raises(nb.UsageError, match="another run"),
    ):
        RunWriter.resume(Path("out"), make_run(model="gpt2"))
    with RunWriter.resume(Path("out"), make_run(model="gpt2")):
        pass
    assert sorted(os.listdir("out")) == ["results.csv", "run.json", "samples.csv"]  # noqa: PTH208
