"""The base selection of the example workflow, run on clones of temporary repositories."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from git_helpers import commit_all, run_git

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs bash")

WORKFLOW = yaml.safe_load((Path(__file__).parents[2] / "bench" / "github-workflow.yml").read_text())
(SCRIPT,) = (step["run"] for step in WORKFLOW["jobs"]["guard"]["steps"] if step.get("id") == "base")
NO_COMMIT = "0" * 40


def select_base(origin, before, branch="main"):
    """Clone `origin` without its unreachable objects, as actions/checkout does, and return the base."""
    clone, output_file = origin.with_name("clone"), origin.with_name("output")
    run_git(origin.parent, "clone", "-q", "--branch", branch, origin.as_uri(), clone)
    variables = {"BEFORE": before, "DEFAULT_BRANCH": "main", "GITHUB_OUTPUT": str(output_file)}
    subprocess.run(["bash", "-e", "-c", SCRIPT], cwd=clone, env=os.environ | variables, check=True)
    return output_file.read_text().strip().removeprefix("commit=")


def add_commits(origin, *messages):
    for message in messages:
        run_git(origin, "commit", "--allow-empty", "-qm", message)


def test_push_of_several_commits_uses_previous_tip(origin):
    before = run_git(origin, "rev-parse", "HEAD~2")
    assert select_base(origin, before) == before


def test_pull_request_uses_its_target(origin):
    target = run_git(origin, "rev-parse", "main")
    run_git(origin, "switch", "-q", "topic")
    add_commits(origin, "Change")
    run_git(origin, "switch", "-qc", "merge", "main")
    run_git(origin, "merge", "-q", "--no-ff", "topic", "-m", "Merge")
    assert select_base(origin, "", "merge") == target


def test_force_push_fetches_previous_tip(origin):
    before = run_git(origin, "rev-parse", "HEAD")
    run_git(origin, "commit", "--amend", "--allow-empty", "-qm", "Amended")
    assert select_base(origin, before) == before


@pytest.mark.parametrize("before", [NO_COMMIT, "1" * 40], ids=["first_push", "previous_tip_is_gone"])
class TestWithoutPreviousTip:
    def test_default_branch_uses_parent(self, origin, before):
        assert select_base(origin, before) == run_git(origin, "rev-parse", "HEAD~1")

    def test_other_branch_uses_merge_base(self, origin, before):
        run_git(origin, "switch", "-q", "topic")
        add_commits(origin, "First change", "Second change")
        assert select_base(origin, before, "topic") == run_git(origin, "rev-parse", "main~1")

    def test_first_commit_has_no_base(self, tmp_path, before):
        origin = tmp_path / "origin"
        origin.mkdir()
        (origin / "README.md").touch()
        commit_all(origin)
        assert select_base(origin, before) == ""
