"""Finds a process's descendants, including those that have left its process group."""

import ctypes
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from nextword_bench.system.host import is_linux

_PR_SET_CHILD_SUBREAPER = 36  # from linux/prctl.h


def become_subreaper() -> None:
    """On Linux, make this process the parent of orphaned descendants, so that daemons stay in its tree."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def find_descendants(pid: int) -> list[psutil.Process]:
    """List the live descendants of `pid`, each after its parent."""
    descendants = []
    for child_pid in find_child_pids(pid):
        with suppress(psutil.NoSuchProcess):
            if (child := psutil.Process(child_pid)).status() != psutil.STATUS_ZOMBIE:
                descendants += [child, *find_descendants(child_pid)]
    return descendants


def find_child_pids(pid: int) -> list[int]:
    """List the children of `pid`. This runs between timed calls, so it avoids psutil's scan if it can."""
    child_pids: list[int] = []
    if _has_children_files():
        for file in Path(f"/proc/{pid}/task").glob("*/children"):
            with suppress(OSError):  # the thread has exited
                child_pids += map(int, file.read_bytes().split())
    else:
        with suppress(psutil.NoSuchProcess):
            child_pids = [child.pid for child in psutil.Process(pid).children()]
    return child_pids


def apply_to_processes(action: Callable[[psutil.Process], None], processes: Iterable[psutil.Process]) -> None:
    """Call `action` on each of `processes`, skipping those that have exited."""
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # Windows denies access to an exiting one
            action(process)


def get_tree_cpu_seconds() -> float:
    """Sum the CPU time of this process, its descendants, and the children that they have reaped."""
    process_times = os.times()
    times = [process_times.children_user, process_times.children_system]
    apply_to_processes(lambda process: times.extend(process.cpu_times()[:4]), find_descendants(os.getpid()))
    return sum(times) + time.process_time()


@cache
def _has_children_files() -> bool:
    return is_linux() and Path(f"/proc/self/task/{os.getpid()}/children").exists()
