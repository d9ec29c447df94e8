"""Tests that every statement on two times is based on their paired samples."""

import pytest

from nextword_bench.report.builder import load_run_report
from nextword_bench.report.charts import scaling
from nextword_bench.report.charts.axes import MetricAxis
from nextword_bench.report.charts.tradeoffs import LATENCY_AXIS, describe_tradeoff
from nextword_bench.report.ranking import Ranking
from nextword_bench.results.writer import RunWriter
from synthetic_runs import make_measurements, make_run

# These vary so much that the intervals of any two medians below overlap.
LATENCIES_MS = [100, 900, 200, 800, 300, 700, 400, 600]
NOISE_FACTORS = [1.1, 0.9, 0.9, 1.1, 1.1, 0.9, 1.1, 1.1]


def load_group(directory, measurements_by_case, group_indices=(1, 1)):
    run = make_run(decoder=["cached", "fast"][: len(measurements_by_case)], new_tokens=[32])
    with RunWriter.create(directory, run) as writer:
        for record, measurements, index in zip(run.cases, measurements_by_case, group_indices, strict=False):
            record.status, record.agreement_level = "ok", "same"
            writer.save_case(index, record, measurements)
    (group,) = load_run_report(directory).groups
    return group


def load_pair(directory, factors, group_indices=(1, 1)):
    """Return a group in which `fast` has the higher BLEU, and takes `factors` times as long as `cached`."""
    latencies_ms = [factor * latency_ms for factor, latency_ms in zip(factors, LATENCIES_MS, strict=False)]
    measurements = [make_measurements(LATENCIES_MS, bleu=30), make_measurements(latencies_ms, bleu=40)]
    return load_group(directory, measurements, group_indices)


@pytest.mark.parametrize(
    ("factors", "group_indices", "expected"),
    [
        ([2] * 8, (1, 1), "1,000 ms; the cheapest, cached, gives 30.0 for 500 ms"),
        (NOISE_FACTORS, (1, 1), "535 ms; no other is clearly cheaper"),
        ([1.01] * 8, (1, 1), "505 ms; no other is clearly cheaper"),  # as two processes differ
        (NOISE_FACTORS, (1, 2), "535 ms; the cheapest, cached, gives 30.0 for 500 ms"),  # not interleaved
        ([2] * 4, (1, 1), "1,000 ms; the cheapest, cached, gives 30.0 for 500 ms"),  # no interval
    ],
)
def test_title_denies_cheaper_case_only_after_paired_test(tmp_path, factors, group_indices, expected):
    group = load_pair(tmp_path, factors, group_indices)
    bleu_axis = MetricAxis("bleu", "BLEU", "points")
    title = describe_tradeoff(group, LATENCY_AXIS, bleu_axis, "BLEU", lambda result: result.label)
    assert title.partition("40.0 for ")[2] == expected


@pytest.mark.parametrize(
    ("factors", "group_indices", "expected"),
    [
        ([2] * 8, (1, 1), "cached"),
        (NOISE_FACTORS, (1, 1), None),
        ([2] * 8, (1, 2), None),
        ([10] * 8, (1, 2), "cached"),  # disjoint intervals
    ],
)
def test_winner_by_latency(tmp_path, factors, group_indices, expected):
    group = load_pair(tmp_path, factors, group_indices)
    winner = Ranking(group, group.results, "latency_ms").winner
    assert (winner and winner.label) == expected


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([2] * 8, "goes from 500 to 1,000"),
        ([0.5] * 8, "goes from 500 to 250"),
        (NOISE_FACTORS, "takes about 500"),
    ],
)
def test_change_of_step_time_is_paired_by_call(tmp_path, monkeypatch, factors, expected):
    measurements = make_measurements(LATENCIES_MS)
    for sample, (step_ms, factor) in enumerate(zip(LATENCIES_MS, factors, strict=True)):
        for step in range(32):
            measurements.add("step_ms", step_ms * factor if step == 31 else step_ms, sample, step)
    monkeypatch.setattr(scaling, "render_chart", lambda name, title, *_: title)
    titles = list(scaling.draw_position_chart(load_group(tmp_path, [measurements])))
    assert titles == [f"A step {expected} ms under cached"]
