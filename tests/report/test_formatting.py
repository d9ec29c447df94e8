"""Tests of the formatting of numbers."""

from types import SimpleNamespace

import pandas as pd
import pytest

from nextword_bench.cli import suggest
from nextword_bench.cli.main import main
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.charts.tradeoffs import TOP3_AXIS
from nextword_bench.report.explanation import format_explanation
from nextword_bench.report.formatting import (
    format_floored_estimate,
    format_floored_percentage,
    format_percentage,
)
from nextword_bench.suggestion.protocol import Suggestion
from nextword_bench.system.percent import format_percent


def test_bound_below_one_is_not_shown_as_100_percent():
    assert format_percentage(Estimate(1, 0.9999, 1), "%") == "100.0% (99.9-100.0)"


@pytest.mark.parametrize(
    ("fraction", "expected"),
    [
        (0.12386, ["12", "12.4", "12.39", "12.3%", "12.4%"]),
        (1 - 1e-15, ["99", "99.9", "99.99", "99.9%", "99.9%"]),
        (1, ["100", "100.0", "100.00", "100%", "100%"]),
    ],
)
def test_only_one_is_shown_as_100_percent(fraction, expected):
    percents = [format_percent(fraction, decimal_count) for decimal_count in range(3)]
    chart_text = TOP3_AXIS.format_value({"top3": fraction})
    assert [*percents, format_floored_percentage(fraction), chart_text] == expected


def test_only_zero_is_shown_as_0_percent():
    assert [format_percent(fraction) for fraction in (0, 0.0004, 0.0006)] == ["0.0", "<0.1", "0.1"]
    assert [format_floored_percentage(fraction) for fraction in (0, 0.0006)] == ["0%", "<0.1%"]
    assert [format_percent(fraction, 0, round_down=True) for fraction in (0.009, 0.29)] == ["<1", "29"]


def test_agreement_has_same_digits_with_and_without_interval():
    assert format_floored_percentage(11 / 12) == "91.6%"
    assert format_floored_estimate(Estimate(11 / 12, 0.8, 1), "%") == "91.6% (80.0-100.0)"


def test_likely_word_is_not_shown_as_certain(monkeypatch, capsys):
    predictor = SimpleNamespace(suggest=lambda text, k: [Suggestion("States", 0.9999)])
    monkeypatch.setitem(vars(suggest), "load", lambda *arguments, **keywords: predictor)
    assert main(["suggest", "United "]) == 0
    assert capsys.readouterr().out == "States  99.9%\n"


def test_likely_token_is_not_shown_as_certain():
    row = {"sequence": 0, "step": 0, "rank": 1, "survivors": 1, "chosen": True, "token": "a"}
    table = pd.DataFrame([row | {"probability": 1.0, "model_probability": 0.999999}])
    table.attrs["texts"] = ["a"]
    *_, line = format_explanation("", table)
    assert [word for word in line.split() if word.endswith("%")] == ["100.00%", "99.99%"]
