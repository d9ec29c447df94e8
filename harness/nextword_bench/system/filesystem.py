"""Atomic writes, checks of output directories, and error messages for a full or read-only disk."""

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from nextword_bench.errors import UsageError

ADVICE_BY_ERRNO = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "free some space"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "make it writable"),
}
WRITE_PROBE_BYTES = 1_000_000  # approximately the size of a report with its charts
_DEFAULT_ADVICE = ", or name another --out"


@contextmanager
def translate_write_errors(path: Path, advice: str = _DEFAULT_ADVICE) -> Iterator[None]:
    """Convert an OSError into a UsageError whose message names `path` and ends with `advice`.

    In nested contexts the outermost one determines the message, because it has the path that the user gave.
    """
    try:
        yield
    except (OSError, UsageError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        errno_advice = ADVICE_BY_ERRNO.get(cause.errno or errno.ENOSPC, "fix that")
        reason = cause.strerror or cause
        raise UsageError(f"cannot write to {path}: {reason}; {errno_advice}{advice}") from cause


def check_writable(path: Path, advice: str = _DEFAULT_ADVICE) -> None:
    """Raise UsageError unless a temporary file can be written in `path` or its nearest existing ancestor."""
    with translate_write_errors(path, advice):
        directory = path.absolute()
        if not directory.is_dir():
            directory = next(filter(os.path.exists, directory.parents), directory)
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(os.urandom(WRITE_PROBE_BYTES))  # some file systems allocate no blocks for zeros


def check_output_directory(
    directory: Path, conflicts: Mapping[str, str], replaceable: Collection[str] = ()
) -> None:
    """Raise UsageError unless `directory`, which need not exist, is writable and has no conflicting entry.

    `conflicts` maps glob patterns to error messages, in which `{directory}`, `{path}` and `{name}` stand for
    the directory, the matching entry and its name. Entries named in `replaceable` do not conflict.
    """
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} already exists and is a file; give --out a directory")
    for pattern, message in conflicts.items():
        for path in directory.glob(pattern):
            if path.name not in replaceable:
                raise UsageError(message.format(directory=directory, path=path, name=path.name))
    check_writable(directory)


@contextmanager
def replace_atomically(path: Path, *, exclusive: bool = False, sync: bool = False) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or a directory, and then rename it to `path`.

    Readers see either the old content or the new, even after a crash or with concurrent writers. The
    temporary path has the same name as `path`, in a hidden sibling directory that is removed afterwards. The
    parent of `path` must exist, and a directory can replace only an empty directory.

    `exclusive` states that no other process writes `path`, so that the temporary files of a killed writer can
    be removed. With `sync`, a file is flushed to the disk before it is renamed.
    """
    unique_suffix = "" if exclusive else f".{uuid.uuid4().hex[:8]}"
    staging_directory = path.with_name(f".{path.name}{unique_suffix}.partial")
    temporary_path = staging_directory / path.name
    if exclusive:
        shutil.rmtree(staging_directory, ignore_errors=True)
    try:
        staging_directory.mkdir()
        yield temporary_path
        if sync:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        if temporary_path.is_dir() and path.is_dir():
            path.rmdir()  # Windows cannot rename onto a directory, even an empty one
        temporary_path.replace(path)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file at `path` with `data` atomically."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)
