"""Wrappers for stdout and stderr that defer write errors, so that a command still writes its files."""

import errno
import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from nextword_bench.errors import UsageError

_BROKEN_PIPE_ERRNOS = (errno.EPIPE, errno.EINVAL)  # for example after `| head`; Windows reports EINVAL


class _NonRaisingStream(io.FileIO):
    """A raw stream that ignores a broken pipe, and stores any other write error in `error`."""

    error: OSError | None = None

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _BROKEN_PIPE_ERRNOS:
                self.error = error
            return len(data)


@contextmanager
def defer_output_errors() -> Iterator[None]:
    """Escape unencodable characters, ignore broken pipes, and raise other errors of stdout on exit."""
    with ExitStack() as stack:
        stdout = _wrap_stream(stack, sys.stdout, sys.__stdout__, redirect_stdout)
        _wrap_stream(stack, sys.stderr, sys.__stderr__, redirect_stderr)
        yield
    if stdout and stdout.error:
        raise UsageError(f"cannot write the output: {stdout.error.strerror}; send it elsewhere")


def _wrap_stream(
    stack: ExitStack, stream: TextIO, original_stream: TextIO | None, redirect: Any
) -> _NonRaisingStream | None:
    """Redirect `stream` until `stack` is closed. Return None if it is a terminal or is already redirected."""
    if stream is not original_stream or not isinstance(stream, io.TextIOWrapper):
        return None  # it belongs to a notebook or to the caller
    stream.reconfigure(errors="backslashreplace")
    if stream.isatty():
        return None
    raw_stream = _NonRaisingStream(stream.fileno(), "w", closefd=False)
    text_stream = io.TextIOWrapper(
        io.BufferedWriter(raw_stream), stream.encoding, stream.errors, line_buffering=True
    )
    stack.callback(text_stream.flush)
    stack.enter_context(redirect(text_stream))
    return raw_stream
