"""Detects which files any process opens, through Linux's inotify. Native code cannot bypass it."""

import ctypes
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from nextword_bench.system.host import is_linux

_IN_OPEN, _IN_ONESHOT = 0x20, 0x80000000  # from linux/inotify.h
_EVENT_HEADER = struct.Struct("iIII")  # struct inotify_event: watch descriptor, mask, cookie, name length
_OVERFLOW_DESCRIPTOR = -1
_READ_BYTES = 65536


class FileWatcher:
    """A context manager that watches `paths`. A directory stands for everything in it.

    On exit, `opened_paths` has those that were opened, unless `is_complete` is false: the platform has no
    inotify, or one of its limits was reached.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self.opened_paths: set[Path] = set()
        self.is_complete = False
        self._paths = [path for path in paths if path.exists()]
        self._paths_by_watch: dict[int, list[Path]] = {}  # links to one file share a watch
        self._descriptor = -1

    def __enter__(self) -> Self:
        if is_linux():
            libc = ctypes.CDLL(None)
            self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            self.is_complete = self._descriptor >= 0 and self._add_watches(libc)
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._descriptor < 0:
            return
        try:
            with suppress(BlockingIOError):
                while events := os.read(self._descriptor, _READ_BYTES):
                    self._parse_events(events)
        finally:
            os.close(self._descriptor)

    def _add_watches(self, libc: ctypes.CDLL) -> bool:
        # All directories are listed first, because listing one opens it.
        targets = [
            (path, target)
            for path in self._paths
            for target in ([directory for directory, _, _ in os.walk(path)] or [str(path)])
        ]
        mask = ctypes.c_uint32(_IN_OPEN | _IN_ONESHOT)
        for path, target in targets:
            watch = libc.inotify_add_watch(self._descriptor, os.fsencode(target), mask)
            if watch < 0:
                return False
            self._paths_by_watch.setdefault(watch, []).append(path)
        return True

    def _parse_events(self, events: bytes) -> None:
        offset = 0
        while offset < len(events):
            watch, _, _, name_length = _EVENT_HEADER.unpack_from(events, offset)
            offset += _EVENT_HEADER.size + name_length
            if watch == _OVERFLOW_DESCRIPTOR:
                self.is_complete = False
            else:
                self.opened_paths.update(self._paths_by_watch[watch])
