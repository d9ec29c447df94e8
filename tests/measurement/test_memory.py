"""Tests of resident and peak memory, measured in the test's own process."""

import mmap
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from nextword_bench.measurement import allocators, memory
from nextword_bench.system.host import is_linux


@pytest.fixture(autouse=True)
def _isolate_test_process(monkeypatch):
    """Leave this process's allocator unchanged, and ignore its idle fork server."""
    monkeypatch.setattr(allocators, "disable_block_caching", lambda: None)
    monkeypatch.setattr(memory, "find_descendants", lambda pid: [])


@pytest.mark.slow
def test_short_spike_counts_without_high_water_mark(monkeypatch):
    monkeypatch.setenv("NEXTWORD_PORTABLE", "1")

    def allocate_and_free():
        for _ in range(3):
            torch.empty(50_000_000)

    assert memory.measure_peak_bytes(allocate_and_free, "cpu") == 200_000_000


@pytest.mark.slow
@pytest.mark.skipif(not is_linux(), reason="needs Linux's counts of mapped pages")
def test_evicted_weights_count_as_resident_when_call_reloads_them(tmp_path):
    (tmp_path / "weights").write_bytes(b"w" * 60_000_000)
    with (tmp_path / "weights").open("rb") as file:
        weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def read_weights():
        weights.find(b"absent")
        mmap.mmap(-1, 20_000_000, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()

    read_weights()
    resident_bytes, peak_bytes = memory.measure_memory(read_weights, "cpu")
    weights.madvise(mmap.MADV_DONTNEED)
    assert peak_bytes == pytest.approx(20e6, abs=5e6)
    assert memory.measure_memory(read_weights, "cpu") == pytest.approx((resident_bytes, peak_bytes), abs=5e6)


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_peak_excludes_earlier_spike():
    torch.empty(400_000_000, dtype=torch.uint8, device="cuda")
    allocate = partial(torch.empty, 200_000_000, dtype=torch.uint8, device="cuda")
    assert memory.measure_peak_bytes(allocate, "cuda") == pytest.approx(200e6, abs=2.1e6)  # blocks of 2 MiB


def test_memory_is_summed_over_accelerators(monkeypatch):
    allocated_bytes, peak_bytes = [100, 50], [900, 900]

    def allocate_ten_bytes():
        peak_bytes[:] = [max(peak, size + 10) for peak, size in zip(peak_bytes, allocated_bytes, strict=True)]

    accelerator = SimpleNamespace(
        device_count=lambda: 2,
        memory_allocated=allocated_bytes.__getitem__,
        max_memory_allocated=peak_bytes.__getitem__,
        reset_peak_memory_stats=lambda index: peak_bytes.__setitem__(index, allocated_bytes[index]),
    )
    monkeypatch.setattr(torch, "accelerator", accelerator)
    assert memory.measure_memory(allocate_ten_bytes, "xpu") == (150, 20)
