"""Phase times of a call, corrected for instrumentation so that their sum is comparable to a plain latency."""

import statistics
from collections.abc import Callable
from typing import get_args

import torch

from nextword_bench.measurement.timer import time_call
from nextword_bench.profiling.phase_timer import PhaseTimer, SpanKind
from nextword_bench.profiling.schema import Phase

_OUTER_SPAN_KINDS: tuple[SpanKind, ...] = ("python", "pick", "pick operation", "cache operation", "tensor")
_MAX_OVERHEAD_FRACTION = 0.01  # of a call; more instrumentation also slows the code around it
_CALIBRATION_SAMPLE_COUNT = 9
_CALIBRATION_LOOP_COUNT = 10  # per sample


class PhaseProfiler:
    """Measures the phases of one case's calls.

    If steps are as fast as an n-gram model's, intercepting every operation distorts the times. The total
    outside the model then comes from a call without interception, and only its proportions from one with it.
    """

    def __init__(self, vocabulary_size: int, device: str) -> None:
        self._vocabulary_size = vocabulary_size
        self._device = device
        self._has_high_overhead = False

    def measure_phases_ms(self, run_call: Callable[[PhaseTimer], None]) -> dict[Phase, float]:
        """Return the time by phase. `run_call` makes one call of the decoder under the given timer."""
        coarse_timer = None
        if self._has_high_overhead:
            coarse_timer = PhaseTimer(self._vocabulary_size, self._device, intercepts_operations=False)
            run_call(coarse_timer)
        timer = PhaseTimer(self._vocabulary_size, self._device)
        run_call(timer)
        durations_ms = timer.compute_durations_ms(_measure_dispatch_overhead_ms(self._device))
        if not timer.has_inline_pass:  # which only interception can detect
            if durations_ms["instrumentation"] > _MAX_OVERHEAD_FRACTION * sum(durations_ms.values()):
                self._has_high_overhead = True
            if coarse_timer is not None:
                durations_ms = _distribute_outer_time(coarse_timer.compute_durations_ms(), durations_ms)
        durations_ms["pick"] += durations_ms["pick operation"]
        durations_ms["cache"] += durations_ms["cache operation"]
        return {phase: durations_ms[phase] for phase in get_args(Phase) if phase in durations_ms}


def _distribute_outer_time(
    coarse_ms: dict[SpanKind, float], detailed_ms: dict[SpanKind, float]
) -> dict[SpanKind, float]:
    """Return `coarse_ms` with its time outside the model divided in the proportions of `detailed_ms`."""
    outer_ms = {kind: detailed_ms[kind] for kind in _OUTER_SPAN_KINDS}
    scale = coarse_ms["python"] / (sum(outer_ms.values()) or 1)
    return coarse_ms | {kind: scale * duration_ms for kind, duration_ms in outer_ms.items()}


def _measure_dispatch_overhead_ms(device: str) -> float:
    """Return torch's time to route one operation to a `PhaseTimer`, which the timer itself cannot observe."""
    scores = torch.zeros(1, 2, device=device)
    tokens = torch.zeros(1, 2, dtype=torch.long, device=device)

    def run_operations(_step_callback: object = None) -> None:
        for _ in range(_CALIBRATION_LOOP_COUNT):
            scores[:, -1].float()
            torch.cat([tokens, tokens], dim=1).shape  # noqa: B018

    intercepted_ms, plain_ms = [], []
    for _ in range(_CALIBRATION_SAMPLE_COUNT):
        timer = PhaseTimer(0, device)
        timer.time_phases(run_operations)
        durations_ms = timer.compute_durations_ms()
        del durations_ms["instrumentation"]
        intercepted_ms.append(sum(durations_ms.values()))
        plain_ms.append(time_call(run_operations, device).latency_ms)
    return (statistics.median(intercepted_ms) - statistics.median(plain_ms)) / timer.operation_counts.total()
