"""The cost of every Python function in one call, from cProfile, under checkout-independent names."""

import cProfile
import sys
import sysconfig
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import nextword_bench
from nextword_bench import measurement, profiling, tasks, workers
from nextword_bench.profiling.schema import Cost, Costs
from nextword_bench.system.redaction import redact_text

_PACKAGE_NAME = nextword_bench.__name__
_ROOT_DIRECTORY_NAMES = (_PACKAGE_NAME, "site-packages", "dist-packages")
_INSTRUMENTATION_PREFIXES = tuple(
    f"{package.__name__.replace('.', '/')}/" for package in (measurement, profiling, tasks, workers)
)


class SourceLocation(NamedTuple):
    """A source file, identified independently of where it is installed or checked out."""

    file: str  # relative to the import root, or to the user's checkout
    # "first_party" is this package's code under test, and "instrumentation" its measuring code.
    origin: Literal["user", "first_party", "library", "instrumentation"]


@cache
def locate_source_file(file_name: str, checkout_directory: Path) -> SourceLocation:
    """Classify `file_name`, the `co_filename` of a code object."""
    path = Path(file_name)
    root_indices = [index for index, part in enumerate(path.parts) if part in _ROOT_DIRECTORY_NAMES]
    if root_indices:
        root_name, *parts = path.parts[root_indices[-1] :]
        if root_name != _PACKAGE_NAME:
            return SourceLocation("/".join(parts), "library")
        file = "/".join([root_name, *parts])
        return SourceLocation(
            file, "instrumentation" if file.startswith(_INSTRUMENTATION_PREFIXES) else "first_party"
        )
    stdlib_directory = sysconfig.get_path("stdlib")
    if path.is_relative_to(stdlib_directory):
        return SourceLocation(path.relative_to(stdlib_directory).as_posix(), "library")
    if not path.is_absolute():  # such as <string>
        return SourceLocation(file_name, "library")
    if path.is_relative_to(checkout_directory):
        return SourceLocation(path.relative_to(checkout_directory).as_posix(), "user")
    return SourceLocation(file_name, "user")


def format_function_name(code: CodeType, checkout_directory: Path) -> str:
    """Return "name (file)". The line number is omitted, because an unrelated edit would change it."""
    location = locate_source_file(code.co_filename, checkout_directory)
    return redact_text(f"{code.co_qualname.replace('.<locals>', '')} ({location.file})")


class FunctionProfiler(cProfile.Profile):
    """A profiler that counts native code, such as an operator or a sleep, as its caller's self time."""

    def __init__(self, checkout_directory: Path) -> None:
        super().__init__()
        self._checkout_directory = checkout_directory
        self._attributed_s: dict[CodeType, float] = defaultdict(float)

    def enable(self, subcalls: bool = False, builtins: bool = False) -> None:
        """Override the defaults, which `runcall` uses and which take precedence over the constructor's."""
        super().enable(subcalls=subcalls, builtins=builtins)

    @contextmanager
    def attribute_library_time(self) -> Iterator[None]:
        """Attribute the time in library code to the innermost function on the stack that is not in a library.

        cProfile's total time is unsuitable: it includes the user's layers that torch calls back.
        """
        stack: list[CodeType] = []
        last_event_s = 0.0

        @cache
        def is_library_file(file_name: str) -> bool:
            return locate_source_file(file_name, self._checkout_directory).origin == "library"

        def trace_event(frame: FrameType, event: str, _argument: object) -> Any:
            nonlocal last_event_s
            if is_library_file(frame.f_code.co_filename):
                return None
            event_s = time.perf_counter()
            frame.f_trace_lines = False
            if stack:
                self._attributed_s[stack[-1]] += event_s - last_event_s
            if event == "call":
                stack.append(frame.f_code)
            elif event == "return":
                stack.pop()
            last_event_s = event_s
            return trace_event

        previous_trace_function = sys.gettrace()
        sys.settrace(trace_event)
        try:
            yield
        finally:
            sys.settrace(previous_trace_function)

    def compute_costs(self) -> Costs:
        """Return the cost of every profiled function, except those of the instrumentation."""
        costs: Costs = defaultdict(Cost)
        for entry in self.getstats():
            code = entry.code
            if isinstance(code, str):  # a built-in function
                continue
            if locate_source_file(code.co_filename, self._checkout_directory).origin == "instrumentation":
                continue
            cost = costs[format_function_name(code, self._checkout_directory)]
            cost.call_count += entry.callcount
            cost.self_ms += 1e3 * entry.inlinetime
            cost.total_ms += 1e3 * entry.totaltime
            cost.attributed_ms += 1e3 * self._attributed_s.get(code, entry.inlinetime)
        return dict(costs)
