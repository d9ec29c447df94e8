"""Tests of the timer, on a fake clock."""

import threading
from types import SimpleNamespace

import pytest
import torch

from nextword_bench.measurement import timer
from nextword_bench.measurement.timer import TimingResult, time_call

NS_PER_MS = 10**6


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_ms=0)
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter_ns=lambda: clock.now_ms * NS_PER_MS))
    return clock


@pytest.fixture
def two_step_call(clock):
    """A call whose steps take 30 and 10 ms, and which returns 2 ms after the second."""

    def run_steps(on_step):
        for duration_ms, token_count in (30, 1), (10, 3):
            clock.now_ms += duration_ms
            on_step(token_count)
        clock.now_ms += 2
        return "output"

    return run_steps


def test_steps_end_at_callbacks_and_latency_at_return(two_step_call):
    assert time_call(two_step_call, "cpu") == TimingResult("output", 42, [30, 10], [1, 3], [(42, 0)])


def test_suspended_time_is_excluded(clock, two_step_call):
    def suspend_call():
        clock.now_ms += 1000

    timing = time_call(two_step_call, "cpu", suspend=suspend_call)
    assert clock.now_ms == 2042
    assert timing == TimingResult("output", 42, [30, 10], [1, 3], [(30, 0), (10, 0), (2, 0)])


def test_unrecorded_steps_never_suspend(two_step_call):
    timing = time_call(two_step_call, "cpu", record_steps=False, suspend=pytest.fail)
    assert timing == TimingResult("output", 42, [], [], [(42, 0)])


def test_scheduler_wait_excludes_idle_threads(two_step_call, monkeypatch):
    end_counters = {
        threading.get_native_id(): (0, 1 * NS_PER_MS),
        -1: (20 * NS_PER_MS, 2 * NS_PER_MS),  # an active thread
        -2: (1000, 40 * NS_PER_MS),  # an idle thread
    }
    monkeypatch.setattr(timer, "_read_scheduler_counters", iter([{}, end_counters]).__next__)
    assert time_call(two_step_call, "cpu", measure_scheduler_wait=True).segments == [(42, 3)]


def test_scheduler_wait_is_zero_without_proc(two_step_call, monkeypatch):
    monkeypatch.setenv("NEXTWORD_PORTABLE", "1")
    assert timer._read_scheduler_counters() == {}
    assert time_call(two_step_call, "cpu", measure_scheduler_wait=True).segments == [(42, 0)]


def test_queued_accelerator_work_counts_without_step_synchronization(clock, monkeypatch):
    device = SimpleNamespace(idle_at_ms=500, synchronize_count=0)  # it is still busy with earlier work

    def synchronize_device():
        clock.now_ms = max(clock.now_ms, device.idle_at_ms)
        device.synchronize_count += 1

    class FakeEvent:
        def record(self):
            self.timestamp_ms = max(clock.now_ms, device.idle_at_ms)

        def elapsed_time(self, later):
            return later.timestamp_ms - self.timestamp_ms

    def queue_steps(on_step):
        for _ in range(2):
            device.idle_at_ms += 25
            on_step()

    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize_device)
    monkeypatch.setattr(torch, "Event", lambda device, enable_timing: FakeEvent())
    assert time_call(queue_steps, "cuda") == TimingResult(None, 50, [25, 25], [1, 1], [(50, 0)])
    assert device.synchronize_count == 2


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_call_ends_with_its_queued_work():
    def queue_sleep(on_step):
        torch.cuda._sleep(100_000_000)
        on_step()

    timing = time_call(queue_sleep, "cuda")
    assert torch.cuda.current_stream().query()
    assert 0 < timing.steps_ms[0] <= timing.latency_ms
