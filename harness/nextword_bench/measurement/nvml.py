"""Measures what torch cannot on a CUDA device: the memory of other engines, and energy."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

import pynvml
import torch

from nextword_bench.system.processes import find_descendants

_POLL_INTERVAL_S = 0.005
# The energy counter advances every 20 to 100 ms, so a pass must span several of its updates.
_MIN_ENERGY_PASS_S, _MAX_ENERGY_PASS_S = 1.0, 5.0
_MIN_COUNTER_UPDATES = 6


class NvmlUnavailableError(Exception):
    """NVML cannot provide a measurement. The message gives the reason."""


def get_current_uuid() -> str:
    """Return the UUID of torch's current device. NVML's indices ignore CUDA_VISIBLE_DEVICES."""
    return f"GPU-{torch.cuda.get_device_properties().uuid}"


def read_process_tree_bytes(uuid: str) -> int:
    """Return the device memory of this process and its descendants, with their CUDA contexts."""
    pids = {os.getpid(), *(process.pid for process in find_descendants(os.getpid()))}
    with _open_device(uuid) as handle:
        usage = {
            process.pid: process.usedGpuMemory
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            if process.pid in pids
        }
    if os.getpid() not in usage or None in usage.values():
        raise NvmlUnavailableError("NVML reports no memory for this process, as in some containers")
    return sum(usage.values())


def measure_joules_per_token(uuid: str, decode: Callable[[], int]) -> float:
    """Return the whole device's energy per token over repeated calls to `decode`, which returns a count."""
    with (
        _open_device(uuid) as handle,
        poll_in_background(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) as samples,
    ):
        start_s, elapsed_s, token_count = time.perf_counter(), 0.0, 0
        while elapsed_s < _MIN_ENERGY_PASS_S or (
            elapsed_s < _MAX_ENERGY_PASS_S and len(_find_updates(samples)) < _MIN_COUNTER_UPDATES
        ):
            token_count += decode()
            elapsed_s = time.perf_counter() - start_s
    updates = _find_updates(samples)
    if len(updates) < _MIN_COUNTER_UPDATES or not token_count:
        raise NvmlUnavailableError(f"the energy counter advanced {len(updates)} times in {elapsed_s:.0f} s")
    # The power between two updates is exact, while the counter at any other time is stale.
    (first_s, first_mj), (last_s, last_mj) = updates[0], updates[-1]
    return (last_mj - first_mj) / 1e3 / (last_s - first_s) * elapsed_s / token_count


@contextmanager
def poll_in_background(read_value: Callable[[], int]) -> Iterator[list[tuple[float, int]]]:
    """Yield a list that a thread extends with (time in seconds, `read_value()`) until the block ends."""
    samples, stop_event = [(time.perf_counter(), read_value())], threading.Event()

    def append_samples() -> None:
        while not stop_event.wait(_POLL_INTERVAL_S):
            with suppress(pynvml.NVMLError, NvmlUnavailableError):
                value = read_value()
                samples.append((time.perf_counter(), value))

    thread = threading.Thread(target=append_samples)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()


def _find_updates(samples: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """Return the samples at which the value changed."""
    return [next(run) for _, run in groupby(samples, key=lambda sample: sample[1])][1:]


@contextmanager
def _open_device(uuid: str) -> Iterator[Any]:
    try:
        pynvml.nvmlInit()
        yield pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError as error:
        raise NvmlUnavailableError(f"NVML: {error}") from None
