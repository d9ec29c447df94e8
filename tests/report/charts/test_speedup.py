"""Tests of the order and the title of the speed-up chart."""

import re

import pytest

from nextword_bench.report.builder import load_run_report
from nextword_bench.report.charts import speedup
from synthetic_runs import simulate_run


@pytest.mark.parametrize(
    ("changes", "expected_labels", "expected_title"),
    [
        ({}, ["fast", "cached"], "fast has the highest median speed-up, "),
        ({"status": "mismatch"}, ["cached", "fast"], "cached has the highest .* with exact output, "),
        ({"agreement_level": "inexact"}, ["cached", "fast"], "cached has the highest .* with exact output, "),
    ],
)
def test_decoder_with_wrong_or_inexact_case_is_not_first(
    tmp_path, monkeypatch, changes, expected_labels, expected_title
):
    grid = {"decoder": ["hf", "cached", "fast"], "batch": range(1, 8), "new_tokens": 2}
    (group,) = load_run_report(simulate_run(tmp_path / "run", grid)).groups
    for name, value in changes.items():
        setattr(group.results[-1].record, name, value)
    monkeypatch.setattr(speedup, "render_bar_chart", lambda *arguments, **keywords: arguments)
    ((_, title, _, _, bars, _),) = speedup.draw_speedup_chart(group)
    assert [bar.label for bar in bars] == expected_labels
    assert re.match(expected_title, title)
