import pytest

from git_helpers import commit_all, run_git


@pytest.fixture
def origin(tmp_path):
    """A repository with three commits on main, and a branch `topic` at the second."""
    directory = tmp_path / "origin"
    directory.mkdir()
    (directory / ".gitattributes").write_text("module.py export-ignore\n")
    (directory / "module.py").write_text("1")
    commit_all(directory)
    run_git(directory, "commit", "--allow-empty", "-m", "Two")
    run_git(directory, "branch", "topic")
    run_git(directory, "commit", "--allow-empty", "-m", "Three")
    return directory
