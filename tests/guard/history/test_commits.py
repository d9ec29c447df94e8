"""Tests of the resolution of GOOD..BAD."""

import pytest

from git_helpers import run_git
from nextword_bench.errors import UsageError
from nextword_bench.guard.history.commits import list_commits
from nextword_bench.guard.repository import Repository


@pytest.fixture
def repository(origin):
    """The commits Base, Two, Three and Merge on main. The merged branch `topic` has Side and Tip."""
    run_git(origin, "checkout", "-q", "topic")
    for subject in ("Side", "Tip"):
        run_git(origin, "commit", "--allow-empty", "-m", subject)
    run_git(origin, "checkout", "-q", "main")
    run_git(origin, "merge", "--no-ff", "-m", "Merge", "topic")
    return Repository(origin)


def list_subjects(repository, revision_range):
    return [commit.subject for commit in list_commits(repository, revision_range)]


def test_merge_is_one_commit_with_range_of_its_branch(repository):
    assert list_subjects(repository, "main~3..") == ["Base", "Two", "Three", "Merge"]
    *others, merge = list_commits(repository, "main~3..main")
    assert not any(commit.merged_range for commit in others)
    assert list_subjects(repository, merge.merged_range) == ["Two", "Side", "Tip"]


def test_range_that_starts_on_merged_branch(repository):
    assert list_subjects(repository, "topic~1..main") == ["Side", "Tip", "Merge"]


@pytest.mark.parametrize(
    ("revision_range", "message"),
    [
        ("main", "write GOOD..BAD"),
        ("..main", "write GOOD..BAD"),
        ("topic...main", "write GOOD..BAD"),
        ("main..HEAD", "are the same commit"),
        ("unknown..main", "cannot resolve 'unknown'"),
        ("main..main~2", "older commit first: main~2..main"),
        ("topic..main~1", r"topic is not an ancestor of main~1; start at their merge base: \w{7}..main~1"),
    ],
)
def test_invalid_range(repository, revision_range, message):
    with pytest.raises(UsageError, match=message):
        list_commits(repository, revision_range)
