"""Tests of the metrics that derive from the steps of timed calls."""

from nextword_bench.tasks.loader import create_driver
from synthetic_runs import make_measurements


def test_call_with_a_single_step_has_no_time_per_token():
    measurements = make_measurements([124, 1000])
    for sample, step in [(0, 0), (0, 1), (1, 0)]:
        measurements.add("step_ms", 1, sample, step)
    metrics = dict(create_driver("generate").derive_timing_metrics(measurements.values))
    assert metrics["tpot_ms"].value == (124 - 31) / 31
