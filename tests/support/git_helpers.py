"""Helpers that create git repositories for tests."""

import subprocess

_IDENTITY_OPTIONS = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]


def run_git(directory, *arguments):
    """Run git in `directory` with a fixed identity, and return its output."""
    return subprocess.check_output(["git", *_IDENTITY_OPTIONS, *arguments], cwd=directory, text=True).strip()


def commit_all(directory):
    """Commit every file in `directory`, which becomes a repository if it is none."""
    run_git(directory, "init", "-q", "-b", "main")
    run_git(directory, "add", ".")
    run_git(directory, "commit", "-qm", "Base")
