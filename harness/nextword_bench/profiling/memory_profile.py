"""The resident memory of one call, over time and by source line, from memory-profiler."""

import linecache
import re
import time
from collections import Counter
from collections.abc import Callable
from itertools import batched
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import psutil
from memory_profiler import CodeMap, LineProfiler, memory_usage

from nextword_bench.measurement.memory import get_resident_bytes
from nextword_bench.profiling.function_profile import format_function_name, locate_source_file
from nextword_bench.profiling.schema import MAX_TRACED_LINES, FunctionMemory, LineMemory
from nextword_bench.system.redaction import redact_text

_POLL_INTERVAL_S = 0.001
_MAX_TIMELINE_POINTS = 500
_MB_PER_MIB = 2**20 / 1e6
# The library files that allocate a decoder's tensors.
_TRACED_LIBRARY_FILES = re.compile(r"transformers/(generation/utils|cache_utils|models/\w+/modeling_\w+)\.py")


def record_timeline(call: Callable[[], object]) -> list[tuple[float, float]]:
    """Return (ms, MB) points of the resident memory during `call`, both relative to its start.

    Another process polls the memory. The samples are reduced to the maximum of every bin.
    """
    start_s, initial_bytes = 0.0, 0

    def run_call() -> float:
        nonlocal start_s, initial_bytes
        initial_bytes = psutil.Process().memory_info().rss
        start_s = time.time()
        call()
        return time.time()

    _release_freed_blocks()
    samples, end_s = memory_usage(run_call, _POLL_INTERVAL_S, timestamps=True, retval=True, max_iterations=1)
    points = [
        (1e3 * (min(timestamp_s, end_s) - start_s), resident_mib * _MB_PER_MIB - initial_bytes / 1e6)
        for resident_mib, timestamp_s in samples
        if timestamp_s > start_s
    ]
    bins = batched(points, len(points) // _MAX_TIMELINE_POINTS + 1, strict=False)
    return [(0, 0), *(max(bin_points, key=lambda point: point[1]) for bin_points in bins)]


class LineMemoryProfiler(LineProfiler):  # type: ignore[misc]
    """A line profiler for the user's functions, this package's, and those of `_TRACED_LIBRARY_FILES`."""

    def __init__(self, checkout_directory: Path) -> None:
        super().__init__()
        self.code_map = _LineUsageMap()
        self._checkout_directory = checkout_directory

    def profile_call(self, call: Callable[[], object]) -> None:
        _release_freed_blocks()
        with self:
            call()

    def trace_memory_usage(self, frame: FrameType, event: str, arg: Any) -> Any:
        """Handle a `sys.settrace` event, and register the functions to trace as they are called."""
        if event == "call":
            if not self._should_trace(frame.f_code):
                return None
            self.code_map.setdefault(frame.f_code, {})
            self.code_map.previous_bytes.pop(frame.f_code, None)
        return super().trace_memory_usage(frame, event, arg)

    def list_functions(self) -> list[FunctionMemory]:
        """Return the profiles of the traced functions, in descending order of their largest increment."""
        functions = [self._build_function_profile(code) for code in self.code_map if self.code_map[code]]
        return sorted(functions, key=lambda function: -max(line.increment_mb for line in function.lines))

    def _build_function_profile(self, code: CodeType) -> FunctionMemory:
        lines = [
            LineMemory(
                number=line_number,
                source=redact_text(linecache.getline(code.co_filename, line_number).rstrip()),
                hit_count=usage.hit_count,
                increment_mb=usage.max_increment_bytes / 1e6,
                max_resident_mb=usage.max_resident_bytes / 1e6,
            )
            for line_number, usage in sorted(self.code_map[code].items())
        ]
        return FunctionMemory(
            function=format_function_name(code, self._checkout_directory),
            lines=lines,
            is_user_code=locate_source_file(code.co_filename, self._checkout_directory).origin == "user",
            is_truncated=self.code_map.line_event_counts[code] > MAX_TRACED_LINES,
        )

    def _should_trace(self, code: CodeType) -> bool:
        if code.co_name.startswith("<"):  # a lambda or generator expression counts as part of its line
            return False
        file, origin = locate_source_file(code.co_filename, self._checkout_directory)
        return origin in ("user", "first_party") or bool(_TRACED_LIBRARY_FILES.fullmatch(file))


class _LineUsage(NamedTuple):
    max_increment_bytes: int
    max_resident_bytes: int  # relative to the first traced line
    hit_count: int


class _LineUsageMap(CodeMap):  # type: ignore[misc]
    """Maps a code object to its `_LineUsage` by line number. An increment is from the previous line event.

    The base class subtracts the maximum that the previous line ever reached, which is wrong in a loop.
    """

    def __init__(self) -> None:
        super().__init__(include_children=False, backend="psutil")
        self.previous_bytes: dict[CodeType, int] = {}
        self.line_event_counts: Counter[CodeType] = Counter()
        self._process = psutil.Process()
        self._initial_bytes: int | None = None

    def trace(self, code: CodeType, lineno: int, prev_lineno: int | None) -> None:
        """Record the resident memory after line `lineno` of `code`."""
        self.line_event_counts[code] += 1
        if self.line_event_counts[code] > MAX_TRACED_LINES:
            return
        current_bytes = self._process.memory_info().rss
        self._initial_bytes = self._initial_bytes or current_bytes
        previous_bytes = self.previous_bytes.get(code)
        self.previous_bytes[code] = current_bytes
        if previous_bytes is None:
            return
        increment_bytes = current_bytes - previous_bytes
        resident_bytes = current_bytes - self._initial_bytes
        usage = self[code].get(lineno, _LineUsage(increment_bytes, resident_bytes, 0))
        self[code][lineno] = _LineUsage(
            max(increment_bytes, usage.max_increment_bytes),
            max(resident_bytes, usage.max_resident_bytes),
            usage.hit_count + 1,
        )


def _release_freed_blocks() -> None:
    """Trim the heap, or a KV cache's small tensors would reuse the previous call's blocks unnoticed."""
    get_resident_bytes("cpu")
