"""Tests of which files and tables a report has. They need no browser."""

import json
import re
import subprocess
import sys

import pytest

from nextword_bench.cli.main import main
from nextword_bench.config.tasks import TASKS, Task
from nextword_bench.report.charts import catalog
from nextword_bench.report.rendering import render_directory
from run_helpers import SMALL_SETTINGS, format_flags
from synthetic_runs import simulate_run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decoders", "expected_headline", "expected_charts"),
    [
        (["hf", "cached"], "faster than hf", {"speedup", "latency", "memory"}),
        (["cached"], "cached takes ", {"latency", "memory"}),
    ],
)
def test_new_task_gets_table_and_generic_charts(
    tmp_path, monkeypatch, decoders, expected_headline, expected_charts
):
    directory = simulate_run(tmp_path / "run", {"decoder": decoders})
    # Convert the run to a task that has no token metrics and no agreement level.
    monkeypatch.setitem(TASKS, "classify", Task(description="classify a text"))
    run = json.loads((directory / "run.json").read_text())
    run["results_rows"] = 0
    for record in run["cases"]:
        record["case"]["task"], record["fidelity"] = "classify", None
    (directory / "run.json").write_text(json.dumps(run))
    header, *rows = (directory / "results.csv").read_text().splitlines(keepends=True)
    metrics = (",latency_ms,", ",speedup,", "_memory_mb,")
    rows = [row for row in rows if any(metric in row for metric in metrics)]
    (directory / "results.csv").write_text("".join([header, *rows]))

    files = dict(render_directory(directory))
    assert files.keys() == {"summary.md", "index.html", *(f"classify-{name}.png" for name in expected_charts)}
    summary = files["summary.md"].decode()
    assert "Every classify case" in summary
    assert "| decoder | latency ms |" in summary
    assert expected_headline in summary
    assert files["index.html"].count(b"<tr data-fields") == len(decoders)


@pytest.mark.slow
def test_report_without_charts_does_not_import_matplotlib(tmp_path):
    script = (
        "import sys, pathlib\n"
        "from nextword_bench.report.rendering import render_directory\n"
        "from nextword_bench.results.verdicts import Comparison\n"
        "dict(render_directory(pathlib.Path(), Comparison(base='a', new='b', strict=False, verdicts=[])))\n"
        "assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_run_with_micro_flag_reports_microbenchmarks(tmp_path, monkeypatch, get_tiny_model):
    monkeypatch.setattr(catalog, "draw_charts", lambda group: ())
    stats = {"median": 12.5e-6, "q1": 12e-6, "q3": 14e-6, "rounds": 2500}
    input_file = tmp_path / "benchmarks.json"
    input_file.write_text(
        json.dumps(
            {"machine_info": {"node": "private-host"}, "benchmarks": [{"name": "test_top_p", "stats": stats}]}
        )
    )
    run_directory, copy_directory = tmp_path / "run", tmp_path / "copy"
    flags = format_flags(
        model=get_tiny_model(), decoder="hf", samples=2, micro=input_file, out=run_directory, **SMALL_SETTINGS
    )
    assert main(["run", *flags]) == 0
    assert main(["report", str(run_directory), "--out", str(copy_directory)]) == 0
    for directory in (run_directory, copy_directory):
        assert "| test_top_p | 12.5 (12.0-14.0) | 2,500 |" in (directory / "summary.md").read_text()
        assert re.search(r">test_top_p</td><td[^>]*>12.5 \(12.0-14.0", (directory / "index.html").read_text())
        assert "private-host" not in (directory / "micro.json").read_text()
