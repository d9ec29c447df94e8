"""Reads a process's memory mappings on Linux. psutil parses every field, which takes twice as long."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import psutil

_FIELDS = ("Rss", "Pss", "Private_Clean", "Private_Dirty", "Anonymous", "Swap")  # in the file's order
_MAPPING = re.compile(
    r"^([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ \S+ *(.*)\n"
    + "".join(rf"(?:.*\n)*?{field}: +(\d+) kB\n" for field in _FIELDS),
    re.MULTILINE,
)
_SHARED_LIBRARY = re.compile(r"\.so(\.\d+)*( \(deleted\))?$")


class MemoryMapping(NamedTuple):
    """One entry of /proc/PID/smaps, with its sizes in bytes."""

    start: int
    stop: int
    path: str  # empty for an anonymous mapping
    rss: int
    pss: int
    private_clean: int
    private_dirty: int
    anonymous: int
    swap: int


def read_mappings(pid: int) -> list[MemoryMapping]:
    """Return the mappings of process `pid`, without those of shared libraries."""
    try:
        text = os.fsdecode(Path(f"/proc/{pid}/smaps").read_bytes())
    except OSError as error:  # the process has exited, or belongs to another user
        raise psutil.AccessDenied(pid) from error
    return [
        MemoryMapping(int(start, 16), int(stop, 16), path, *(int(size) * 1024 for size in sizes))
        for start, stop, path, *sizes in _MAPPING.findall(text)
        if not _SHARED_LIBRARY.search(path)
    ]
