"""The parent's interface to worker processes. A worker is suspended whenever it is not serving a call."""

import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol, Self, cast

from nextword_bench.errors import UsageError, WorkerError, WorkerTimeoutError, describe_error
from nextword_bench.system.distributed import get_standalone_environment
from nextword_bench.system.host import is_linux
from nextword_bench.system.redaction import redact_text
from nextword_bench.workers.proxy import MethodCall, MethodProxy
from nextword_bench.workers.server import SHUTDOWN_REQUEST, WorkerConfig
lazy from nextword_bench.workers.fork_backend import acquire_fork_backend
lazy from nextword_bench.workers.spawn_backend import SpawnBackend

_DEFAULT_ENVIRONMENT = {
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # malloc never releases the memory of a loader thread
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # a library can then detect CUDA on import without initializing it
}
_SHUTDOWN_TIMEOUT_S = 5  # for a worker's exit handlers, before SIGKILL
_MAX_POSIX_EXIT_CODE = 255


class BackendError(UsageError):
    """The process that starts workers has exited, so no case can continue."""


class WorkerProcess(Protocol):
    """The operating-system process of a worker."""

    connection: Connection

    def resume(self) -> None:
        """Resume the process and its descendants."""

    def suspend(self) -> None:
        """Suspend the process and its descendants."""

    def interrupt(self) -> None:
        """Make the process abandon its current call and shut down."""

    def kill(self) -> int:
        """Kill the process and its descendants, and return its exit code."""


class ProcessBackend(Protocol):
    """A platform's mechanism for starting worker processes."""

    def start_process(self, extra_preload_module: str | None) -> WorkerProcess: ...
    def close(self) -> None: ...


class WorkerPool:
    """A context manager that starts workers, and terminates all of them on exit."""

    def __init__(
        self, preload_module: str, python: str | None = None, import_paths: Sequence[str] | None = None
    ) -> None:
        """Start the backend, whose processes import `preload_module` before they become workers.

        `python` defaults to this interpreter, and `import_paths` to its `sys.path`.
        """
        python_path = os.pathsep.join(filter(None, sys.path if import_paths is None else import_paths))
        environment = _DEFAULT_ENVIRONMENT | get_standalone_environment() | {"PYTHONPATH": python_path}
        self._config = WorkerConfig(python or sys.executable, environment, preload_module)
        self._backend: ProcessBackend = (
            acquire_fork_backend(self._config) if is_linux() else SpawnBackend(self._config)
        )
        self._live_processes: set[WorkerProcess] = set()
        self._busy_processes: set[WorkerProcess] = set()  # those that have not responded to their last call
        self._printed_warnings: set[str] = set()  # by the workers, which print each only once

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in list(self._live_processes):
            with suppress(BackendError):
                self.terminate_process(process)
        self._backend.close()

    def start_worker[T](self, factory: Callable[[], T], extra_preload_module: str | None = None) -> Worker[T]:
        """Start a process that serves calls to the object that `factory` returns there.

        `factory` is pickled by reference, so a module-level function can create a class that the parent only
        imports lazily. If it raises an exception, every call to the worker raises that.
        `extra_preload_module` is imported once for all workers that name it, if the platform can fork.
        """
        pickled_factory = pickle.dumps(factory)
        with self._translate_backend_errors():
            process = self._backend.start_process(extra_preload_module)
            self._live_processes.add(process)
            process.connection.recv()  # the ready message, after which the process can be suspended
            process.connection.send((Path.cwd(), pickled_factory))
        return Worker(process, self)

    def send_call(self, process: WorkerProcess, call: MethodCall, timeout: float | None) -> Any:
        """Resume `process`, block until it responds to `call`, and suspend it: idle OpenMP threads spin."""
        try:
            self._busy_processes.add(process)
            process.resume()
            process.connection.send((call, self._printed_warnings))
            if not process.connection.poll(timeout):
                self.terminate_process(process)
                raise WorkerTimeoutError(
                    f"timed out: no response in {timeout:g} s; if it is only slow, raise --timeout"
                )
            self._printed_warnings |= process.connection.recv()
            payload = process.connection.recv_bytes()
        except EOFError, OSError:
            self._busy_processes.remove(process)  # an interrupt now would replace its exit code
            raise WorkerError(_describe_exit(self.terminate_process(process))) from None
        self._busy_processes.remove(process)
        process.suspend()
        return _unpickle_response(payload)

    def terminate_process(self, process: WorkerProcess) -> int | None:
        """Shut `process` down, kill what remains, and return its exit code, or None if it had ended."""
        if process not in self._live_processes:
            return None
        self._live_processes.remove(process)
        with self._translate_backend_errors(), process.connection:
            try:
                self._request_shutdown(process)
            finally:  # also on a second Ctrl-C
                exit_code = process.kill()
        return exit_code

    def _request_shutdown(self, process: WorkerProcess) -> None:
        """Wait until `process` has run its exit handlers, which closes its end of the connection."""
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        with suppress(EOFError, OSError):
            process.resume()
            if process in self._busy_processes:
                self._busy_processes.remove(process)
                process.interrupt()
            else:
                process.connection.send_bytes(SHUTDOWN_REQUEST)
            while process.connection.poll(max(0, deadline - time.monotonic())):
                process.connection.recv_bytes()

    @contextmanager
    def _translate_backend_errors(self) -> Iterator[None]:
        try:
            yield
        except EOFError, ConnectionError:
            raise BackendError(
                f"the process that starts workers died; check that {self._config.python} has "
                "nextword-bench's dependencies, and can `import torch, transformers`"
            ) from None


