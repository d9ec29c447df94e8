"""The timer that `run`, `guard` and `profile` use for a call and its steps."""

import ctypes
import io
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

lazy import torch

from nextword_bench.measurement.measurements import TimedSegment
from nextword_bench.system.host import is_linux
lazy from nextword_bench.generation.request import StepCallback, ignore_step

# Resuming a stopped process also wakes its idle threads, which wait for a core without delaying the call.
# The wait of another thread therefore counts only if it ran for this fraction of the segment.
_MIN_ACTIVE_FRACTION = 0.02

type _SchedulerCounters = dict[int, tuple[int, int]]  # running and waiting time in ns, by thread id


@dataclass(frozen=True)
class TimingResult[T]:
    """The return value of a call, and its times."""

    result: T
    latency_ms: float  # the sum of the segments
    steps_ms: list[float]  # from the start to the first step callback, then between consecutive callbacks
    step_token_counts: list[int]
    segments: list[TimedSegment]  # only one, unless the call was suspended


def time_call[T](
    call: Callable[[StepCallback], T],
    device: str,
    *,
    record_steps: bool = True,
    measure_scheduler_wait: bool = False,
    suspend: Callable[[], None] | None = None,
) -> TimingResult[T]:
    """Time `call`, which takes the step callback, including any work that it queues on `device`.

    If `record_steps` is False, the step callback does nothing. The other two options apply only to the CPU.
    `measure_scheduler_wait` records how long each segment waited for a core. `suspend` is called after each
    recorded step, with the timer stopped, so that each step is a segment of its own.
    """
    if device == "cpu":
        return _time_on_host(call, record_steps, measure_scheduler_wait, suspend)
    return _time_on_accelerator(call, device, record_steps)


def select_core(core: int | None) -> int | None:
    """Move the calling thread to `core`, if given, without pinning it. Return its core, or None off Linux."""
    if not is_linux():
        return None
    if core is not None and core in (allowed_cores := os.sched_getaffinity(0)):
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, allowed_cores)
    return int(ctypes.CDLL(None).sched_getcpu())


def _time_on_host[T](
    call: Callable[[StepCallback], T],
    record_steps: bool,
    measure_scheduler_wait: bool,
    suspend: Callable[[], None] | None,
) -> TimingResult[T]:
    read_clock_ns = time.perf_counter_ns
    read_counters = _read_scheduler_counters if measure_scheduler_wait else dict[int, tuple[int, int]]
    step_ends: list[tuple[int, int]] = []  # the time in ns and the token count
    segments: list[TimedSegment] = []
    start_counters: _SchedulerCounters
    start_ns: int

    def record_step(token_count: int = 1, /) -> None:
        step_ends.append((read_clock_ns(), token_count))

    def suspend_after_step(token_count: int = 1, /) -> None:
        nonlocal start_counters, start_ns
        end_ns = read_clock_ns()
        segments.append(_make_segment(end_ns - start_ns, start_counters, read_counters()))
        step_ends.append((end_ns, token_count))
        assert suspend is not None
        suspend()
        start_counters = read_counters()
        start_ns = read_clock_ns()

    on_step: StepCallback = record_step if suspend is None else suspend_after_step
    if not record_steps:
        on_step = ignore_step

    start_counters = read_counters()
    start_ns = read_clock_ns()
    result = call(on_step)
    end_ns = read_clock_ns()
    segments.append(_make_segment(end_ns - start_ns, start_counters, read_counters()))

    if suspend is None:
        timestamps_ns = [start_ns, *(timestamp_ns for timestamp_ns, _ in step_ends)]
        steps_ms = [(later - earlier) / 1e6 for earlier, later in pairwise(timestamps_ns)]
    else:
        steps_ms = [segment.elapsed_ms for segment in segments[:-1]]
    latency_ms = sum(segment.elapsed_ms for segment in segments)
    token_counts = [int(token_count) for _, token_count in step_ends]
    return TimingResult(result, latency_ms, steps_ms, token_counts, segments)


def _time_on_accelerator[T](
    call: Callable[[StepCallback], T], device: str, record_steps: bool
) -> TimingResult[T]:
    """Synchronize with the device only before and after the call. A step merely queues an event."""
    events: list[tuple[torch.Event, int]] = []

    def record_step(token_count: int = 1, /) -> None:
        event = torch.Event(device, enable_timing=True)
        event.record()
        events.append((event, token_count))

    on_step: StepCallback = record_step if record_steps else ignore_step
    torch.accelerator.synchronize()
    start_ns = time.perf_counter_ns()
    record_step(0)
    result = call(on_step)
    torch.accelerator.synchronize()
    latency_ms = (time.perf_counter_ns() - start_ns) / 1e6

    steps_ms = [earlier.elapsed_time(later) for (earlier, _), (later, _) in pairwise(events)]
    token_counts = [int(token_count) for _, token_count in events[1:]]
    return TimingResult(result, latency_ms, steps_ms, token_counts, [TimedSegment(latency_ms, 0)])


def _make_segment(elapsed_ns: int, start: _SchedulerCounters, end: _SchedulerCounters) -> TimedSegment:
    """Sum the scheduler waits of the calling thread and of the other threads that were active."""
    total_wait_ns = 0
    calling_thread_id = threading.get_native_id()
    for thread_id, (running_ns, waiting_ns) in end.items():
        start_running_ns, start_waiting_ns = start.get(thread_id, (0, 0))
        is_active = running_ns - start_running_ns >= _MIN_ACTIVE_FRACTION * elapsed_ns
        if is_active or thread_id == calling_thread_id:
            total_wait_ns += waiting_ns - start_waiting_ns
    return TimedSegment(elapsed_ns / 1e6, total_wait_ns / 1e6)


def _read_scheduler_counters() -> _SchedulerCounters:
    """Read each thread's counters. The result is empty if the kernel does not provide them."""
    counters: _SchedulerCounters = {}
    if not is_linux():
        return counters
    for thread_id in os.listdir("/proc/self/task"):  # noqa: PTH208
        with suppress(OSError):  # the thread has exited
            # Not `open`, which a guard wraps with a slow lookup in its checkout.
            with io.FileIO(f"/proc/self/task/{thread_id}/schedstat") as file:
                running_ns, waiting_ns, _ = file.readall().split()
            counters[int(thread_id)] = int(running_ns), int(waiting_ns)
    return counters
