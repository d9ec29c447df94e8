"""The Linux process that imports the libraries once and forks a worker on request.

A fresh interpreter would cost seconds for each case. This process imports no user code and never initializes
an accelerator, whose context a fork could not inherit.
"""

import fcntl
import os
import select
import signal
import site
import socket
import struct
import sys
import traceback
import warnings
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from nextword_bench.system import processes
from nextword_bench.workers import server

# A request and its response are one integer each. A positive request is the pid of a worker to reap.
MESSAGE = struct.Struct("q")
FORK_REQUEST, IDLE_REQUEST, REUSE_REQUEST, CHILD_SERVER_REQUEST = -1, -2, -3, -4
_FORK_DESCRIPTOR_COUNT = 3  # the parameters of `_run_worker`
_IDLE_TIMEOUT_S = 300  # the wait for another run from the same notebook or script


def main(control_fd: int, parent_pipe_fd: int, preload_module: str) -> None:
    """Import `preload_module`, then serve the requests that arrive on the socket `control_fd`."""
    _kill_group_on_parent_exit(parent_pipe_fd)
    server.preload_libraries(preload_module)
    processes.become_subreaper()
    # From here on the control socket reports the parent's exit, and this process outlives it to clean up.
    os.close(parent_pipe_fd)
    # Python warns about any thread, such as the idle one that an imported library's allocator keeps.
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning, __name__)
    _run_server(control_fd)


def _run_server(control_fd: int) -> None:
    # Otherwise every worker would spend 60 ms on exit to unregister torch's operators.
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        finalizer.atexit = False
    try:
        with suppress(ConnectionError):
            _serve_requests(socket.socket(fileno=control_fd))
    finally:
        _kill_children(excluded_pids=set())


def _serve_requests(control_socket: socket.socket) -> None:
    """Serve requests until the parent exits, the idle timeout expires, or the imported code is stale."""
    initial_times = _read_modification_times()
    worker_pids: set[int] = set()
    while True:
        message, descriptors, _, _ = socket.recv_fds(control_socket, MESSAGE.size, _FORK_DESCRIPTOR_COUNT)
        if not message:
            return
        request, response = MESSAGE.unpack(message)[0], 0
        if request in (FORK_REQUEST, CHILD_SERVER_REQUEST):
            response = os.fork()
            if response == 0:
                control_socket.close()
                if request == FORK_REQUEST:
                    _run_worker(*descriptors)
                _run_child_server(*descriptors)
            worker_pids.add(response)
        elif request == REUSE_REQUEST and _read_modification_times() != initial_times:
            return
        elif request > 0:
            response = os.waitstatus_to_exitcode(os.waitpid(request, 0)[1])
            worker_pids.discard(request)
            _kill_children(excluded_pids=worker_pids)
        for descriptor in descriptors:
            os.close(descriptor)
        if request != IDLE_REQUEST:
            control_socket.sendall(MESSAGE.pack(response))
        elif not _is_readable(control_socket.fileno(), _IDLE_TIMEOUT_S):
            return


def _kill_children(excluded_pids: set[int]) -> None:
    """Kill and reap all children but `excluded_pids`, and then the orphans that are reparented here."""
    while pids := set(processes.find_child_pids(os.getpid())) - excluded_pids:
        for pid in pids:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:  # a setuid program
                excluded_pids = excluded_pids | {pid}
            else:
                os.waitpid(pid, 0)


def _run_worker(connection_fd: int, parent_pipe_fd: int, output_fd: int) -> NoReturn:
    os.setsid()  # one process group with a decoder's children, so that one signal reaches them all
    _kill_group_on_parent_exit(parent_pipe_fd)
    processes.become_subreaper()
    os.set_inheritable(connection_fd, False)
    for stream_fd in (1, 2):
        os.dup2(output_fd, stream_fd)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # the OOM killer selects a worker first
    server.serve_parent(Connection(connection_fd))


def _run_child_server(control_fd: int) -> NoReturn:
    """Import the module that the first message on `control_fd` names, and then serve the later requests."""
    try:
        processes.become_subreaper()
        with Connection(os.dup(control_fd)) as connection:
            server.preload_libraries(connection.recv())
        _run_server(control_fd)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _read_modification_times() -> dict[str, int]:
    """Return the modification time of every imported file, and of the directories that pip installs into."""
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
    times_ns = {}
    for path in map(str, (*filter(None, files), *site.getsitepackages(), site.getusersitepackages())):
        with suppress(OSError):
            times_ns[path] = Path(path).stat().st_mtime_ns
    return times_ns


def _kill_group_on_parent_exit(parent_pipe_fd: int) -> None:
    """Make the kernel kill this process group when the parent's end of the pipe closes.

    Unlike a signal handler or a thread, this works on a suspended process, however the parent exits.
    """
    fcntl.fcntl(parent_pipe_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent_pipe_fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(parent_pipe_fd, fcntl.F_SETFL, os.O_ASYNC)
    if _is_readable(parent_pipe_fd, timeout=0):  # it closed before the signal was configured
        os._exit(1)


def _is_readable(descriptor: int, timeout: float) -> bool:
    return bool(select.select([descriptor], [], [], timeout)[0])


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    os._exit(0)
