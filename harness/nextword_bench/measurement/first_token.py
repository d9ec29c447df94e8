"""Selection of one method for a case's `ttft_ms`: the first tick, or separate calls for one token."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

from nextword_bench.measurement.measurements import MeasurementSet, TtftMethod, average_by_sample

# A first tick is misplaced if it is much earlier than the latency of a call for one token, or if it is both
# much later than that and near the end of its own call.
_EARLY_RATIO = 0.6
_LATE_RATIO = 2.0
_CALL_END_FRACTION = 0.9
_MAX_ATTEMPTS = 3  # of the call for one token; the minimum counts, since noise only adds time
_REQUIRED_CONFIRMATIONS = 2  # ticks are no longer validated once the confirmation count reaches this


@dataclass
class FirstTokenTimer:
    """The state of that selection over the samples of one case."""

    validates_ticks: bool  # True for a custom decoder
    _has_unticked_sample: bool = False
    _confirmation_count: int = 0  # samples with a plausible first tick, minus those with a misplaced one
    _single_token_ms: dict[int, float] = field(default_factory=dict)  # by sample

    def add_sample(
        self, sample: int, measurements: MeasurementSet, time_single_token: Callable[[], float]
    ) -> None:
        """Process a timed call, whose `measurements` contain `ttft_ms` if its ticks matched its output."""
        tick_ms = average_by_sample(measurements.values, "ttft_ms").get(sample)
        if tick_ms is None or self._has_unticked_sample:
            self._has_unticked_sample = True
            self._single_token_ms[sample] = time_single_token()
            return
        if not self.validates_ticks or self._confirmation_count >= _REQUIRED_CONFIRMATIONS:
            return

        attempts_ms = [time_single_token()]
        while self._confirmation_count == 0 and len(attempts_ms) < _MAX_ATTEMPTS:
            if tick_ms >= _EARLY_RATIO * min(attempts_ms):
                break
            attempts_ms.append(time_single_token())
        latency_ms = average_by_sample(measurements.values, "latency_ms")[sample]
        is_early = tick_ms < _EARLY_RATIO * min(attempts_ms)
        is_late = tick_ms > max(_LATE_RATIO * min(attempts_ms), _CALL_END_FRACTION * latency_ms)
        self._confirmation_count += -1 if is_early or is_late else 1
        self._single_token_ms[sample] = median(attempts_ms)

    def apply_method(self, measurements: MeasurementSet) -> TtftMethod | None:
        """Keep the `ttft_ms` values of one method in the case's `measurements`, and return that method."""
        ticks_ms = average_by_sample(measurements.values, "ttft_ms")
        if not self._has_unticked_sample:
            if self._confirmation_count >= 0:
                return "tick" if ticks_ms else None
            measurements.notes.append(
                f"its tick is misplaced: the first came after {median(ticks_ms.values()):.2f} ms, "
                f"but a call for one token takes {median(self._single_token_ms.values()):.2f} ms; "
                "call tick after each step"
            )
        measurements.remove("ttft_ms", "step_ms")
        for sample, latency_ms in self._single_token_ms.items():
            measurements.add("ttft_ms", latency_ms, sample)
        return "single_token_call"
