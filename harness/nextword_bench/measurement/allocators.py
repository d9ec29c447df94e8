"""Makes resident memory follow live allocations, through the public API of whichever malloc is in use."""

import ctypes
import os
from functools import cache
from typing import Literal

from nextword_bench.system.host import is_linux

Allocator = Literal["glibc", "jemalloc", "tcmalloc", "mimalloc"]

_SYMBOLS: dict[Allocator, str] = {
    "jemalloc": "mallctl",
    "tcmalloc": "MallocExtension_ReleaseFreeMemory",
    "mimalloc": "mi_collect",
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_MMAP_THRESHOLD_BYTES = 16 << 10  # a block this large goes back to the kernel when it is freed
_MAX_FILLER_BYTES = _MMAP_THRESHOLD_BYTES << 12
_JEMALLOC_ALL_ARENAS = 4096  # MALLCTL_ARENAS_ALL
_MI_OPTION_PURGE_DELAY = 15  # decommit_delay before mimalloc 2.1
# The same settings, for the programs that a decoder starts.
_UNCACHED_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(_MMAP_THRESHOLD_BYTES),
    "MALLOC_TRIM_THRESHOLD_": str(_MMAP_THRESHOLD_BYTES),
    "MALLOC_CONF": "dirty_decay_ms:0,muzzy_decay_ms:0",
    "TCMALLOC_AGGRESSIVE_DECOMMIT": "true",
    "MIMALLOC_PURGE_DELAY": "0",
    "MIMALLOC_DECOMMIT_DELAY": "0",
}


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


def detect_allocator() -> Allocator | None:
    """Return the allocator behind `malloc`, or None if it is one that cannot be controlled."""
    return _detect_linux_allocator() if is_linux() else None


def release_free_memory() -> None:
    """Return the allocator's free blocks to the kernel."""
    match detect_allocator():
        case "glibc":
            _get_symbols().malloc_trim(0)
        case "jemalloc":
            _write_mallctl("thread.tcache.flush")
            _write_mallctl(f"arena.{_JEMALLOC_ALL_ARENAS}.purge")
        case "tcmalloc":
            _get_symbols().MallocExtension_MarkThreadIdle()  # flushes this thread's cache
            _get_symbols().MallocExtension_ReleaseFreeMemory()
        case "mimalloc":
            _get_symbols().mi_collect(True)


def disable_block_caching() -> None:
    """Make `free` return blocks to the kernel at once, in future children too. Time nothing after this."""
    os.environ.update(_UNCACHED_ENVIRONMENT)
    match detect_allocator():
        case "glibc":
            _disable_glibc_block_caching()
        case "jemalloc":
            arena_count = ctypes.c_uint()
            size = ctypes.c_size_t(ctypes.sizeof(arena_count))
            _get_symbols().mallctl(
                b"arenas.narenas", ctypes.byref(arena_count), ctypes.byref(size), None, ctypes.c_size_t(0)
            )
            for scope in ("arenas", *(f"arena.{index}" for index in range(arena_count.value))):
                for setting in ("dirty_decay_ms", "muzzy_decay_ms"):
                    _write_mallctl(f"{scope}.{setting}", ctypes.c_ssize_t(0))
        case "tcmalloc":
            _get_symbols().MallocExtension_SetNumericProperty(
                b"tcmalloc.aggressive_memory_decommit", ctypes.c_size_t(1)
            )
        case "mimalloc":
            _get_symbols().mi_option_set(_MI_OPTION_PURGE_DELAY, ctypes.c_long(0))


@cache
def _detect_linux_allocator() -> Allocator | None:
    symbols = _get_symbols()
    if hasattr(symbols, "gnu_get_libc_version"):  # which a preloaded allocator may have replaced
        before = bytes(_get_glibc().mallinfo())
        block = symbols.malloc(_MAX_FILLER_BYTES)
        is_from_glibc = bytes(_get_glibc().mallinfo()) != before
        symbols.free(block)
        if is_from_glibc:
            return "glibc"
    return next((name for name, symbol in _SYMBOLS.items() if hasattr(symbols, symbol)), None)


def _disable_glibc_block_caching() -> None:
    """Lower glibc's thresholds, and fill the heap's free chunks with blocks that are never touched or freed.

    malloc uses a free chunk before it maps new memory, and a chunk stays resident once it is touched.
    """
    symbols, glibc = _get_symbols(), _get_glibc()
    glibc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
    glibc.mallopt(_M_TRIM_THRESHOLD, _MMAP_THRESHOLD_BYTES)
    size, before = _MAX_FILLER_BYTES, glibc.mallinfo()
    while size >= _MMAP_THRESHOLD_BYTES:
        block = symbols.malloc(size)
        after = glibc.mallinfo()
        if block is None or after.hblks != before.hblks or after.arena != before.arena:  # no chunk fitted
            symbols.free(block)
            size, after = size // 2, glibc.mallinfo()
        before = after


def _write_mallctl(name: str, value: ctypes.c_ssize_t | None = None) -> None:
    pointer, size = (None, 0) if value is None else (ctypes.byref(value), ctypes.sizeof(value))
    _get_symbols().mallctl(name.encode(), None, None, pointer, ctypes.c_size_t(size))


@cache
def _get_symbols() -> ctypes.CDLL:
    """Return the process's global symbols, where a preloaded library takes precedence over libc."""
    symbols = ctypes.CDLL(None)
    symbols.malloc.argtypes, symbols.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    symbols.free.argtypes = [ctypes.c_void_p]
    return symbols


@cache
def _get_glibc() -> ctypes.CDLL:
    glibc = ctypes.CDLL("libc.so.6")
    glibc.mallinfo.restype = _MallocInfo
    return glibc
