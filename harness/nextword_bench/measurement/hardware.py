"""Sets a worker's thread count, and queries its devices' free memory and memory bandwidth."""

import gc
import os
import sys
from types import ModuleType

import torch
from threadpoolctl import threadpool_limits

from nextword_bench.generation.request import StepCallback
from nextword_bench.measurement.timer import time_call
from nextword_bench.system.resources import get_available_memory_bytes

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_BANDWIDTH_ARRAY_BYTES = 512_000_000  # much larger than any cache
_BANDWIDTH_READ_COUNT = 8
_FREE_MEMORY_FACTOR = 1.25  # the free memory that the array requires, relative to its size


def set_thread_count(thread_count: int) -> None:
    """Limit torch and the loaded libraries to `thread_count`, and later ones through the environment."""
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(thread_count)))
    numba = sys.modules.get("numba")
    if numba and _has_started_threads(numba):
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    else:
        os.environ["NUMBA_NUM_THREADS"] = str(thread_count)
        if numba:
            numba.config.reload_config()
    threadpool_limits(thread_count)
    torch.set_num_threads(thread_count)


def _has_started_threads(numba: ModuleType) -> bool:
    try:
        return bool(numba.threading_layer())
    except ValueError:
        return False


class ThreadCountRecorder:
    """Records every thread count that a decoder sets in torch, even if it restores the previous one."""

    def __init__(self) -> None:
        self._max_count = 0
        set_num_threads = torch.set_num_threads

        def record_and_set(count: int, /) -> None:
            self._max_count = max(self._max_count, count)
            set_num_threads(count)

        torch.set_num_threads = record_and_set  # type: ignore[assignment]

    def take_max_count(self) -> int:
        """Return the highest count since the last call, and reset it."""
        max_count, self._max_count = self._max_count, 0
        return max_count


def measure_bandwidth_gb_s(device: str) -> float | None:
    """Return the best rate at which `device` reads a large array, or None if the array does not fit."""
    if get_free_bytes(device) < _FREE_MEMORY_FACTOR * _BANDWIDTH_ARRAY_BYTES:
        return None
    array = torch.ones(_BANDWIDTH_ARRAY_BYTES // 4, device=device)

    def read_array(on_step: StepCallback) -> None:
        # The reads are steps of one call, because one read on a GPU is too short to time from the host.
        for _ in range(_BANDWIDTH_READ_COUNT):
            array.sum()
            on_step()

    return _BANDWIDTH_ARRAY_BYTES / 1e6 / min(time_call(read_array, device).steps_ms)


def get_accelerator_name() -> str:
    """Return the current accelerator's product name, or its device type if torch reports no name."""
    accelerator = torch.accelerator.current_accelerator()
    assert accelerator is not None
    if accelerator.type in ("cuda", "xpu"):
        return str(torch.get_device_module(accelerator).get_device_name())
    return accelerator.type


def get_free_bytes(device: str) -> int:
    """Return the memory available to more workers: the host's, or that of `device` if it has less."""
    host_bytes = get_available_memory_bytes()
    if device.startswith(("cuda", "xpu")):
        return min(host_bytes, torch.accelerator.get_memory_info()[0])
    return host_bytes


def release_unused_memory() -> None:
    """Free unreferenced objects and the accelerator's cached blocks, so that other workers can use them."""
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
