"""The exceptions that cross a process or package boundary, and the functions that format them."""

import difflib
import os
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

_MAX_MESSAGE_LENGTH = 300
_OUT_OF_MEMORY_PHRASES = ("allocate memory", "out of memory")


class UsageError(ValueError):
    """The input is invalid. The message is one line that gives the cause and the next step."""


class UnsupportedError(UsageError):
    """The settings are individually valid but incompatible. In a run, the case is skipped."""


class MissingDeviceError(UnsupportedError):
    """The device is absent. The case is skipped, or fails under `--strict`."""


class DecoderNotFoundError(UsageError):
    """A custom decoder's file, module or name does not exist. At a guard's base, the case is then `new`."""


class RegressionError(AssertionError):
    """A guard or a comparison failed. The message has the failing verdicts and the path of the report."""


class WorkerError(Exception):
    """A worker raised an exception, timed out or crashed. The message is the cause, in one line."""


class WorkerTimeoutError(WorkerError):
    """A worker did not respond within its timeout, and was terminated."""


CALL_ERRORS = (WorkerError, UsageError)  # everything that a call to a worker may raise


def format_install_hint(*packages: str) -> str:
    """Return the instruction to install an extra's `packages`, which also works without a clone."""
    return f"run: pip install {' '.join(packages)}"


def make_unknown_name_error(
    kind: str, name: str, valid_names: Iterable[str], alternative: str = ""
) -> UsageError:
    """Return the error for a misspelled `name` of the given `kind`, such as "decoder".

    The message suggests the closest of `valid_names`, or else lists them all, followed by `alternative`.
    """
    choices = list(valid_names)
    if matches := difflib.get_close_matches(name, choices, n=1):
        return UsageError(f"unknown {kind} {name!r}; did you mean {matches[0]!r}?")
    return UsageError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}{alternative}")


def describe_error(error: BaseException, redact: Callable[[str], str]) -> str:
    """Return one line with the type and message of `error`, and its last location in user code.

    `redact` removes secrets from the message. It runs before truncation, which could split a secret.
    """
    message = " ".join(redact(str(error)).split())[:_MAX_MESSAGE_LENGTH]
    description = f"{type(error).__name__}: {message}" if message else type(error).__name__
    if isinstance(error, MemoryError) or any(phrase in message for phrase in _OUT_OF_MEMORY_PHRASES):
        description = f"out of memory: {description}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if _is_user_file(frame.filename):
            return f"{description} (at {Path(frame.filename).name}:{frame.lineno})"
    return description


def _is_user_file(file_name: str) -> bool:
    """Return whether `file_name` is outside the standard library, installed packages and this package."""
    standard_library = str(Path(os.__file__).parent)
    if file_name.startswith((standard_library, "<")):
        return False
    return {"site-packages", "nextword_bench"}.isdisjoint(Path(file_name).parts)