class Worker[T]:
    """A handle to an object of type `T` in a worker process."""

    def __init__(self, process: WorkerProcess, pool: WorkerPool) -> None:
        self._process = process
        self._pool = pool

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def get_proxy(self, timeout: float | None) -> T:
        """Return a proxy whose methods run in the worker, each within `timeout` seconds if that is given.

        A call re-raises a `UsageError`. Any other exception, a timeout or a crash raises `WorkerError`.
        """
        return cast(T, MethodProxy(partial(self._pool.send_call, self._process, timeout=timeout)))

    def close(self) -> None:
        """Terminate the process, unless it has already ended."""
        self._pool.terminate_process(self._process)


class RestartingWorker[T]:
    """A worker that starts on its first call, and again on the first call after a `WorkerError`."""

    def __init__(
        self, pool: WorkerPool, factory: Callable[[], T], extra_preload_module: str | None = None
    ) -> None:
        self._start_worker = partial(pool.start_worker, factory, extra_preload_module)
        self._worker: Worker[T] | None = None

    @property
    def proxy(self) -> T:
        """A proxy without a timeout, which remains valid across restarts."""
        return cast(T, MethodProxy(self._send_call))

    def _send_call(self, call: MethodCall) -> Any:
        if self._worker is None:
            self._worker = self._start_worker()
        try:
            return call.apply_to(self._worker.get_proxy(timeout=None))
        except WorkerError:
            self._worker.close()
            self._worker = None
            raise


def _unpickle_response(payload: bytes) -> Any:
    """Return the result in `payload`, or raise the exception in it."""
    try:
        response = pickle.loads(payload)
    except Exception as error:
        raise WorkerError(f"its result cannot be unpickled: {describe_error(error, redact_text)}") from None
    if isinstance(response, Exception):
        raise response
    return response


def _describe_exit(exit_code: int | None) -> str:
    """Return the cause of a crash. A negative `exit_code` is the number of the fatal signal."""
    if exit_code is not None and exit_code > _MAX_POSIX_EXIT_CODE:  # a Windows status code
        return f"crashed: the worker exited with code {exit_code:#x}"
    if exit_code is None or exit_code >= 0:
        return f"crashed: the worker exited with code {exit_code}"
    signal_name = signal.Signals(-exit_code).name
    if signal_name == "SIGKILL":
        return "killed by SIGKILL, most likely out of memory"
    return f"crashed with {signal_name} ({signal.strsignal(-exit_code)})"
