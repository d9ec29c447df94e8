"""Detects a decoder that is the client of a server outside its process tree."""

import os
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from nextword_bench.system.host import is_linux
from nextword_bench.system.processes import apply_to_processes, find_descendants, get_tree_cpu_seconds

_PEER_CREDENTIALS = struct.Struct("3i")  # struct ucred: pid, uid, gid
_MAX_CLIENT_CORES = 0.5  # a tree that uses more CPU than this computes, whatever connections it keeps open


class RemoteCallDetector:
    """Detects calls to an external server. Create it before the decoder, to exclude the harness's sockets."""

    def __init__(self) -> None:
        self.has_called_server = False
        self._initial_sockets = {
            (connection.fd, connection.laddr) for connection in psutil.Process().net_connections("all")
        }

    @contextmanager
    def watch_call(self) -> Iterator[None]:
        """Monitor the call in this block. The audit hook cannot be removed, so time nothing after this."""
        addresses: list[Any] = []
        sys.addaudithook(
            lambda event, values: addresses.append(values[1]) if event == "socket.connect" else None
        )
        cpu_start_s, start_s = get_tree_cpu_seconds(), time.perf_counter()
        yield
        wall_s = time.perf_counter() - start_s
        is_waiting = get_tree_cpu_seconds() - cpu_start_s < _MAX_CLIENT_CORES * wall_s
        if addresses or is_waiting:
            self.has_called_server |= self._has_external_peer(addresses, include_open_sockets=is_waiting)

    def _has_external_peer(self, addresses: list[Any], include_open_sockets: bool) -> bool:
        tree, sockets = [psutil.Process(), *find_descendants(os.getpid())], list[Any]()
        apply_to_processes(lambda process: sockets.extend(process.net_connections("all")), tree)
        endpoints = set(map(_get_endpoint, addresses))
        if include_open_sockets:
            new_sockets = [connection for connection in sockets if self._is_new_socket(connection)]
            endpoints |= {_get_endpoint(connection.raddr) for connection in new_sockets if connection.raddr}
            if not self._find_unix_peer_pids() <= {process.pid for process in tree}:
                return True
        return not endpoints <= {_get_endpoint(connection.laddr) for connection in sockets}

    def _is_new_socket(self, connection: Any) -> bool:
        return (connection.fd, connection.laddr) not in self._initial_sockets

    def _find_unix_peer_pids(self) -> set[int]:
        pids = set()
        for connection in psutil.Process().net_connections("unix") if is_linux() else ():
            if self._is_new_socket(connection):
                with socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                    credentials = duplicate.getsockopt(
                        socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size
                    )
                pids.add(_PEER_CREDENTIALS.unpack(credentials)[0])
        return pids - {0}  # 0: not connected


def _get_endpoint(address: Any) -> int | str:
    """Return an IP address's port, since a listener may be bound to any host, or a Unix socket's path."""
    return int(address[1]) if isinstance(address, tuple) else os.fsdecode(address).replace("\0", "@")
