"""The macOS and Windows backend, where each worker is a fresh interpreter that psutil controls."""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener

import psutil

from nextword_bench.system.processes import apply_to_processes
from nextword_bench.workers import server
from nextword_bench.workers.server import WorkerConfig


class SpawnBackend:
    """Starts workers, and a watchdog that kills them when the parent exits: a suspended one cannot notice."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._watchdog = self._spawn_interpreter("watchdog")

    def start_process(self, extra_preload_module: str | None) -> SpawnedProcess:
        """Start a worker. It shares no imports, so preloading `extra_preload_module` would save nothing."""
        process = self._spawn_interpreter("worker", self._config.preload_module)
        authentication_key = secrets.token_hex()
        _write_line(self._watchdog, str(process.pid))
        _write_line(process, authentication_key)
        assert process.stdin is not None
        assert process.stdout is not None
        with process.stdin, process.stdout:
            address = process.stdout.readline().strip()
        if not address:
            raise EOFError
        return SpawnedProcess(Client(address, authkey=authentication_key.encode()), process)

    def close(self) -> None:
        self._watchdog.communicate()

    def _spawn_interpreter(self, *arguments: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [self._config.python, "-P", "-m", __name__, *arguments],
            env=self._config.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,
        )


class SpawnedProcess:
    """A worker process that is a direct child of the parent."""

    def __init__(self, connection: Connection, process: subprocess.Popen[str]) -> None:
        self.connection = connection
        self._process = process
        self._root = psutil.Process(process.pid)
        self._suspended_processes: list[psutil.Process] = []

    def resume(self) -> None:
        apply_to_processes(psutil.Process.resume, self._suspended_processes)

    def suspend(self) -> None:
        self._suspended_processes = _list_process_tree(self._root)
        apply_to_processes(psutil.Process.suspend, self._suspended_processes)

    def interrupt(self) -> None:
        self._process.terminate()  # on Windows this kills it, without exit handlers

    def kill(self) -> int:
        # A crash orphans the children, which are then known only from the last suspension.
        processes = {*self._suspended_processes, *_list_process_tree(self._root)}
        apply_to_processes(psutil.Process.kill, processes)
        return self._process.wait()


def _write_line(process: subprocess.Popen[str], line: str) -> None:
    print(line, file=process.stdin, flush=True)


def _list_process_tree(root: psutil.Process) -> list[psutil.Process]:
    """Return `root` and its descendants. On Windows, an environment's python.exe starts the real one."""
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _run_watchdog() -> None:
    """Read pids from stdin until the parent closes it, then kill those processes and their descendants."""
    workers = []
    for line in sys.stdin:
        with suppress(psutil.NoSuchProcess):
            workers.append(psutil.Process(int(line)))  # psutil detects a pid that has been reused
    for worker in workers:
        apply_to_processes(psutil.Process.kill, _list_process_tree(worker))


def _run_worker(preload_module: str) -> None:
    """Read an authentication key from stdin, print the address of a listener, and serve its first client."""
    parent_pipe = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # a decoder's output stays out of the result table
    authentication_key = input().encode()
    server.preload_libraries(preload_module)
    with Listener(authkey=authentication_key) as listener:
        with parent_pipe:
            print(listener.address, file=parent_pipe)
        connection = listener.accept()
    server.serve_parent(connection)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and then terminates its workers
    if sys.argv[1] == "watchdog":
        _run_watchdog()
    else:
        _run_worker(sys.argv[2])
