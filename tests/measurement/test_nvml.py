"""Tests of energy and the memory of engines outside torch, against a fake NVML and on a real device."""

import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import pytest
import torch

import nextword_bench as nb
from nextword_bench.measurement import cuda_memory, nvml

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MB = 1_000_000


@pytest.fixture
def fake_nvml(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    return lambda name, function: monkeypatch.setattr(pynvml, name, function)


@pytest.fixture
def fake_device(fake_nvml, monkeypatch):
    """Return a device whose fields set this process's NVML memory and the peak of torch's allocator."""
    device = SimpleNamespace(process_bytes=500 * MB, torch_peak_bytes=0, pid=os.getpid())

    def list_processes(handle):
        usage = {device.pid: device.process_bytes, -1: 9_000 * MB}
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in usage.items()]

    fake_nvml("nvmlDeviceGetComputeRunningProcesses", list_processes)
    monkeypatch.setattr(nvml, "get_current_uuid", lambda: "GPU-0")
    for name in (
        "synchronize",
        "current_device",
        "reset_peak_memory_stats",
        "memory_allocated",
        "memory_reserved",
    ):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: device.torch_peak_bytes)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", list)
    return device


def test_energy_is_exact_with_stale_counter(fake_nvml, monkeypatch):
    """The device draws 200 W, in updates of 0.25 s. A 5-token call takes 0.125 s: 5 J a token."""
    clock = SimpleNamespace(now_s=0.125)
    samples = [(clock.now_s, 0)]

    def decode():
        clock.now_s += 0.125
        samples.append((clock.now_s, int(clock.now_s // 0.25) * 50_000))
        return 5

    monkeypatch.setattr(nvml, "time", SimpleNamespace(perf_counter=lambda: clock.now_s))
    monkeypatch.setattr(nvml, "poll_in_background", lambda read: nullcontext(samples))
    assert nvml.measure_joules_per_token("GPU-0", decode) == pytest.approx(5)


def test_energy_is_unavailable_without_working_counter(fake_nvml, monkeypatch):
    def raise_not_supported(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(nvml, "_MIN_ENERGY_PASS_S", 0.01)
    monkeypatch.setattr(nvml, "_MAX_ENERGY_PASS_S", 0.02)
    for read, reason in ((raise_not_supported, "Not Supported"), (lambda handle: 7, "advanced 0 times")):
        fake_nvml("nvmlDeviceGetTotalEnergyConsumption", read)
        with pytest.raises(nvml.NvmlUnavailableError, match=reason):
            nvml.measure_joules_per_token("GPU-0", lambda: 1)


def test_external_memory_excludes_context_and_other_processes(fake_device):
    meter = cuda_memory.ExternalMemoryMeter()
    fake_device.process_bytes += 100 * MB

    def allocate_memory():
        fake_device.process_bytes += 20 * MB

    assert meter.measure_call(allocate_memory, logits_bytes=MB) == cuda_memory.ExternalUsage(
        100 * MB, 20 * MB
    )
    fake_device.torch_peak_bytes = 2 * MB  # for a decoder on torch, that much is library code
    assert meter.measure_call(allocate_memory, logits_bytes=MB) is None
    fake_device.process_bytes += 800 * MB
    assert meter.measure_call(allocate_memory, logits_bytes=MB).resident_bytes == 940 * MB


def test_external_memory_is_unavailable_for_unlisted_process(fake_device):
    fake_device.pid = -2
    meter = cuda_memory.ExternalMemoryMeter()
    with pytest.raises(nvml.NvmlUnavailableError, match="no memory for this process"):
        meter.measure_call(time.time, logits_bytes=MB)
    fake_device.torch_peak_bytes = 2 * MB
    assert meter.measure_call(time.time, logits_bytes=MB) is None


EXTERNAL_ENGINE = """
import ctypes

class Engine:
    def __init__(self, model):
        self.model = model
        allocate_memory = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2
        assert allocate_memory(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(10**9)) == 0

    def __call__(self, input_ids, **keywords):
        return self.model.generate(input_ids, **keywords)
"""


@requires_cuda
@pytest.mark.slow
def test_cuda_run_records_energy_external_memory_and_graph_replay(get_tiny_model, tmp_path):
    (tmp_path / "engine.py").write_text(EXTERNAL_ENGINE)
    engine = f"{tmp_path}/engine.py:Engine"
    table = nb.run(
        model=get_tiny_model(),
        device="cuda",
        decoder=["cached", "fast", engine],
        new_tokens=8,
        samples=2,
        out=tmp_path / "out",
    )
    assert set(table.status) == {"ok"}, table.note.unique()
    values = table.set_index(["metric", "decoder"]).value
    assert (values["energy_j_per_token"].between(0.001, 100)).all()
    assert 1000 < values["model_memory_mb"].drop(["cached", "fast"]).item() < 1500
    assert values["forward_calls", "cached"] == values["forward_calls", "fast"] == 8
    assert table[table.decoder == "cached"].note.str.contains("replayed a CUDA graph").any()
