"""A wrapper for the `git` command."""

import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def run_git(
    *arguments: str, cwd: Path | None = None, environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run git in `cwd` with the additional variables in `environment`, and capture its output.

    The caller checks the exit code. FileNotFoundError is raised if git is not installed.
    """
    return subprocess.run(
        ["git", "--no-optional-locks", *arguments],  # so that queries never rewrite the user's index
        cwd=cwd,
        env={**os.environ, **(environment or {})},
        capture_output=True,
        encoding="utf-8",  # git prints paths in UTF-8, on Windows too
        errors="surrogateescape",
    )


def get_git_state() -> tuple[str | None, bool | None]:
    """Return the current directory's commit and whether tracked files differ from it.

    Both are None outside a repository, before the first commit, or if git is not installed.
    """
    with suppress(OSError):
        head = run_git("rev-parse", "HEAD")
        if head.returncode == 0:
            status = run_git("status", "--porcelain", "--untracked-files=no")
            if status.returncode == 0:
                return head.stdout.strip(), bool(status.stdout.strip())
    return None, None
