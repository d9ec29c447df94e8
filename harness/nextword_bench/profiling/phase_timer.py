"""A timer that records every phase transition in one call, and excludes its own overhead.

Inside the model it sees only the hooked boundaries. Between forward passes it intercepts every tensor
operation, and classifies it by its tensors: scores belong to token selection, keys and values to the cache,
other large tensors to a phase of their own, and token ids to the loop's Python overhead.
"""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from nextword_bench.profiling.hooks import Boundary
from nextword_bench.profiling.schema import Phase

# The operation kinds are tensor operations outside any boundary. "instrumentation" is this timer's overhead.
SpanKind = Phase | Literal["pick operation", "cache operation", "instrumentation"]

# Outside a model, these start a forward pass that the decoder implements inline.
_FORWARD_FUNCTIONS = {
    functional.embedding,
    functional.linear,
    functional.layer_norm,
    functional.scaled_dot_product_attention,
    torch.addmm,
    torch.mm,
    torch.matmul,
    Tensor.matmul,
    Tensor.__matmul__,
}
_SELECTION_FUNCTIONS = {torch.argmax, Tensor.argmax, torch.multinomial, Tensor.multinomial}
# Applied to logits, these also end an inline pass, whichever kernel computed the logits.
_LOGITS_FUNCTION_NAMES = {"softmax", "log_softmax", "sort", "topk", "numpy"}
_FILL_FUNCTION_NAME = re.compile(r"(new_)?(zero|one|full|fill|empty|rand|randn)s?(_|_like)?")
_MIN_LARGE_TENSOR_SIZE = 16_384  # elements; with fewer, an operation is mostly its dispatch
_CACHE_NDIM = 4  # rows, heads, positions, head size
_FORWARD_PHASES = ("prefill", "forward", "draft")


