"""Selection of the base commit, and the files that its export contains."""

import os
import shutil
import sys

import pytest

from git_helpers import commit_all, run_git
from nextword_bench import UsageError
from nextword_bench.guard.repository import Repository


def test_default_base_on_default_branch_is_parent_commit(origin):
    assert Repository(origin).find_default_base() == ("HEAD~1", run_git(origin, "rev-parse", "HEAD~1"))


@pytest.mark.parametrize("commit_count", [0, 2])
def test_default_base_on_other_branch_is_merge_base(origin, commit_count):
    run_git(origin, "switch", "-q", "topic")
    for _ in range(commit_count):
        run_git(origin, "commit", "--allow-empty", "-m", "More")
    assert Repository(origin).find_default_base()[1] == run_git(origin, "rev-parse", "main~1")


def test_shallow_clone_error_suggests_unshallow(origin, tmp_path):
    run_git(tmp_path, "clone", "-q", "--depth=1", origin.as_uri(), "clone")
    clone = Repository(tmp_path / "clone")
    with pytest.raises(UsageError, match="git fetch --unshallow"):
        clone.find_default_base()
    with pytest.raises(UsageError, match="git fetch --unshallow"):
        clone.resolve_commit("topic")


def test_unknown_ref_error_suggests_remote_branch(origin, tmp_path):
    run_git(tmp_path, "clone", "-q", str(origin), "clone")
    with pytest.raises(UsageError, match="'origin/topic'"):
        Repository(tmp_path / "clone").resolve_commit("topic")


@pytest.mark.parametrize("index_option", ["--no-split-index", "--split-index"])
def test_listing_changed_files_leaves_stale_index_unmodified(origin, index_option):
    def read_index_files():
        return {path.name: path.read_bytes() for path in (origin / ".git").glob("*index*")}

    (origin / "edited.py").write_text("1")
    commit_all(origin)
    run_git(origin, "update-index", index_option)
    (origin / "edited.py").write_text("2")
    os.utime(origin / "module.py", (1e9, 1e9))
    original_files = read_index_files()
    assert Repository(origin).list_changed_files("HEAD") == ["edited.py"]
    assert read_index_files() == original_files


def test_export_includes_export_ignored_files(origin, tmp_path):
    (origin / "module.py").write_text("2")
    Repository(origin).export_commit("HEAD", tmp_path / "base")
    assert (tmp_path / "base" / "module.py").read_text() == "1"


def test_export_uses_pinned_submodule_commit_inside_git_hook(origin, tmp_path, monkeypatch):
    outer = tmp_path / "outer"
    outer.mkdir()
    run_git(outer, "init", "-q", "-b", "main")
    run_git(outer, "-c", "protocol.file.allow=always", "submodule", "add", "-q", str(origin), "third party")
    commit_all(outer)
    (outer / "third party" / "module.py").write_text("2")
    run_git(outer / "third party", "commit", "-qam", "Later")
    monkeypatch.setenv("GIT_DIR", str(outer / ".git"))
    Repository(outer).export_commit("HEAD", tmp_path / "base")
    assert (tmp_path / "base" / "third party" / "module.py").read_text() == "1"


def test_export_adds_ignored_modules_but_no_other_untracked_files(origin, tmp_path):
    (origin / ".gitignore").write_text("_version.py\n*.so\n")
    for name in ("_version.py", "kernel.so", "new.py"):
        (origin / name).touch()
    Repository(origin).export_commit("HEAD", tmp_path / "base")
    assert sorted(path.name for path in (tmp_path / "base").glob("[!.]*")) == ["_version.py", "module.py"]


@pytest.mark.skipif(sys.platform == "win32", reason="creates a symbolic link")
def test_export_skips_dangling_editor_lock_file(origin, tmp_path):
    (origin / ".gitignore").write_text(".#*\n")
    (origin / ".#module.py").symlink_to("nowhere")
    Repository(origin).export_commit("HEAD", tmp_path / "base")
    assert [path.name for path in (tmp_path / "base").glob("*.py")] == ["module.py"]


def test_export_from_subdirectory_of_sparse_worktree_is_complete(origin, tmp_path, monkeypatch):
    worktree = tmp_path / "liée"
    run_git(origin, "worktree", "add", "-q", str(worktree), "topic")
    run_git(worktree, "sparse-checkout", "set", "--no-cone", "/docs")
    (worktree / "docs").mkdir()
    monkeypatch.chdir(worktree / "docs")
    repository = Repository.from_working_directory()
    assert repository.root == worktree.resolve()
    repository.export_commit(repository.find_default_base()[1], tmp_path / "base")
    assert (tmp_path / "base" / "module.py").is_file()


def test_export_applies_smudge_filters(origin, tmp_path):
    """Git LFS depends on them."""
    (origin / ".gitattributes").write_text("module.py filter=large\n")
    run_git(origin, "commit", "-qam", "Filter")
    run_git(origin, "config", "filter.large.smudge", "echo smudged")
    Repository(origin).export_commit("HEAD", tmp_path / "base")
    assert (tmp_path / "base" / "module.py").read_text().strip() == "smudged"


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs Git LFS")
def test_export_fetches_only_lfs_files_that_working_tree_has(origin, tmp_path, monkeypatch):
    run_git(origin, "lfs", "install", "--local")
    run_git(origin, "lfs", "track", "*.bin")
    for version in ("base", "new"):
        for name in ("model.bin", "corpus.bin"):
            (origin / name).write_text(f"{version} {name}")
        commit_all(origin)
    monkeypatch.setenv("GIT_LFS_SKIP_SMUDGE", "1")
    clone = tmp_path / "clone"
    run_git(tmp_path, "clone", origin.as_uri(), "clone")
    run_git(clone, "lfs", "install", "--local", "--skip-smudge")
    run_git(clone, "lfs", "pull", "--include=model.bin")
    Repository(clone).export_commit("HEAD~1", tmp_path / "base")
    assert (tmp_path / "base" / "model.bin").read_text() == "base model.bin"
    assert (tmp_path / "base" / "corpus.bin").read_text().startswith("version ")


def test_dubious_ownership_error_quotes_safe_directory_command(origin, monkeypatch):
    monkeypatch.chdir(origin)
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "")
    with pytest.raises(UsageError, match=r"`git config --global --add safe\.directory .*origin'?`"):
        Repository.from_working_directory()


def test_error_outside_repository_suggests_compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    with pytest.raises(UsageError, match="`compare`"):
        Repository.from_working_directory()
