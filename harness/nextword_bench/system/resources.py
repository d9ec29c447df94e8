"""Reads the cores and memory that this process may use, within the limits of its cgroups."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_PROCESS_DIRECTORY = Path("/proc", "self")
_MEMORY_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")  # two of cgroup v2, one of v1
# The keys of memory.stat, in v2 and v1, for memory that only swap can reclaim, unlike the page cache.
_UNRECLAIMABLE_KEYS = ("anon", "shmem", "total_rss", "total_shmem")


def count_usable_cores() -> int:
    """Count the physical cores, within the CPU affinity and every cgroup quota."""
    core_count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(core_count, os.process_cpu_count() or core_count, *_read_cpu_quotas())


def get_total_memory_bytes() -> int:
    """Return the physical memory, or the lowest cgroup limit if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _read_memory_limits())])


def get_available_memory_bytes() -> int:
    """Return the memory that can be allocated without swapping or exceeding a cgroup limit."""
    cgroup_available = (max(0, limit - used) for limit, used in _read_memory_limits())
    return min([psutil.virtual_memory().available, *cgroup_available])


def limit_default_threads() -> None:
    """Size the thread pools of libraries that are not imported yet. Their defaults ignore cgroup quotas."""
    if any(quota < (os.process_cpu_count() or 1) for quota in _read_cpu_quotas()):
        for variable in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS"):
            os.environ.setdefault(variable, str(count_usable_cores()))


def _read_cpu_quotas() -> Iterator[int]:
    """Yield each quota in whole cores, at least 1."""
    for directory in _find_cgroup_directories("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other cgroup version, or "max"
                quota, period = (
                    int(field) for file in files for field in (directory / file).read_text().split()
                )
                if quota > 0:
                    yield max(1, quota // period)


def _read_memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each limit with the bytes that its cgroup uses."""
    for directory in _find_cgroup_directories("memory"):
        used_bytes = 0
        with suppress(OSError):
            counters = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
            used_bytes = sum(int(counters.get(key, 0)) for key in _UNRECLAIMABLE_KEYS)
        for file in _MEMORY_LIMIT_FILES:
            with suppress(OSError, ValueError):  # the other cgroup version, or "max"
                yield int((directory / file).read_text()), used_bytes


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its visible ancestors, in v1's hierarchy for `controller` and v2's."""
    try:
        memberships, mounts = (
            (_PROCESS_DIRECTORY / name).read_text(errors="surrogateescape").splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:  # not Linux
        return
    cgroup_by_filesystem = {
        "cgroup" if controllers else "cgroup2": PurePosixPath(path)
        for _, controllers, path in (line.split(":", 2) for line in memberships)
        if not controllers or controller in controllers.split(",")
    }
    for mount in mounts:
        fields = [_decode_octal_escapes(field) for field in mount.split(" ")]
        root, mount_point, filesystem, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        cgroup = cgroup_by_filesystem.get(filesystem)
        if cgroup and (filesystem == "cgroup2" or controller in options):
            # A container may mount only its own cgroup, under a root that its namespace does not show.
            relative = cgroup.relative_to(root) if cgroup.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, path) for path in (relative, *relative.parents))


def _decode_octal_escapes(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
