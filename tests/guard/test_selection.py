"""The verdict `unchanged`: which changes make a guard time a case."""

import contextlib
import json
import sys
from pathlib import Path, PurePosixPath

import pytest
import torch
from safetensors.torch import save_file

import nextword_bench as nb
from git_helpers import commit_all, run_git
from nextword_bench.benchmark.pool import create_worker_pool
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.guard import runner
from nextword_bench.guard.dependencies import CaseDependencies, trace_dependencies
from nextword_bench.guard.repository import Repository
from nextword_bench.guard.session import BaseCommit, open_guard_session
from nextword_bench.guard.source_references import SourceReferences
from run_helpers import SMALL_SETTINGS

DECODER_SOURCE = """
import os, subprocess, sys, time, torch
from safetensors.torch import load_file
import helper

def decode(model, input_ids, max_new_tokens):
    time.sleep(%s)
    if input_ids.shape[1] > 1000 or os.path.exists("slow.flag"):
        from rare import long_prompts
        open(os.path.join("tables", f"{input_ids.shape[1]}.bin"))
    for _ in range(max_new_tokens):
        input_ids = torch.cat([input_ids, model(input_ids).logits[:, -1:].argmax(-1)], dim=1)
    return input_ids

def read_files(model, input_ids, max_new_tokens):
    open("scale" + ".txt").close()
    load_file("bias" + ".safetensors")
    os.listdir("plug" + "ins")
    return decode(model, input_ids, max_new_tokens)

def start_child(model, input_ids, max_new_tokens):
    subprocess.run([sys.executable, "-ISc", ""])
    return decode(model, input_ids, max_new_tokens)
"""
PROJECT_FILES = {
    "rare/long_prompts.py": "from . import kernel",
    **dict.fromkeys(["helper.py", "unused.py", "rare/__init__.py", "rare/kernel.py", "rare/other.py"], ""),
    **dict.fromkeys(["README.md", "scale.txt", "plugins/first.txt", "unused.bin"], ""),
}
SETTINGS = SMALL_SETTINGS | {"new_tokens": 1}


def create_project(directory):
    for name, content in {**PROJECT_FILES, "custom.py": DECODER_SOURCE % 0.01}.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(content)
    save_file({"bias": torch.zeros(1)}, directory / "bias.safetensors")


def write_suite(model, *tables):
    header = "".join(f"{key} = {value!r}\n" for key, value in (SETTINGS | {"model": model}).items())
    Path("suite.toml").write_text("".join(f"[[cases]]\n{header}{table}\n" for table in tables))


