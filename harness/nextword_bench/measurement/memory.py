"""Measures the resident memory of a process tree, and its peak during one call, in bytes."""

import ctypes
import gc
import mmap
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
lazy from memory_profiler import memory_usage

from nextword_bench.measurement import allocators, cuda_memory
from nextword_bench.measurement.smaps import MemoryMapping, read_mappings
from nextword_bench.measurement.tracing import record_trace
from nextword_bench.system.host import is_linux
from nextword_bench.system.processes import find_descendants

_STAT_FIELD_NUMBERS = {"cminflt": 11, "startstack": 28}  # as in proc_pid_stat(5)
_FIRST_FIELD_AFTER_NAME = 3


class UnmeasurableMemoryError(Exception):
    """Any memory measurement would be wrong. The message gives the reason."""


class _ResidentBytes(NamedTuple):
    anonymous: int
    file_backed: int


class _ProcessCounters(NamedTuple):
    peak_bytes: int
    file_backed_bytes: int
    child_page_faults: int  # of reaped children, so it reveals a child that started and exited


class PeakResetter:
    """Lets a call under `measure_peak_bytes` reset the peak, so that only its remainder is measured."""

    def __init__(self, device: str) -> None:
        self.earlier_peak_bytes: int | None = None  # up to the last reset; None if there was none
        self._device = device
        self._read_peak_bytes: Callable[[], int] | None = None

    def observe_call(self, call: Callable[[], object]) -> None:
        """Make `call`, during which `reset_peak` takes effect if the system has a resettable peak."""
        if self._device != "cpu":
            self._read_peak_bytes = _start_accelerator_peak()
        elif allocators.detect_allocator() and all(map(_reset_high_water_mark, pids := _list_tree_pids())):
            self._read_peak_bytes = _start_high_water_peak(pids)
        try:
            call()
        finally:
            self._read_peak_bytes = None

    def reset_peak(self) -> None:
        if self._read_peak_bytes is None:
            return
        with suppress(UnmeasurableMemoryError):  # `measure_peak_bytes` reports it, after the call
            self.earlier_peak_bytes = max(self.earlier_peak_bytes or 0, self._read_peak_bytes())
            if self._device != "cpu":
                _reset_accelerator_peaks()
                return
            allocators.release_free_memory()
            for pid in _list_tree_pids():
                _reset_high_water_mark(pid)


def get_resident_bytes(device: str) -> int:
    """Return the bytes in use on `device`. On the CPU this excludes shared libraries, which are paged in."""
    _release_free_memory()
    if device == "cpu":
        return sum(_read_tree_memory())
    if not device.startswith("cuda"):
        return _sum_over_accelerators(torch.accelerator.memory_allocated)
    torch.cuda.empty_cache()
    return _sum_over_accelerators(torch.accelerator.memory_allocated) + cuda_memory.count_graph_pool_bytes()


def measure_memory(call: Callable[[], object], device: str) -> tuple[int, int]:
    """Return the resident bytes between calls, and the peak of `call` above them. Time nothing after this.

    The kernel may evict mapped weights while a worker is idle. Those that `call` reloads count as resident.
    """
    if device != "cpu":
        return get_resident_bytes(device), measure_peak_bytes(call, device)
    _release_free_memory()
    try:
        before = _read_tree_memory()
        peak_bytes = measure_peak_bytes(call, device)
        return before.anonymous + max(before.file_backed, _read_tree_memory().file_backed), peak_bytes
    except psutil.Error:
        raise UnmeasurableMemoryError("the memory of a child process could not be read") from None


def evict_mapped_weights(weights: Iterable[torch.Tensor]) -> None:
    """Unmap the pages of file-backed `weights`, so that they count as resident only once they are read again.

    Loading touches each tensor, and a kernel with large pages in its file cache maps 2 MB for each touch.
    """
    if not is_linux():
        return
    addresses = [weight.data_ptr() for weight in weights if weight.is_cpu]
    for mapping in read_mappings(os.getpid()):
        start, stop = mapping.start, mapping.stop
        is_unmodified_file = mapping.path.startswith("/") and not (mapping.anonymous or mapping.swap)
        if is_unmodified_file and any(start <= address < stop for address in addresses):
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED
            )


