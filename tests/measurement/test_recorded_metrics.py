"""Tests of `record_metric` and of the estimates from its records."""

import math

import pytest
import torch

from nextword_bench import UsageError
from nextword_bench.config.thresholds import RegressionLimits
from nextword_bench.measurement.diagnostics import Diagnostics
from nextword_bench.measurement.recorded_metrics import (
    MetricRecorder,
    WeightedSum,
    convert_to_measurements,
    derive_recorded_metrics,
)
from nextword_bench.results.verdicts import check_budgets


def test_mean_is_weighted_within_and_across_samples():
    recorder, measurements = MetricRecorder(), []
    for sample in range(6):
        recorder.record_metric("tokens", torch.tensor(1.0), weight=3 if sample % 2 else 1)
        recorder.record_metric("tokens", 0)
        recorder.record_metric("tokens", math.nan, weight=0)
        measurements += convert_to_measurements(recorder.take_sums(), sample)
    ((name, estimate),) = derive_recorded_metrics(measurements)
    assert name == "tokens"
    assert "tokens" not in {measurement.metric for measurement in measurements}  # a raw measurement's name
    assert estimate.value == pytest.approx(12 / 18)
    half_width = 2.5706 * (1 / 9) / math.sqrt(5)  # Student's t for 6 samples, whose residuals are ±1/9
    assert (estimate.low, estimate.high) == pytest.approx((2 / 3 - half_width, 2 / 3 + half_width), abs=1e-4)


def test_diagnostics_merge_the_sums_of_several_workers():
    diagnostics = Diagnostics(recorded_sums={"hits": WeightedSum(1, 4)})
    diagnostics.merge(Diagnostics(recorded_sums={"hits": WeightedSum(2, 2), "size": WeightedSum(5, 1)}))
    assert {name: sums.mean for name, sums in diagnostics.recorded_sums.items()} == {"hits": 0.5, "size": 5}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("latency_ms", 1), "built-in metric"),
        (("total_memory_mb", 1), "built-in metric"),
        (("hit rate", 1), "must be an identifier"),
        (("hits", torch.ones(2)), "must be scalars"),
        (("hits", math.nan), "must be finite"),
        (("hits", 1, -1), "must not be negative"),
    ],
)
def test_invalid_record_is_rejected(arguments, message):
    with pytest.raises(UsageError, match=message):
        MetricRecorder().record_metric(*arguments)


def test_budget_fails_if_broken_or_never_recorded():
    limits = RegressionLimits(at_least={"hits": 0.5}, at_most={"hits": 0.5, "misspelled": 1})
    verdicts = check_budgets("case", {"hits": 0.4}, limits, missing={})
    assert [(verdict.verdict, verdict.is_failure(strict=False)) for verdict in verdicts] == [
        ("regressed", True),
        ("ok", False),
        ("missing", True),
    ]


@pytest.mark.parametrize(
    ("values", "expected_bounds"),
    [
        ([1, 1, 1, 1, 1, 0.4], (0.643, 1)),
        ([100, 100, 100, 100, 100, 40], (64.294, 100)),
        ([0, 0, 0, 0, 0, 0.6], (0, 0.357)),
        ([1, 1, 1, 1, 1.2, 0.2], (0.530, 1.270)),  # not a fraction
        ([0, 0, 0, 0, -0.2, 0.8], (-0.270, 0.470)),
    ],
)
def test_interval_is_clipped_to_range_of_values(values, expected_bounds):
    measurements = [
        measurement
        for sample, value in enumerate(values)
        for measurement in convert_to_measurements({"rate": WeightedSum(value, 1)}, sample)
    ]
    ((_, estimate),) = derive_recorded_metrics(measurements)
    assert (estimate.low, estimate.high) == pytest.approx(expected_bounds, abs=2e-3)
