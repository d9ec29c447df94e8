"""Raw measurements, which workers send to the parent process. They can be unpickled without torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# The source of `ttft_ms`: a timed call's first step callback, or a separate call for one token.
TtftMethod = Literal["tick", "single_token_call"]


class Measurement(NamedTuple):
    """One raw value of one metric."""

    metric: str
    value: float
    sample: int | None = None  # None if the metric is measured once per case
    step: int | None = None


class TimedSegment(NamedTuple):
    """A part of a call that ran without being suspended."""

    elapsed_ms: float
    scheduler_wait_ms: float  # the time spent waiting for a core, summed over the active threads


@dataclass
class MeasurementSet:
    """Measurements, and the reasons why others are missing."""

    values: list[Measurement] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # the reason, by metric
    notes: list[str] = field(default_factory=list)  # appended to the case's note

    def add(self, metric: str, value: float, sample: int | None = None, step: int | None = None) -> None:
        self.values.append(Measurement(metric, value, sample, step))

    def extend(self, other: MeasurementSet) -> None:
        self.values += other.values
        self.missing |= other.missing
        self.notes += other.notes

    def remove(self, *metrics: str, from_sample: int = 0) -> None:
        """Remove the values of `metrics` whose sample index is at least `from_sample`."""
        self.values = [
            measurement
            for measurement in self.values
            if measurement.metric not in metrics or (measurement.sample or 0) < from_sample
        ]


def average_by_sample(measurements: Sequence[Measurement], metric: str) -> dict[int, float]:
    """Return the mean value of `metric` in each sample, by sample index."""
    values_by_sample: dict[int, list[float]] = {}
    for measurement in measurements:
        if measurement.metric == metric and measurement.sample is not None:
            values_by_sample.setdefault(measurement.sample, []).append(measurement.value)
    return {sample: sum(values) / len(values) for sample, values in values_by_sample.items()}


def get_case_values(measurements: Sequence[Measurement]) -> dict[str, float]:
    """Return the values that are measured once per case, by metric."""
    return {
        measurement.metric: measurement.value for measurement in measurements if measurement.sample is None
    }
