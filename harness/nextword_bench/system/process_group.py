"""Broadcast and gather among the processes of a launch, each of which has one connection to rank 0.

A process that blocks on a socket uses no CPU, has no timeout, and notices at once that its peer has exited.
In a gloo collective it would wake up a hundred times a second, and disturb the calls that rank 0 times.
"""

import os
import pickle
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

lazy from torch.distributed import DistError
lazy from torch.distributed.rendezvous import rendezvous

from nextword_bench.errors import UsageError
from nextword_bench.system.distributed import LostProcessError, get_distributed_rank

_CONNECT_TIMEOUT_S = 300  # the launchers are connected by then, so this covers only process start-up
_KEEPALIVE_IDLE_S = 60  # after this, the kernel starts to probe whether the other machine is reachable
_ENDPOINT_STORE_KEY = "nextword-bench/endpoint"


class ProcessGroup:
    """The processes of a launch, which must all make the same calls in the same order.

    Without a launch the group has one member, and the calls return their arguments.
    """

    def __init__(self) -> None:
        self.rank, self.world_size, self.local_rank, self.local_world_size = get_distributed_rank()
        self._connections: dict[int, Connection] = {}  # by the peer's rank
        if self.world_size > 1:
            self._connect_peers()

    def broadcast[T](self, value: T) -> T:
        """Return the `value` of rank 0 on every rank."""
        if self.rank:
            value = self._receive_value(0)
        else:
            self._send_value(value)
        return value

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's `value` on rank 0, in rank order. Other ranks get only their own."""
        if self.rank:
            self._send_value(value)
            return [value]
        return [value, *map(self._receive_value, range(1, self.world_size))]

    @contextmanager
    def broadcast_requests(self) -> Iterator[None]:
        """On rank 0, make each value that this block broadcasts a request for `receive_requests`."""
        try:
            yield
        except UsageError as error:
            self.broadcast(error)
            raise
        self.broadcast(None)

    def receive_requests(self) -> Iterator[Any]:
        """Yield requests until rank 0 leaves `broadcast_requests`, and re-raise its UsageError, if any."""
        while request := self.broadcast(None):
            if isinstance(request, UsageError):
                raise request
            yield request

    def _send_value(self, value: object) -> None:
        for rank, connection in self._connections.items():
            with _translate_connection_errors(rank):
                connection.send_bytes(pickle.dumps(value))  # `send` would move a tensor to shared memory

    def _receive_value(self, rank: int) -> Any:
        with _translate_connection_errors(rank):
            return pickle.loads(self._connections[rank].recv_bytes())

    def _connect_peers(self) -> None:
        """Connect to rank 0, which publishes its port and an authentication key in the launcher's store."""
        host = os.environ["MASTER_ADDR"]
        try:
            self._store = next(rendezvous("env://", timeout=timedelta(seconds=_CONNECT_TIMEOUT_S)))[0]
            if self.rank:
                self._connect_to_rank_zero(host)
            else:
                self._accept_peers(host)
        except (DistError, OSError, EOFError, AuthenticationError) as error:
            cause = str(error).partition("\n")[0]
            raise LostProcessError(
                f"the {self.world_size} processes could not connect at {host} ({cause}); "
                "check that each runs the same command, and that --main_process_ip is machine 0's own address"
            ) from None

    def _connect_to_rank_zero(self, host: str) -> None:
        port, authentication_key = self._store.get(_ENDPOINT_STORE_KEY).split()
        connection = _wrap_socket(socket.create_connection((host, int(port)), _CONNECT_TIMEOUT_S))
        self._connections[0] = connection
        answer_challenge(connection, authentication_key)
        connection.send(self.rank)

    def _accept_peers(self, host: str) -> None:
        authentication_key = secrets.token_hex()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family, backlog=self.world_size) as server:
            server.settimeout(_CONNECT_TIMEOUT_S)
            self._store.set(_ENDPOINT_STORE_KEY, f"{server.getsockname()[1]} {authentication_key}")
            for _ in range(1, self.world_size):
                connection = _wrap_socket(server.accept()[0])
                deliver_challenge(connection, authentication_key.encode())
                self._connections[connection.recv()] = connection
        self._store.delete_key(_ENDPOINT_STORE_KEY)  # the store persists when the launcher restarts a job


@cache
def get_process_group() -> ProcessGroup:
    """Return this process's only group. The first call blocks until the other processes have connected."""
    return ProcessGroup()


def make_lost_process_error(process_name: str) -> LostProcessError:
    """Return the error for an unreachable peer, which `process_name` identifies, as in "process 1"."""
    return LostProcessError(
        f"{process_name} of the launch has ended or cannot be reached; see its output, "
        "then repeat the command with --resume to continue from what was saved"
    )


@contextmanager
def _translate_connection_errors(peer_rank: int) -> Iterator[None]:
    try:
        yield
    except EOFError, OSError:
        raise make_lost_process_error(f"process {peer_rank}") from None


def _wrap_socket(peer_socket: socket.socket) -> Connection:
    """Return a blocking connection that owns `peer_socket`, with TCP keepalive and no send delay."""
    peer_socket.setblocking(True)
    peer_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        peer_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_S)
    return Connection(peer_socket.detach())
