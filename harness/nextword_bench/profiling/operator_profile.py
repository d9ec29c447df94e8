"""The cost of every operator in one call, from torch.profiler, and the call's trace for Perfetto."""

import gzip
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.profiler import record_function

from nextword_bench.measurement.tracing import TraceEvent, record_trace
from nextword_bench.profiling.hooks import Boundary
from nextword_bench.profiling.schema import Cost, Costs
from nextword_bench.system.redaction import redact_text

_DEVICE_EVENT_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_SPAN_NAMES: dict[Boundary, str] = {"module": "model", "pass": "model", "compiled": "compiled code"}
_TRACE_COMPRESSION_LEVEL = 4

_SIGNATURE_PREFIX_PATTERN = re.compile(r"^void |^std::enable_if<.*?>::type |\(anonymous namespace\)::")
_FUNCTION_NAME_PATTERN = re.compile(r"([\w:]+)[<(]")
_FUNCTOR_PATTERN = re.compile(r"at::native::(?:binary_internal::)?(\w+)[<(]")
_WRAPPER_FUNCTOR_PATTERN = re.compile(
    r"gpu_kernel_impl\w*|(AUnary|BUnary|Binary)Functor|ReduceOp|func_wrapper_t|OpaqueType"
)


class OperatorProfiler:
    """Records one call. As a `BoundaryListener` it adds spans, also around kernels that are not torch's."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._open_spans: list[record_function] = []
        self._events: list[TraceEvent] = []

    @contextmanager
    def record_call(self) -> Iterator[None]:
        with record_trace(self._device) as self._events, record_function("call"):
            yield
            if self._device != "cpu":
                torch.accelerator.synchronize()

    def enter_boundary(self, boundary: Boundary, arguments: tuple[Any, ...]) -> None:
        self._open_spans.append(record_function(_SPAN_NAMES.get(boundary, boundary)).__enter__())

    def exit_boundary(self, result: Any) -> None:
        self._open_spans.pop().__exit__(None, None, None)

    def record_step(self, tokens: int = 1, /) -> None:
        """Add an empty span to the trace. This method is the call's `StepCallback`."""
        with record_function("tick"):
            pass

    def compute_costs(self) -> Costs:
        """Return the costs of CPU operators or device kernels. `key_averages` is ten times slower."""
        if self._device == "cpu":
            return compute_event_costs([event for event in self._events if event.get("cat") == "cpu_op"])
        kernels = [event for event in self._events if event.get("cat") in _DEVICE_EVENT_CATEGORIES]
        return compute_event_costs(
            [event | {"name": shorten_kernel_name(event["name"])} for event in kernels]
        )

    def export_trace(self) -> bytes:
        """Return the redacted trace as gzip-compressed JSON in Chrome's trace event format."""
        events = _map_strings(cache(redact_text), self._events)
        return gzip.compress(json.dumps({"traceEvents": events}).encode(), _TRACE_COMPRESSION_LEVEL)


def compute_event_costs(events: list[TraceEvent]) -> Costs:
    """Sum `events` by name. An event's self time excludes the events nested in it on the same thread."""
    call_counts: Counter[str] = Counter()
    self_us: dict[str, float] = defaultdict(float)
    total_us: dict[str, float] = defaultdict(float)
    stacks_by_thread: dict[tuple[object, object], list[TraceEvent]] = defaultdict(list)
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        name, duration_us = event["name"], event["dur"]
        stack = stacks_by_thread[event["pid"], event["tid"]]
        midpoint_us = event["ts"] + duration_us / 2  # start and end times are rounded, and may overlap
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= midpoint_us:
            stack.pop()
        if stack:
            self_us[stack[-1]["name"]] -= duration_us
        self_us[name] += duration_us
        if all(parent["name"] != name for parent in stack):  # one overload often calls another
            call_counts[name] += 1
            total_us[name] += duration_us
        stack.append(event)
    return {
        redact_text(name): Cost(
            call_count=call_count,
            self_ms=self_us[name] / 1e3,
            total_ms=total_us[name] / 1e3,
            attributed_ms=self_us[name] / 1e3,
        )
        for name, call_count in call_counts.items()
    }


@cache
def shorten_kernel_name(signature: str) -> str:
    """Reduce a kernel's C++ `signature`, which has hundreds of characters, to a name for tables.

    Most of torch's kernels are a generic loop over a functor, so the functor's name is included for those.
    """
    stripped_signature = _SIGNATURE_PREFIX_PATTERN.sub("", signature)
    function_match = _FUNCTION_NAME_PATTERN.match(stripped_signature)
    if function_match is None:
        return signature
    name = function_match[1].removeprefix("at::native::")
    functors = [
        functor
        for functor in _FUNCTOR_PATTERN.findall(stripped_signature, function_match.end())
        if not _WRAPPER_FUNCTOR_PATTERN.fullmatch(functor)
    ]
    is_generic = "elementwise_kernel" in name or name == "reduce_kernel"
    return f"{name}<{functors[0]}>" if is_generic and functors else name


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    """Apply `function` to every string in the JSON `value`, except to object keys."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_strings(function, child) for key, child in value.items()}
    if isinstance(value, list):
        return [_map_strings(function, child) for child in value]
    return value
