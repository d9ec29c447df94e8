"""Checking, creating and locating result directories, including `reports/latest`."""

import itertools
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from nextword_bench.system.filesystem import (
    check_output_directory,
    check_writable,
    translate_write_errors,
    write_atomically,
)
from nextword_bench.system.paths import PathLike, expand_user

REPORTS_DIRECTORY = Path("reports")
LATEST_LINK = REPORTS_DIRECTORY / "latest"

SOURCES_FILE = "sources.json"  # marks a directory that `report` built from other directories
DATA_FILES = (
    *("samples.csv", "results.csv", "run.json", "benchmark.json", "micro.json"),
    *("verdicts.csv", "verdicts.json", "pairs.csv", "junit.xml"),
)

_RUN_CONFLICT = "{directory} already holds a run; choose another --out, or finish that one with --resume"
_FILE_CONFLICT = "{path} could be overwritten; choose a new or empty directory for --out"
_DEFAULT_CONFLICTS = {
    "run.json": _RUN_CONFLICT,
    **dict.fromkeys((name for name in DATA_FILES if name != "run.json"), _FILE_CONFLICT),
    **dict.fromkeys((SOURCES_FILE, "index.html", "summary.md", "*.png"), _FILE_CONFLICT),
}

_REDIRECT_PAGE = """<!doctype html><meta name="latest-run" content="{0}"><title>The latest run</title>
<meta http-equiv="refresh" content="0; url=../{0}/index.html"><a href="../{0}/index.html">{0}</a>
"""
_REDIRECT_PATTERN = re.compile(rb'<!doctype html><meta name="latest-run" content="([\w-]+)">')


def check_result_directory(
    directory: Path | None, conflicts: Mapping[str, str] | None = None, replaceable: Collection[str] = ()
) -> None:
    """Raise UsageError if `directory` is not writable, or if a result file in it could be overwritten.

    None stands for a new directory under `reports`. `conflicts` are checked before the standard result files;
    they and `replaceable` are as in `check_output_directory`.
    """
    if directory is None:
        check_writable(REPORTS_DIRECTORY)
        return
    all_conflicts = dict(conflicts or {})
    for pattern, message in _DEFAULT_CONFLICTS.items():
        all_conflicts.setdefault(pattern, message)
    check_output_directory(directory, all_conflicts, replaceable)


def create_result_directory(directory: Path | None, prefix: str = "") -> Path:
    """Create and return `directory`. For None, use a new one under `reports`: `prefix` and a timestamp."""
    with translate_write_errors(directory or REPORTS_DIRECTORY):
        if directory is None:
            return _create_dated_directory(prefix)
        directory.mkdir(parents=True, exist_ok=True)
        return directory


def write_result_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, which maps names to contents, into `directory`: in order, and every file atomically."""
    with translate_write_errors(directory):
        for name, data in files.items():
            write_atomically(directory / name, data)


def resolve_run_directory(directory: PathLike) -> Path:
    """Expand `directory` and dereference `latest`, so that the path stays valid when a newer run starts."""
    path = expand_user(directory)
    if path.name == LATEST_LINK.name:
        with suppress(OSError):
            if path.is_symlink():
                return path.parent / path.readlink()
            return path.parent / (_read_redirect_target(path) or path.name)
    return path


def update_latest_link(run_directory: Path) -> None:
    """Point `reports/latest` to `run_directory`, which is in `reports`.

    Where symbolic links are not permitted, `latest` is a directory with a page that redirects to the run. A
    file or directory named `latest` that the user created is not modified.
    """
    if LATEST_LINK.is_symlink() or not LATEST_LINK.exists():
        temporary_link = run_directory.with_name(f".{run_directory.name}.link")
        try:
            temporary_link.symlink_to(run_directory.name, target_is_directory=True)
            temporary_link.replace(LATEST_LINK)
            return
        except OSError:  # for example on Windows without developer mode
            for stale_link in filter(Path.is_symlink, (temporary_link, LATEST_LINK)):
                stale_link.unlink(missing_ok=True)
            LATEST_LINK.mkdir(exist_ok=True)
    if LATEST_LINK.is_dir() and (not any(LATEST_LINK.glob("[!.]*")) or _read_redirect_target(LATEST_LINK)):
        write_atomically(LATEST_LINK / "index.html", _REDIRECT_PAGE.format(run_directory.name).encode())


def _create_dated_directory(prefix: str) -> Path:
    REPORTS_DIRECTORY.mkdir(exist_ok=True)
    name = prefix + datetime.now().strftime("%Y-%m-%d-%H%M%S")
    for attempt in itertools.count(1):
        directory = REPORTS_DIRECTORY / (name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


def _read_redirect_target(directory: Path) -> str | None:
    """Return the name of the run to which the page in `directory` redirects, if there is such a page."""
    page = directory / "index.html"
    match = _REDIRECT_PATTERN.match(page.read_bytes()) if page.is_file() else None
    return match[1].decode() if match else None
