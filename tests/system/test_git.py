"""The commit and the dirty flag that a run records."""

from git_helpers import commit_all, run_git
from nextword_bench.system.git import get_git_state


def test_git_state_counts_only_tracked_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert get_git_state() == (None, None)

    (tmp_path / "tracked").write_text("old")
    commit_all(tmp_path)
    commit = run_git(tmp_path, "rev-parse", "HEAD")
    (tmp_path / "untracked").touch()
    assert get_git_state() == (commit, False)
    (tmp_path / "tracked").write_text("modified")
    assert get_git_state() == (commit, True)

    monkeypatch.setenv("PATH", "")  # git is not installed
    assert get_git_state() == (None, None)
