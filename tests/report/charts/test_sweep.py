"""Tests of the table and the charts of a parameter sweep."""

import pytest

from nextword_bench.measurement.recorded_metrics import WeightedSum, convert_to_measurements
from nextword_bench.report.charts.sweep import draw_sweep_charts
from nextword_bench.report.result_group import build_result_groups
from nextword_bench.report.tables import build_summary_columns
from nextword_bench.results.reader import RunReader
from nextword_bench.results.writer import RunWriter
from synthetic_runs import make_measurements, make_run

PARAMETER_SETS = ["length=8", "length=2", "length=4"]


def build_sweep_group(directory, **flags):
    """Return a run in which `hf` takes 80 ms, and the custom decoder 10 ms per unit of `length`."""
    run = make_run(decoder=["hf", "a.py:f"], param=PARAMETER_SETS, **flags)
    with RunWriter.create(directory, run) as writer:
        for record in run.cases:
            record.status, record.agreement_level = "ok", "same"
            length = record.case.decoder_parameters.get("length")
            measurements = make_measurements([10 * (length or 8)])
            if length:
                measurements.values += convert_to_measurements({"hits": WeightedSum(1, length)}, sample=0)
            writer.save_case(1, record, measurements)
    (group,) = build_result_groups([RunReader(directory)])
    return group


def test_sweep_has_columns_and_charts(tmp_path):
    group = build_sweep_group(tmp_path / "run")
    cells = {column.heading: column.cells for column in build_summary_columns(group)}
    assert cells["param"] == ["", *PARAMETER_SETS]
    assert cells["hits"] == ["", "0.125", "0.500", "0.250"]
    assert [chart.title for chart in draw_sweep_charts(group)] == [
        "The speed-up of a.py:f ranges from 1.00x at length=8 to 4.00x at length=2",
        "The hits of a.py:f ranges from 0.125 at length=8 to 0.500 at length=2",
    ]


def test_first_parameter_set_of_a_swept_baseline_is_the_baseline(tmp_path):
    results = build_sweep_group(tmp_path / "run", baseline="a.py:f").results
    assert [result.label for result in results if result.is_baseline] == ["a.py:f (length=8)"]
    assert [result["speedup"] for result in results] == pytest.approx([1, 1, 4, 2])
