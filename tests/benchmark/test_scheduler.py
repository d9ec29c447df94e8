"""Tests of how cases are split into groups that fit in memory."""

from importlib.util import find_spec

import pandas as pd
import pytest

import nextword_bench as nb
from nextword_bench.benchmark import scheduler
from nextword_bench.benchmark.scheduler import schedule_groups
from run_helpers import SMALL_SETTINGS, select_case
from synthetic_runs import make_run

DECODERS = ["fast", "cached", "hf-nocache", "naive", "hf"]


def list_groups(group_size, baseline="hf", failing_decoder=None):
    """Return the decoders of each group, when every case but that of `failing_decoder` succeeds."""
    groups = []
    for group in schedule_groups(make_run(model="gpt2", decoder=DECODERS).cases, baseline, group_size):
        groups.append(" ".join(record.case.decoder for record in group))
        for record in group:
            record.status = "failed" if record.case.decoder == failing_decoder else "ok"
    return groups


@pytest.mark.parametrize(
    ("group_size", "expected_groups"),
    [
        (5, ["hf naive cached fast hf-nocache"]),
        (3, ["hf naive cached", "hf fast hf-nocache"]),
        (2, ["hf naive", "hf cached", "hf fast", "hf hf-nocache"]),
    ],
)
def test_baseline_leads_every_group(group_size, expected_groups):
    assert list_groups(group_size) == expected_groups


def test_explicit_baseline_is_rerun():
    assert list_groups(3, baseline="fast") == ["fast naive cached", "fast hf-nocache hf"]


def test_failed_baseline_is_not_rerun():
    assert list_groups(3, failing_decoder="hf") == ["hf naive cached", "fast hf-nocache"]


def test_resumed_case_is_grouped_with_all_its_baselines():
    records = make_run(model="gpt2", decoder=DECODERS).cases
    for record in records:
        record.status = None if record.case.decoder == "cached" else "ok"
    group = next(schedule_groups(records, "hf", 3))
    assert [record.case.decoder for record in group] == ["hf", "naive", "cached"]


@pytest.mark.slow
@pytest.mark.usefixtures("skip_charts")
@pytest.mark.skipif(find_spec("ctranslate2") is None, reason="needs the ctranslate2 extra")
def test_fast_and_ctranslate2_run_in_separate_groups(get_tiny_model, tmp_path, monkeypatch):
    """Only two workers fit in memory, and without `samples` the stop rule ends each group."""
    monkeypatch.setattr(scheduler, "count_resident_workers", lambda reference, case, workload: 2)
    decoders = ["hf", "fast", "ctranslate2"]
    table = nb.run(model=get_tiny_model(), decoder=decoders, out=tmp_path / "out", **SMALL_SETTINGS)
    assert set(table.status) == {"ok"}, table.note.unique()
    for decoder in decoders[1:]:
        values = select_case(table, decoder).value
        assert values["agreement"] == 1
        assert values[["speedup", "ttft_ms", "model_size_mb"]].gt(0).all()

    samples = pd.read_csv(tmp_path / "out" / "samples.csv").query("metric == 'latency_ms'")
    samples["decoder"] = samples.case.map(dict(zip(table.case, table.decoder, strict=True)))
    first_group, second_group = (group.decoder.value_counts() for _, group in samples.groupby("heat"))
    assert (set(first_group.index), set(second_group.index)) == ({"hf", "fast"}, {"hf", "ctranslate2"})
    for sample_counts in (first_group, second_group):
        assert 6 <= sample_counts.min() == sample_counts.max() <= 100