class PhaseTimer(TorchFunctionMode):
    """A `BoundaryListener` that times one call. On an accelerator it uses events, and never blocks."""

    def __init__(self, vocabulary_size: int, device: str, intercepts_operations: bool = True) -> None:
        """Without `intercepts_operations`, all time outside the hooked boundaries counts as "python"."""
        super().__init__()
        self.intercepts_operations = intercepts_operations
        self.operation_counts: Counter[SpanKind] = Counter()  # by the phase that includes their dispatch
        self.has_inline_pass = False  # whether part of the model ran outside the hooked boundaries
        self._logits_shape = (vocabulary_size,)  # of the last dimension
        self._device = device
        self._read_clock: Callable[[], Any] = time.perf_counter_ns if device == "cpu" else self._record_event
        self._span_starts: list[tuple[Any, SpanKind]] = []  # a timestamp or an event, and the span's kind
        self._boundary_stack: list[tuple[Boundary, Phase]] = []
        self._forward_phase: Phase = "prefill"  # "forward" after the first logits
        self._outer_phase: Phase = "python"  # outside all boundaries; a forward phase during an inline pass
        self._is_intercepting = False

    def time_phases[T](self, call: Callable[[], T]) -> T:
        """Run `call`, and return its result. `compute_durations_ms` then returns the times."""
        self._start_intercepting()
        self._span_starts.append((self._read_clock(), "python"))
        try:
            return call()
        finally:
            self._span_starts.append((self._read_clock(), "python"))
            self._stop_intercepting()

    def compute_durations_ms(self, dispatch_overhead_ms: float = 0) -> dict[SpanKind, float]:
        """Return the total time by span kind, minus `dispatch_overhead_ms` per intercepted operation."""
        if self._device != "cpu":
            torch.accelerator.synchronize()
        durations_ms: dict[SpanKind, float] = defaultdict(float)
        for (start, kind), (end, _) in pairwise(self._span_starts):
            durations_ms[kind] += (end - start) / 1e6 if self._device == "cpu" else start.elapsed_time(end)
        for kind, operation_count in self.operation_counts.items():
            durations_ms[kind] = max(0, durations_ms[kind] - operation_count * dispatch_overhead_ms)
        return durations_ms

    # The next three methods append to `_span_starts` directly: a helper's call would fall into the spans.

    def enter_boundary(self, boundary: Boundary, arguments: tuple[Any, ...]) -> None:
        self._span_starts.append((self._read_clock(), "instrumentation"))
        stack = self._boundary_stack
        if not stack:
            self._stop_intercepting()
        phase = self._forward_phase
        if boundary in ("cache", "draft", "pick"):
            phase = boundary
        elif stack and stack[-1][1] in _FORWARD_PHASES:
            phase = stack[-1][1]
        elif boundary == "compiled" and self._contains_logits(arguments):
            phase = "pick"
        stack.append((boundary, phase))
        self._span_starts.append((self._read_clock(), phase))

    def exit_boundary(self, result: Any) -> None:
        self._span_starts.append((self._read_clock(), "instrumentation"))
        stack = self._boundary_stack
        boundary, phase = stack.pop()
        enclosing_phase = stack[-1][1] if stack else None
        if phase == self._forward_phase and phase != enclosing_phase:
            self._update_forward_pass(has_ended=boundary != "module" or self._contains_logits(result))
        if not stack:
            self._start_intercepting()
        next_phase = enclosing_phase or self._outer_phase
        self._span_starts.append((self._read_clock(), next_phase))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._boundary_stack:
            return func(*args, **kwargs or {})
        self._span_starts.append((self._read_clock(), "instrumentation"))
        if func in _FORWARD_FUNCTIONS:
            self._outer_phase = self._forward_phase
            self.has_inline_pass = True
        elif self._outer_phase != "python" and self._starts_token_selection(func, args):
            self._update_forward_pass(has_ended=True)
        self.operation_counts[self._outer_phase] += 1
        span_index = len(self._span_starts)
        self._span_starts.append((self._read_clock(), self._outer_phase))
        result = func(*args, **kwargs or {})
        self._span_starts.append((self._read_clock(), "instrumentation"))
        if self._outer_phase == "python":
            start, _ = self._span_starts[span_index]
            self._span_starts[span_index] = start, self._classify_operation(func, args, result)
        if func in _FORWARD_FUNCTIONS:
            self._update_forward_pass(has_ended=self._contains_logits(result))
        self._span_starts.append((self._read_clock(), self._outer_phase))
        return result

    def _classify_operation(self, function: Any, arguments: tuple[Any, ...], result: Any) -> SpanKind:
        """Classify an operation between forward passes by its first operand, or a fill by its result."""
        is_fill = _FILL_FUNCTION_NAME.fullmatch(getattr(function, "__name__", ""))
        operand = result if is_fill or not arguments else arguments[0]
        if isinstance(operand, list | tuple) and operand:
            operand = operand[0]
        if isinstance(operand, Tensor) and operand.is_floating_point():
            if operand.ndim >= _CACHE_NDIM:
                return "cache operation"
            if not is_fill or self._contains_logits(operand):
                return "pick operation"
        return (
            "tensor" if isinstance(result, Tensor) and result.numel() >= _MIN_LARGE_TENSOR_SIZE else "python"
        )

    def _update_forward_pass(self, has_ended: bool) -> None:
        """End the current forward pass, or let it continue outside the boundaries until it yields logits."""
        if has_ended:
            self._forward_phase, self._outer_phase = "forward", "python"
        else:
            self._outer_phase = self._forward_phase

    def _starts_token_selection(self, function: Any, arguments: tuple[Any, ...]) -> bool:
        if function in _SELECTION_FUNCTIONS:
            return True
        name = getattr(function, "__name__", "")
        return name in _LOGITS_FUNCTION_NAMES and self._contains_logits(arguments[:1])

    def _contains_logits(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.shape[-1:] == self._logits_shape and value.is_floating_point()
        if isinstance(value, Mapping):
            return any(map(self._contains_logits, value.values()))
        return type(value) is tuple and any(map(self._contains_logits, value))

    def _start_intercepting(self) -> None:
        if self.intercepts_operations and not self._is_intercepting:
            self.__enter__()  # type: ignore[no-untyped-call]
            self._is_intercepting = True

    def _stop_intercepting(self) -> None:
        """Exit this mode. Below a mode of the decoder's it cannot exit, and passes operations through."""
        if self._is_intercepting and _get_current_function_mode() is self:
            self.__exit__(None, None, None)
            self._is_intercepting = False

    def _record_event(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event