def measure_peak_bytes(call: Callable[[], object], device: str) -> int:
    """Return the peak of `call` above the memory in use before it. Time nothing after this.

    It reconfigures the allocator. Without a resettable high-water mark, or under an unknown allocator, `call`
    runs twice.
    """
    if device != "cpu":
        _release_free_memory()
        read_peak_bytes = _start_accelerator_peak()
        call()
        return read_peak_bytes()
    allocators.disable_block_caching()
    allocators.release_free_memory()
    pids = _list_tree_pids()
    if all(map(_reset_high_water_mark, pids)):
        read_peak_bytes = _start_high_water_peak(pids)
        call()
        peak_bytes = read_peak_bytes()
        return peak_bytes if allocators.detect_allocator() else max(peak_bytes, _measure_tensor_peak(call))
    if len(pids) > 1:
        raise UnmeasurableMemoryError(
            "this system keeps no resettable peak for the decoder's child processes"
        )
    return max(_measure_polled_peak(call), _measure_tensor_peak(call))


def get_peak_reserved_bytes() -> int:
    """Return the most that the accelerator's allocator has reserved since `measure_peak_bytes` started."""
    return _sum_over_accelerators(torch.accelerator.max_memory_reserved)


def _start_accelerator_peak() -> Callable[[], int]:
    """Reset the accelerators' peaks, and return a function that reads them above the memory in use now."""
    initial_bytes = _sum_over_accelerators(torch.accelerator.memory_allocated)
    _reset_accelerator_peaks()
    return lambda: _sum_over_accelerators(torch.accelerator.max_memory_allocated) - initial_bytes


def _reset_accelerator_peaks() -> None:
    for index in range(torch.accelerator.device_count()):
        torch.accelerator.reset_peak_memory_stats(index)


def _sum_over_accelerators(read_bytes: Callable[[int], int]) -> int:
    """Sum `read_bytes` over all device indices, since a model may span several. An unused device gives 0."""
    return sum(map(read_bytes, range(torch.accelerator.device_count())))


def _list_tree_pids() -> list[int]:
    return [os.getpid(), *(process.pid for process in find_descendants(os.getpid()))]


def _read_tree_memory() -> _ResidentBytes:
    """Return the memory of the process tree, counting a page once however many processes map it."""
    if not is_linux():
        return _ResidentBytes(psutil.Process().memory_info().rss, 0)
    mappings_by_pid: dict[int, list[MemoryMapping]] = {}
    anonymous_bytes = 0
    for process in map(psutil.Process, _list_tree_pids()):
        mappings = read_mappings(process.pid)
        mappings_by_pid[process.pid] = mappings
        is_fork = process.ppid() in mappings_by_pid and _is_fork_of_parent(process)
        parent_mappings = mappings_by_pid[process.ppid()] if is_fork else []
        anonymous_bytes += _count_new_anonymous_bytes(mappings, parent_mappings)
    return _ResidentBytes(anonymous_bytes, _count_file_backed_bytes(mappings_by_pid.values()))


def _count_file_backed_bytes(mappings_by_process: Iterable[Sequence[MemoryMapping]]) -> int:
    """Estimate the size of the union of the processes' file-backed pages.

    A file's largest RSS and its total PSS are both lower bounds. The first is exact if the processes map the
    same pages, and the second if no other process maps them.
    """
    max_rss_by_file, total_pss_by_file = dict[str, int](), defaultdict[str, int](int)
    for mappings in mappings_by_process:
        rss_by_file = Counter[str]()
        for mapping in mappings:
            rss_by_file[mapping.path] += mapping.rss - mapping.anonymous
            total_pss_by_file[mapping.path] += mapping.pss - mapping.anonymous
        for path, rss in rss_by_file.items():
            max_rss_by_file[path] = max(rss, max_rss_by_file.get(path, rss))
    return sum(max(rss, total_pss_by_file[path]) for path, rss in max_rss_by_file.items())