@pytest.fixture(scope="module")
def dependencies(get_tiny_model, tmp_path_factory):
    """The traced dependencies of three decoders, by name."""
    project = tmp_path_factory.mktemp("dependencies")
    create_project(project)
    (project / "prompts.txt").write_text("one two three four five six seven eight nine ten\n")
    commit_all(project)
    repository = Repository(project)
    files = repository.list_tracked_files()
    decoders = ["custom.py:read_files", "custom.py:start_child", "cached"]
    flags = SETTINGS | {"model": get_tiny_model(), "decoder": decoders, "prompts": "prompts.txt"}
    with (
        contextlib.chdir(project),
        create_worker_pool() as pool,
        open_guard_session(read_suite(None, flags), pool, BaseCommit(repository, "HEAD")) as session,
    ):
        traced = [trace_dependencies(comparison.new, files, files) for comparison in session.comparisons]
    return dict(zip(["read_files", "start_child", "cached"], traced, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "file",
    [
        pytest.param("custom.py", id="decoder"),
        pytest.param("helper.py", id="imported"),
        pytest.param("helper/__init__.py", id="shadows_own_module"),
        pytest.param("regex.py", id="shadows_library"),
        pytest.param("rare/kernel.py", id="imported_on_another_branch"),
        pytest.param("tables/2000.bin", id="opened_on_another_branch"),
        pytest.param("slow.flag", id="tested_for_existence"),
        pytest.param("scale.txt", id="opened"),
        pytest.param("bias.safetensors", id="mapped_by_native_code"),
        pytest.param("plugins/second.txt", id="in_listed_directory"),
        pytest.param("prompts.txt", id="input"),
        pytest.param("src/kernel.cu", id="build_input"),
        pytest.param("uv.lock", id="environment"),
    ],
)
def test_used_file_affects_case(dependencies, file):
    assert dependencies["read_files"].find_change(["README.md", file]) == f"{file} differs"


@pytest.mark.slow
def test_unused_files_do_not_affect_case(dependencies):
    files = ["README.md", "LICENSE", "unused.py", "rare/other.py", "docs/new.md", "docs/images/chart.png"]
    assert dependencies["read_files"].find_change([*files, "suite.toml"], ["suite.toml"]) == ""


@pytest.mark.slow
@pytest.mark.parametrize("file", ["unused.bin", "templates/system.md", "requirements.in"])
def test_unobserved_data_file_affects_only_repository_code(dependencies, file):
    reason = dependencies["read_files"].find_change(["README.md", file])
    assert reason == f"{file} differs, and a later call may use it"
    if sys.platform == "linux":
        assert dependencies["cached"].find_change([file]) == ""


@pytest.mark.parametrize(
    ("source", "expected_reason"),
    [
        ("importlib.import_module(f'kernel_{size}')", "kernel_8.py differs, and a later call may use it"),
        ("import_module('kernel_8')", "kernel_8.py differs"),
        ("import_module('kernel_4')", ""),
    ],
)
def test_computed_import_depends_on_every_module(tmp_path, source, expected_reason):
    (tmp_path / "custom.py").write_text(source)
    references = SourceReferences(tmp_path, import_directories=[])
    references.add_sources([PurePosixPath("custom.py")], importable_files=[])
    assert CaseDependencies(set(), references=references).find_change(["kernel_8.py"]) == expected_reason


@pytest.mark.slow
def test_child_process_affects_case(dependencies):
    assert dependencies["start_child"].find_change([]) == "it uses a child process or a server"


def test_differing_files_include_uncommitted_untracked_and_hidden_changes(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    create_project(project)
    commit_all(project)
    repository = Repository(project)
    repository.export_commit("HEAD", tmp_path / "base")
    run_git(project, "update-index", "--assume-unchanged", "helper.py", "unused.py")
    (project / "__pycache__").mkdir()
    for name in ("helper.py", "custom.py", "added.py", "__pycache__/helper.pyc"):
        (project / name).write_text("changed")
    (project / "scale.txt").unlink()
    differing_files = repository.list_differing_files("HEAD", tmp_path / "base")
    assert sorted(differing_files) == ["added.py", "custom.py", "helper.py", "scale.txt"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_project(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_guard_of_readme_change_times_nothing(project, get_tiny_model):
    write_suite(get_tiny_model(), "decoder = 'custom.py:decode'\nat_most = { latency_ms = 900 }")
    commit_all(project)
    (project / "earlier_report").mkdir()
    for name in ("README.md", "earlier_report/index.html", "earlier_report/verdicts.json"):
        (project / name).write_text("changed")
    with Path("suite.toml").open("a") as suite_file:
        suite_file.write("thresholds = { latency_ms = '7%' }\n")
    table = nb.run_guard("suite.toml", against="HEAD", strict=True, out="out", check=True)
    assert table[["metric", "verdict"]].to_numpy().tolist() == [["status", "unchanged"]]
    assert "Nothing was timed" in Path("out", "summary.md").read_text()
    assert len(Path("out", "pairs.csv").read_text().splitlines()) == 1


@pytest.mark.slow
def test_verdicts_on_renamed_decoder_survive_interrupted_attribution(project, get_tiny_model, monkeypatch):
    """The decoder is also five times slower, under a raised threshold, and a trailer accepts a removal."""
    write_suite(get_tiny_model(), "decoder = ['cached', 'naive', 'custom.py:decode']")
    commit_all(project)
    write_suite(get_tiny_model(), "", "decoder = 'moved.py:decode'\nthresholds = { latency_ms = '5000%' }")
    Path("custom.py").rename("moved.py").write_text(DECODER_SOURCE % 0.05)
    run_git(project, "commit", "-qam", "Rename\n\nAccept-Regression: naive:missing")

    def interrupt_attribution(comparisons, verdicts):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "attribute_slowdowns", interrupt_attribution)
    with pytest.raises(KeyboardInterrupt, match="saved in out"):
        nb.run_guard("suite.toml", against="HEAD~1", budget=0, out="out")
    stored = json.loads(Path("out", "verdicts.json").read_text())
    verdicts = {(row["case"].split("/")[-5], row["metric"]): row["verdict"] for row in stored["verdicts"]}
    assert verdicts["cached", "status"] == "unchanged"
    assert verdicts["naive", "status"] == "accepted"
    assert verdicts["moved.py:decode", "latency_ms"] == "regressed"
    assert any("was 5% and is now 5000%" in note for note in stored["remarks"])
