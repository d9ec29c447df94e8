"""Derivation of metrics and speedups from raw measurements."""

import pytest

import nextword_bench as nb
from nextword_bench.report.analysis import find_highlights
from nextword_bench.report.messages import format_finding
from nextword_bench.report.result_group import build_result_groups
from nextword_bench.results.aggregation import derive_metric_values
from nextword_bench.results.reader import RunReader, read_measurements
from project_paths import STORED_DIRECTORY
from synthetic_runs import make_measurements, write_run

BASELINE_LATENCIES = [100, 101, 102, 103, 104, 105]


@pytest.mark.parametrize(
    ("latencies", "expected_phrases"),
    [
        ([50] * 6, ["2.05x (1.99-2.11) faster than hf"]),
        ([210] * 6, ["2.05x (1.99-2.11) slower than hf"]),
        (BASELINE_LATENCIES[::-1], ["no clear difference", "1.00x (0.95-1.05)"]),
        ([latency / 1.01 for latency in BASELINE_LATENCIES], ["no clear difference", "1.01x (0.99-1.03)"]),
        ([50] * 2, ["2.01x the speed of hf", "too few samples"]),
    ],
)
def test_speedup_finding_matches_interval(tmp_path, latencies, expected_phrases):
    write_run(tmp_path, {"hf": make_measurements(BASELINE_LATENCIES), "cached": make_measurements(latencies)})
    (finding,) = find_highlights(*build_result_groups([RunReader(tmp_path)]))
    for phrase in (*expected_phrases, "cached", "same tokens", "gpt2 (cpu)", "32 tokens"):
        assert phrase in format_finding(finding)


def test_results_have_documented_columns_and_derived_metrics(tmp_path):
    write_run(tmp_path, {"cached": make_measurements([124] * 6)})
    table = nb.read(tmp_path)
    assert " ".join(table.columns) == (
        "case task model decoder strategy device dtype threads batch prompt_tokens new_tokens seed data "
        "status note metric value low high unit param prompt_group"
    )
    assert set(table.case) == {"generate/gpt2/cached/greedy/cpu/float32/t2-b1-p32-n32-s0"}
    values = table.set_index("metric").value
    assert values[["ttft_ms", "tpot_ms", "tokens_per_s"]].tolist() == pytest.approx([31, 3, 32 / 0.124])


@pytest.mark.parametrize(
    ("name", "score_metrics"), [("run-1", {"top3", "perplexity"}), ("translate-1", {"bleu", "chrf"})]
)
def test_guard_values_equal_run_metrics(name, score_metrics):
    reader = RunReader(STORED_DIRECTORY / name)
    measurements_by_case = read_measurements(reader.path, reader.run)
    compared_metrics = set()
    for record in filter(lambda record: record.status == "ok", reader.run.cases):
        measurements = measurements_by_case[record.group_index, record.id]
        latencies = reader.select_measurements(record, "latency_ms").value.tolist()
        values = derive_metric_values(
            record.case, reader.get_case_values(record), measurements, {"latency_ms": latencies}
        )
        for metric in values.keys() & reader.estimates[record.id].keys():
            assert values[metric] == pytest.approx(reader.estimates[record.id][metric].value), metric
            compared_metrics.add(metric)
    assert compared_metrics >= {"latency_ms", "agreement", *score_metrics}
