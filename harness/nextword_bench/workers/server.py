"""The main loop of a worker process, which creates one object and serves calls to its methods."""

import atexit
import gc
import os
import pickle
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn, TextIO

import psutil

from nextword_bench.errors import (
    DecoderNotFoundError,
    MissingDeviceError,
    UnsupportedError,
    UsageError,
    WorkerError,
    describe_error,
)
from nextword_bench.system.processes import apply_to_processes, find_descendants
from nextword_bench.system.redaction import redact_text
from nextword_bench.workers.proxy import MethodCall

SHUTDOWN_REQUEST = b""
_DESCENDANT_EXIT_TIMEOUT_S = 1
# Keyed by name, because the checkout that a guard measures has its own copy of each class.
_USAGE_ERRORS = {
    (error_type.__module__, error_type.__name__): error_type
    for error_type in (UsageError, UnsupportedError, MissingDeviceError, DecoderNotFoundError)
}

_connection: Connection  # to the parent; set only in a worker
_suspended_s = 0.0
_printed_warnings: set[str] = set()  # by any worker of the pool, as far as the parent has told this one


class WorkerConfig(NamedTuple):
    """The settings with which a backend starts worker processes."""

    python: str
    environment: dict[str, str]
    preload_module: str


class _Shutdown(BaseException):
    """The exception that unwinds a worker on a shutdown request or SIGTERM."""

    def __init__(self, exit_code: int = 0) -> None:
        self.exit_code = exit_code


def preload_libraries(module_name: str) -> None:
    """Import `module_name` before any call, so that no measurement includes its time or its memory."""
    gc.disable()  # the imports create no garbage, and scanning them takes a second
    import_module(module_name)
    gc.freeze()
    gc.enable()


def serve_parent(connection: Connection) -> NoReturn:
    """Send the ready message on `connection`, serve calls until shutdown, and exit the process."""
    global _connection
    _connection = connection
    sys.dont_write_bytecode = True  # or __pycache__ would appear beside the user's files
    warnings.showwarning = _print_new_warning
    worker_pid, exit_code = os.getpid(), 1
    try:
        signal.signal(signal.SIGTERM, _raise_shutdown)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=_detach_forked_child)
        connection.send(None)
        _serve_calls()
    except _Shutdown as shutdown:
        exit_code = shutdown.exit_code
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    try:
        if os.getpid() == worker_pid:
            _run_exit_handlers()
    finally:
        os._exit(exit_code)  # interpreter finalization would spend a second on the libraries' objects


def suspend_call() -> None:
    """Respond with None from inside a method, and block until the parent's next call resumes it."""
    global _suspended_s
    start_s = time.perf_counter()
    _send_response(None)
    _receive_payload()  # not unpickled: a guard's base has other classes under the same module names
    _suspended_s += time.perf_counter() - start_s


def get_suspended_seconds() -> float:
    """Return the total time that this worker has spent in `suspend_call`."""
    return _suspended_s


def _serve_calls() -> NoReturn:
    target = _capture_errors(_create_target)

    def serve_call() -> Any:
        call: MethodCall
        call, printed_warnings = pickle.loads(_receive_payload())
        _printed_warnings.update(printed_warnings)
        return target if isinstance(target, Exception) else call.apply_to(target)

    while True:
        response = _capture_errors(serve_call)
        with suppress(OSError):  # a closed pipe
            sys.stdout.flush()
        _send_response(response)


def _send_response(response: object) -> None:
    """Send the printed warnings, and then `response`."""
    _connection.send(_printed_warnings)
    _connection.send_bytes(_pickle_response(response))


def _print_new_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    """Print a warning at once, since the call may crash, unless a worker has already printed it."""
    text = warnings.formatwarning(message, category, filename, lineno, line)
    if text not in _printed_warnings:
        _printed_warnings.add(text)
        print(text, end="", file=file or sys.stderr, flush=True)


def _create_target() -> object:
    """Call the factory in the parent's first message, in the parent's working directory."""
    working_directory, pickled_factory = pickle.loads(_receive_payload())
    os.chdir(working_directory)
    factory = pickle.loads(pickled_factory)
    return factory()


def _receive_payload() -> bytes:
    """Return the parent's next message, or raise `_Shutdown` if it requests that or has exited."""
    try:
        payload = _connection.recv_bytes()
    except EOFError, OSError:
        raise _Shutdown from None
    if payload == SHUTDOWN_REQUEST:
        raise _Shutdown
    return payload


def _pickle_response(response: object) -> bytes:
    try:
        return pickle.dumps(response)
    except Exception as error:
        cause = describe_error(error, redact_text)
        return pickle.dumps(WorkerError(f"its result cannot be pickled: {cause}"))


def _capture_errors(function: Callable[[], Any]) -> Any:
    """Return the result of `function`, or its exception in a form that can be pickled."""
    try:
        return function()
    except _Shutdown:
        raise
    except BaseException as error:  # including sys.exit() in a decoder
        for base in type(error).__mro__:
            if error_type := _USAGE_ERRORS.get((base.__module__, base.__name__)):
                return error_type(str(error))
        # Redacted in this process, whose environment may hold secrets that the parent's does not.
        return WorkerError(describe_error(error, redact_text))


def _raise_shutdown(signal_number: int, frame: object) -> NoReturn:
    raise _Shutdown(128 + signal_number)


def _detach_forked_child() -> None:
    _connection.close()  # or a decoder's children would keep it open, and hide a crash from the parent
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _run_exit_handlers() -> None:
    """Run finalizers and atexit handlers, then give the remaining descendants SIGTERM and time to exit."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    gc.collect()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    # multiprocessing's tracker ignores SIGTERM, and unlinks leaked shared memory once the others have exited.
    tracker: Any = resource_tracker._resource_tracker
    descendants = [process for process in find_descendants(os.getpid()) if process.pid != tracker._pid]
    apply_to_processes(psutil.Process.terminate, descendants)
    _, remaining_processes = psutil.wait_procs(descendants, timeout=_DESCENDANT_EXIT_TIMEOUT_S)
    apply_to_processes(psutil.Process.kill, remaining_processes)
    tracker._stop()
