"""Measures the CUDA memory that `memory_allocated` omits: graph pools, and engines outside torch."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from nextword_bench.measurement import nvml

# Kernels that torch and its libraries load on first use take device memory too, up to about this much.
_LIBRARY_CODE_BYTES = 400_000_000


@dataclass(frozen=True)
class ExternalUsage:
    """The device memory of an engine outside torch's allocator."""

    resident_bytes: int  # between calls
    peak_bytes: int  # above that, during one call


def count_graph_pool_bytes() -> int:
    """Return the memory that captured graphs keep for their temporaries, which torch counts as free."""
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if any(segment["segment_pool_id"]) and segment["device"] == torch.cuda.current_device()
    )


class ExternalMemoryMeter:
    """Measures the process tree's device memory beyond torch's allocator, relative to its creation."""

    def __init__(self) -> None:
        torch.cuda.synchronize()  # creates the context, which is not part of a model
        self._device_index = torch.cuda.current_device()  # the polling thread has another current device
        self._uuid, self._context_bytes = nvml.get_current_uuid(), 0
        with suppress(nvml.NvmlUnavailableError):  # `measure_call` raises it where it matters
            self._context_bytes = self._read_bytes()

    def measure_call(self, call: Callable[[], object], logits_bytes: int) -> ExternalUsage | None:
        """Run `call`, and return its usage, or None if it runs on torch. Raise if NVML is needed but fails.

        An engine that runs on torch allocates at least one row of logits, of `logits_bytes`, or has a graph.
        """
        allocated_bytes = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        try:
            resident_bytes = self._read_bytes()
        except nvml.NvmlUnavailableError:
            call()
            if _has_used_torch(allocated_bytes + logits_bytes):
                return None
            raise
        with nvml.poll_in_background(self._read_bytes) as samples:
            call()
        peak_bytes = max(self._read_bytes(), *(size for _, size in samples))
        if _has_used_torch(allocated_bytes + logits_bytes) and peak_bytes < _LIBRARY_CODE_BYTES:
            return None
        return ExternalUsage(max(0, resident_bytes), peak_bytes - resident_bytes)

    def _read_bytes(self) -> int:
        torch_bytes = torch.cuda.memory_reserved(self._device_index)
        return nvml.read_process_tree_bytes(self._uuid) - torch_bytes - self._context_bytes


def _has_used_torch(min_peak_bytes: int) -> bool:
    return torch.cuda.max_memory_allocated() >= min_peak_bytes or count_graph_pool_bytes() > 0
