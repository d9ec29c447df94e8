"""Tests of the results for each prompt group, and of the stored system message."""

import json

import pytest

import nextword_bench as nb
from nextword_bench.cli.arguments import format_command_line
from nextword_bench.cli.main import main
from nextword_bench.report.builder import load_run_report
from nextword_bench.report.prompt_groups import build_prompt_group_columns
from nextword_bench.results.exports import export_pytest_benchmark
from nextword_bench.results.reader import RunReader, read_run
from nextword_bench.results.writer import RunWriter
from nextword_bench.tasks.generate import GenerateDriver
from synthetic_runs import make_measurements, make_run, write_run

LATENCIES_MS = {"hf": [100, 300] * 6, "cached": [50, 100] * 6}  # the samples alternate between the groups


@pytest.fixture
def grouped_directory(tmp_path):
    run = make_run(decoder=list(LATENCIES_MS), prompts="rows.jsonl", group_by="kind")
    with RunWriter.create(tmp_path / "run", run) as writer:
        for record in run.cases:
            record.status, record.agreement_level, record.prompt_groups = "ok", "same", ("code", "math")
            measurements = make_measurements(LATENCIES_MS[record.case.decoder])
            for sample in range(12):
                measurements.add("recorded:acceptance", (0.25, 0.75)[sample % 2], sample)
                measurements.add("weight:acceptance", (3, 1)[sample % 2], sample)
            writer.save_case(1, record, measurements)
    return tmp_path / "run"


def test_group_metrics_use_only_their_samples(grouped_directory):
    table = nb.read(grouped_directory, wide=True).query("decoder == 'cached'")
    assert table.prompt_group.tolist() == ["", "code", "math"]
    assert table.latency_ms.tolist() == [75, 50, 100]
    assert table.speedup.tolist() == pytest.approx([6**0.5, 2, 3])
    assert table.speedup_low.notna().all()
    assert table.acceptance.tolist() == pytest.approx([0.375, 0.25, 0.75])
    assert table.model_memory_mb.isna().tolist() == [False, True, True]


def test_report_has_overall_values_and_group_table(grouped_directory):
    (group,) = load_run_report(grouped_directory).groups
    assert [result["latency_ms"] for result in group.results] == [200, 75]
    cells = {column.heading: column.cells for column in build_prompt_group_columns(group)}
    assert cells["kind"] == ["code", "code", "math", "math"]
    assert cells["decoder"] == ["hf", "cached"] * 2
    assert cells["samples"] == ["6"] * 4
    assert [cell.split()[0] for cell in cells["speed-up"]] == ["1x", "2.00x", "1x", "3.00x"]
    assert "agreement" not in cells


@pytest.mark.usefixtures("_disable_charts")
def test_compare_and_export_count_every_case_once(grouped_directory):
    main(["compare", str(grouped_directory), str(grouped_directory), "--join", str(grouped_directory)])
    verdicts = json.loads((grouped_directory / "verdicts.json").read_bytes())["verdicts"]
    assert [verdict["new"] for verdict in verdicts if verdict["metric"] == "latency_ms"] == [200, 75]
    assert "By kind" in (grouped_directory / "index.html").read_text(encoding="utf-8")
    assert len(RunReader(grouped_directory).estimates) == 2


@pytest.mark.parametrize("save_text", [False, True])
def test_system_message_is_stored_only_with_save_text(tmp_path, save_text):
    measurements = make_measurements([10])
    run = write_run(tmp_path, {"cached": measurements}, prompts="a", system="Be terse.", save_text=save_text)
    assert (b"terse" in (tmp_path / "run.json").read_bytes()) == save_text
    assert b"terse" not in export_pytest_benchmark(run, {(1, run.cases[0].id): measurements.values})
    (record,) = read_run(tmp_path).cases
    assert record.case.id == record.id
    if not save_text:
        with pytest.raises(nb.UsageError, match="the system message was not stored"):
            GenerateDriver().check_inputs([record.case])


def test_command_line_has_placeholders_for_system_messages(monkeypatch):
    arguments = ["guard", "--system", "be terse", "- be terse", "--batch", "2", "--system=terse"]
    monkeypatch.setattr("sys.argv", ["nextword-bench", *arguments])
    command = format_command_line()
    assert "terse" not in command
    assert command.count("[omitted:") == 3
    assert "--batch 2" in command
