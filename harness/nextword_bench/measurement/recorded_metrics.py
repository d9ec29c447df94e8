"""The metrics that a custom decoder reports through its `record_metric` argument."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, SupportsFloat

from nextword_bench.config.metrics import is_recorded_metric
from nextword_bench.errors import UsageError
from nextword_bench.measurement.measurements import Measurement, average_by_sample
from nextword_bench.measurement.statistics import DerivedMetric, Estimate, estimate_ratio_of_sums

# In `samples.csv`, these prefixes keep a recorded metric apart from the raw measurements, such as `tokens`.
_MEAN_PREFIX = "recorded:"
_WEIGHT_PREFIX = "weight:"
_FRACTION_LIMITS = (1.0, 100.0)  # the maximum of a fraction, and of a percentage


class WeightedSum(NamedTuple):
    """The sum of `value * weight`, and the sum of `weight`, over the records of one metric."""

    total: float = 0.0
    weight: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.weight

    def combine(self, other: WeightedSum) -> WeightedSum:
        return WeightedSum(self.total + other.total, self.weight + other.weight)


class MetricRecorder:
    """Accumulates a decoder's records until `take_sums` is called."""

    def __init__(self) -> None:
        self._sums: dict[str, WeightedSum] = {}

    def record_metric(self, name: str, value: SupportsFloat, weight: SupportsFloat = 1.0) -> None:
        """Add `value` to the weighted mean of the metric `name`. A record with the weight 0 is ignored."""
        if name not in self._sums:
            _check_metric_name(name)
        try:
            value, weight = float(value), float(weight)
        except TypeError, ValueError, RuntimeError:
            raise UsageError(f"record_metric({name!r}, ...): value and weight must be scalars") from None
        if weight == 0:
            return
        if weight < 0 or not math.isfinite(value * weight):
            raise UsageError(
                f"record_metric({name!r}, {value}, weight={weight}): "
                "value and weight must be finite, and weight must not be negative"
            )
        self._sums[name] = self._sums.get(name, WeightedSum()).combine(WeightedSum(value * weight, weight))

    def take_sums(self) -> dict[str, WeightedSum]:
        """Return the sums by metric, and reset them."""
        sums, self._sums = self._sums, {}
        return sums


def merge_sums(first: Mapping[str, WeightedSum], second: Mapping[str, WeightedSum]) -> dict[str, WeightedSum]:
    """Return the sums, by metric, over the records of both arguments."""
    return {
        name: first.get(name, WeightedSum()).combine(second.get(name, WeightedSum()))
        for name in {**first, **second}
    }


def convert_to_measurements(sums: Mapping[str, WeightedSum], sample: int) -> Iterator[Measurement]:
    """Yield the mean and the weight of each metric that was recorded in `sample`."""
    for name, weighted_sum in sums.items():
        yield Measurement(_MEAN_PREFIX + name, weighted_sum.mean, sample)
        yield Measurement(_WEIGHT_PREFIX + name, weighted_sum.weight, sample)


def list_recorded_metrics(measurements: Iterable[Measurement]) -> list[str]:
    """Return the names of the recorded metrics in `measurements`, in order of first appearance."""
    raw_names = dict.fromkeys(measurement.metric for measurement in measurements)
    return [name.removeprefix(_MEAN_PREFIX) for name in raw_names if name.startswith(_MEAN_PREFIX)]


def derive_recorded_metrics(measurements: Sequence[Measurement]) -> Iterator[DerivedMetric]:
    """Yield each weighted mean. Its interval treats samples, not records, as independent."""
    for name in list_recorded_metrics(measurements):
        means = average_by_sample(measurements, _MEAN_PREFIX + name)
        weights = average_by_sample(measurements, _WEIGHT_PREFIX + name)
        totals = [means[sample] * weight for sample, weight in weights.items()]
        estimate = estimate_ratio_of_sums(totals, list(weights.values()))
        yield name, _clip_to_range(estimate, list(means.values()))


def _clip_to_range(estimate: Estimate, values: Sequence[float]) -> Estimate:
    """Clip the interval at 0 if no value is negative, and then at 1 or 100 if no value is above that.

    The coverage is unchanged for a metric with that range. For any other it falls only if all `values` are on
    one side of the true mean, which the interval then almost always misses anyway.
    """
    if min(values) < 0:
        return estimate
    maximum = next((limit for limit in _FRACTION_LIMITS if max(values) <= limit), math.inf)
    return estimate.map(lambda value: min(max(value, 0.0), maximum))


def _check_metric_name(name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise UsageError(f"record_metric({name!r}, ...): name must be an identifier, such as 'acceptance'")
    if not is_recorded_metric(name):
        raise UsageError(f"record_metric({name!r}, ...): that is a built-in metric; choose another name")
