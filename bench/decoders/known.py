"""Decoders with known costs, for checking the harness. They return zeros, so run with --min-agreement 0."""

import time
from multiprocessing.connection import Client

import torch
from torch import Tensor
from torch.nn.functional import pad

SPIN_MS = 100
RELAY_SOCKET = "relay"  # relative to the working directory

_ALLOCATION_LIFETIME_S = 0.03


def busy_wait(input_ids: Tensor, max_new_tokens: int) -> Tensor:
    """Occupy one core for `SPIN_MS` milliseconds."""
    deadline_s = time.perf_counter() + SPIN_MS / 1e3
    while time.perf_counter() < deadline_s:
        pass
    return pad(input_ids, (0, max_new_tokens))


def allocate_200_mb(input_ids: Tensor, max_new_tokens: int) -> Tensor:
    _allocate_temporarily(200)
    return pad(input_ids, (0, max_new_tokens))


def allocate_8_mb(input_ids: Tensor, max_new_tokens: int) -> Tensor:
    _allocate_temporarily(8)
    return pad(input_ids, (0, max_new_tokens))


def relay_call(input_ids: Tensor, max_new_tokens: int) -> Tensor:
    """Send `input_ids` to the listener on `RELAY_SOCKET`, and block until it responds."""
    if max_new_tokens > 1:
        with Client(RELAY_SOCKET) as connection:
            connection.send(input_ids.tolist())
            connection.recv()
    return pad(input_ids, (0, max_new_tokens))


def _allocate_temporarily(size_mb: int) -> None:
    buffer = torch.ones(size_mb * 10**6, dtype=torch.uint8)
    time.sleep(_ALLOCATION_LIFETIME_S)
    del buffer
