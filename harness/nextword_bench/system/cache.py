"""Directories that are built once and stored in the user's cache directory."""

import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from nextword_bench.system.filesystem import check_writable, replace_atomically, translate_write_errors

_APPLICATION_NAME = "nextword-bench"
CACHE_ADVICE = ", or set XDG_CACHE_HOME to another directory"


def get_cache_directory() -> Path:
    """Return this package's cache directory. `XDG_CACHE_HOME` relocates it on every operating system."""
    cache_home = os.environ.get("XDG_CACHE_HOME")
    return Path(cache_home, _APPLICATION_NAME) if cache_home else user_cache_path(_APPLICATION_NAME)


def get_or_build_directory(
    name: str, build: Callable[[Path], None], is_complete: Callable[[Path], bool]
) -> Path:
    """Return the cached directory `name`, and build it first unless `is_complete` accepts it.

    `build` must create the path that it receives, which is then renamed atomically. Other processes wait on a
    lock in the meantime.
    """
    directory = get_cache_directory() / name
    if is_complete(directory):
        return directory
    check_writable(directory.parent, CACHE_ADVICE)
    with translate_write_errors(directory.parent, CACHE_ADVICE):
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{directory}.lock"):
            if not is_complete(directory):
                with replace_atomically(directory, exclusive=True) as temporary_path:
                    if directory.exists():  # it is corrupt; remove it along with the temporary files
                        directory.rename(f"{temporary_path}.corrupt")
                    build(temporary_path)
    return directory