def _count_new_anonymous_bytes(
    mappings: Sequence[MemoryMapping], parent_mappings: Sequence[MemoryMapping]
) -> int:
    """Count anonymous bytes, without the copy-on-write pages that a fork may still share with its parent."""

    def count_private_bytes(mapping: MemoryMapping) -> int:
        return min(mapping.anonymous, mapping.private_dirty + mapping.private_clean)

    inherited_bytes = sum(mapping.anonymous - count_private_bytes(mapping) for mapping in parent_mappings)
    total_bytes = sum(mapping.anonymous for mapping in mappings)
    return max(sum(map(count_private_bytes, mappings)), total_bytes - inherited_bytes)


def _is_fork_of_parent(process: psutil.Process) -> bool:
    """Compare the stack addresses of `process` and its parent, which only `exec` makes differ."""
    return _read_stat_field(process.pid, "startstack") == _read_stat_field(process.ppid(), "startstack")


def _start_high_water_peak(pids: list[int]) -> Callable[[], int]:
    """Return a function that reads how far the processes' peaks, which were just reset, have increased."""
    return partial(_read_high_water_increase, pids, _read_process_counters(pids))


def _read_high_water_increase(pids: list[int], counters_before: Sequence[_ProcessCounters]) -> int:
    """Sum the increases of the processes' peaks, which need not coincide."""
    counters_after = _read_process_counters(pids)
    faults_before = [counters.child_page_faults for counters in counters_before]
    faults_after = [counters.child_page_faults for counters in counters_after]
    if not counters_before or _list_tree_pids() != pids or faults_before != faults_after:
        raise UnmeasurableMemoryError("the decoder starts or ends processes during a call")
    total_bytes = 0
    for before, after in zip(counters_before, counters_after, strict=True):
        paged_in_bytes = max(0, after.file_backed_bytes - before.file_backed_bytes)
        total_bytes += max(0, after.peak_bytes - before.peak_bytes - paged_in_bytes)
    return total_bytes


def _read_process_counters(pids: Sequence[int]) -> list[_ProcessCounters]:
    """Return the counters of each of `pids`, or an empty list if one of the processes has exited."""
    try:
        return [
            _ProcessCounters(
                _read_status_bytes(pid, "VmHWM"),
                _read_status_bytes(pid, "RssFile"),
                _read_stat_field(pid, "cminflt"),
            )
            for pid in pids
        ]
    except OSError:
        return []


def _release_free_memory() -> None:
    gc.collect()
    allocators.release_free_memory()


def _reset_high_water_mark(pid: int) -> bool:
    """Reset the peak RSS of process `pid`, and return whether the system supports that."""
    with suppress(OSError):
        return is_linux() and bool(Path(f"/proc/{pid}/clear_refs").write_text("5"))
    return False


def _read_status_bytes(pid: int, field: str) -> int:
    if match := re.search(rf"{field}:\s*(\d+) kB".encode(), Path(f"/proc/{pid}/status").read_bytes()):
        return int(match[1]) * 1024
    raise ProcessLookupError(pid)  # a zombie has no memory fields


def _read_stat_field(pid: int, field: str) -> int:
    fields_after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return int(fields_after_name[_STAT_FIELD_NUMBERS[field] - _FIRST_FIELD_AFTER_NAME])


def _measure_polled_peak(call: Callable[[], object]) -> int:
    """Poll the RSS during `call`. This covers every library, but misses short spikes and reused blocks."""
    poll_memory = memory_usage  # resolves the lazy import, whose memory must not count
    initial_bytes = psutil.Process().memory_info().rss
    peak_mib = poll_memory((call, (), {}), interval=0.001, max_usage=True, max_iterations=1)
    return max(0, int(peak_mib * 2**20) - initial_bytes)


def _measure_tensor_peak(call: Callable[[], object]) -> int:
    """Return the peak of torch's allocator during `call`, which is exact but excludes other libraries."""
    with record_trace(profile_memory=True) as events:
        call()
    memory_events = [event for event in events if event["name"] == "[memory]"]
    memory_events.sort(key=lambda event: event["ts"])
    return int(max(accumulate((event["args"]["Bytes"] for event in memory_events), initial=0)))
