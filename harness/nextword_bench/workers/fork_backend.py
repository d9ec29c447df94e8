"""The Linux backend, which forks workers from a server and controls them by signals to their groups."""

import atexit
import os
import signal
import socket
import struct
import subprocess
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from nextword_bench.system.processes import apply_to_processes, find_descendants
from nextword_bench.workers import fork_server
from nextword_bench.workers.fork_server import (
    CHILD_SERVER_REQUEST,
    FORK_REQUEST,
    IDLE_REQUEST,
    MESSAGE,
    REUSE_REQUEST,
)
from nextword_bench.workers.server import WorkerConfig

_STDERR_FD = 2  # where workers print, so that a decoder's output stays out of the result table
_MAX_IDLE_SERVERS = 1  # each holds the memory of torch and transformers


class _ServerConnection:
    """The parent's end of a fork server's control socket."""

    def __init__(self, control_socket: socket.socket) -> None:
        self.socket = control_socket
        self._is_synchronized = True  # false once Ctrl-C has come between a request and its response

    def send_request(self, request: int, *descriptors: int) -> int:
        """Send `request` with `descriptors`, and return the response. Raise EOFError if the server exited."""
        was_synchronized, self._is_synchronized = self._is_synchronized, False
        try:
            socket.send_fds(self.socket, [MESSAGE.pack(request)], descriptors)
            response = int(MESSAGE.unpack(self.socket.recv(MESSAGE.size))[0])
        except OSError, struct.error:
            raise EOFError from None
        self._is_synchronized = was_synchronized
        return response

    def try_reuse(self) -> bool:
        """Return whether the server is still running, and none of its imported files has changed."""
        try:
            return self._is_synchronized and self.send_request(REUSE_REQUEST) == 0
        except EOFError:
            return False

    def start_child_server(self, preload_module: str) -> _ServerConnection:
        """Fork a server that also imports `preload_module`."""
        control_socket, server_socket = socket.socketpair()
        with server_socket, Connection(os.dup(control_socket.fileno())) as connection:
            connection.send(preload_module)
            self.send_request(CHILD_SERVER_REQUEST, server_socket.fileno())
        return _ServerConnection(control_socket)


class ForkServerBackend:
    """The client of one fork server, which preloads the libraries in the background."""

    def __init__(self, config: WorkerConfig) -> None:
        self._inherited_state = _get_inherited_state(config)
        control_socket, server_socket = socket.socketpair()
        self._connection = _ServerConnection(control_socket)
        self._child_connections: dict[str, _ServerConnection] = {}  # by additional preload module
        server_pipe_fd, self._pipe_fd = os.pipe()
        with server_socket:
            descriptors = [server_socket.fileno(), server_pipe_fd]
            arguments = [*map(str, descriptors), config.preload_module]
            self._server = subprocess.Popen(
                [config.python, "-P", "-m", fork_server.__name__, *arguments],
                pass_fds=descriptors,
                env=config.environment,
                stdin=subprocess.DEVNULL,
                stdout=_STDERR_FD,
                start_new_session=True,
            )
        os.close(server_pipe_fd)

    def start_process(self, extra_preload_module: str | None) -> ForkedProcess:
        server = self._get_server(extra_preload_module)
        parent_socket, worker_socket = socket.socketpair()
        worker_pipe_fd, pipe_fd = os.pipe()
        with worker_socket:
            pid = server.send_request(FORK_REQUEST, worker_socket.fileno(), worker_pipe_fd, _STDERR_FD)
        os.close(worker_pipe_fd)
        return ForkedProcess(Connection(parent_socket.detach()), pid, pipe_fd, server)

    def close(self) -> None:
        """Leave the server idle for a while, so that a notebook's next run does not repeat the imports."""
        _idle_backends.append(self)
        _kill_idle_servers(keep_count=_MAX_IDLE_SERVERS)
        with suppress(OSError):
            self._connection.socket.sendall(MESSAGE.pack(IDLE_REQUEST))

    def try_reuse(self, config: WorkerConfig) -> bool:
        """Return whether the idle server is still running, and is equivalent to a new one with `config`."""
        return self._inherited_state == _get_inherited_state(config) and all(
            connection.try_reuse() for connection in (self._connection, *self._child_connections.values())
        )

    def kill_server(self) -> None:
        os.close(self._pipe_fd)
        for connection in (self._connection, *self._child_connections.values()):
            connection.socket.close()  # on which a child server exits
        self._server.kill()
        self._server.wait()

    def _get_server(self, extra_preload_module: str | None) -> _ServerConnection:
        if extra_preload_module is None:
            return self._connection
        if extra_preload_module not in self._child_connections:
            connection = self._connection.start_child_server(extra_preload_module)
            self._child_connections[extra_preload_module] = connection
        return self._child_connections[extra_preload_module]


class ForkedProcess:
    """A worker process that leads its own process group."""

    def __init__(self, connection: Connection, pid: int, pipe_fd: int, server: _ServerConnection) -> None:
        self.connection = connection
        self._pid = pid
        self._pipe_fd = pipe_fd  # the kernel kills the group when this closes
        self._server = server
        self._suspended_descendants: list[psutil.Process] = []

    def resume(self) -> None:
        apply_to_processes(psutil.Process.resume, self._suspended_descendants)
        self._signal_group(signal.SIGCONT)

    def suspend(self) -> None:
        self._signal_group(signal.SIGSTOP)
        self._suspended_descendants = find_descendants(self._pid)  # some may be in other process groups
        apply_to_processes(psutil.Process.suspend, self._suspended_descendants)

    def interrupt(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGTERM)

    def kill(self) -> int:
        self._signal_group(signal.SIGKILL)
        os.close(self._pipe_fd)
        return self._server.send_request(self._pid)

    def _signal_group(self, signal_number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal_number)


def acquire_fork_backend(config: WorkerConfig) -> ForkServerBackend:
    """Return an earlier run's backend if it can be reused for `config`, or else a new one."""
    for backend in _idle_backends:
        if backend.try_reuse(config):
            _idle_backends.remove(backend)
            return backend
    _kill_idle_servers(keep_count=_MAX_IDLE_SERVERS - 1)
    return ForkServerBackend(config)


def _get_inherited_state(config: WorkerConfig) -> object:
    """Return everything that a new server would inherit and that can affect a measurement."""
    return config, os.sched_getaffinity(0), os.nice(0)


def _kill_idle_servers(keep_count: int = 0) -> None:
    while len(_idle_backends) > keep_count:
        _idle_backends.pop(0).kill_server()


_idle_backends: list[ForkServerBackend] = []  # the most recently used one last
atexit.register(_kill_idle_servers)
os.register_at_fork(after_in_child=_idle_backends.clear)
