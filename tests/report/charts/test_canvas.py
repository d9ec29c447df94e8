"""Tests of the export of charts."""

from pathlib import Path

import matplotlib
import pytest

from nextword_bench.report.charts import fonts
from nextword_bench.report.charts.canvas import render_chart, truncate_label

FONT_DIRECTORY = Path(matplotlib.get_data_path(), "fonts", "ttf")


@pytest.mark.parametrize("has_fallback_font", [True, False])
def test_png_uses_fallback_font_or_escapes_missing_glyph(monkeypatch, has_fallback_font):
    name = "\N{MATHEMATICAL BOLD FRAKTUR CAPITAL A}"
    font_paths = [*FONT_DIRECTORY.glob("LastResort*"), FONT_DIRECTORY / "no font"]
    if has_fallback_font:
        font_paths.append(FONT_DIRECTORY / "STIXGeneralBol.ttf")
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: list(map(str, font_paths)))
    fonts.find_fallback_fonts.cache_clear()
    labels = []

    def draw_figure(figure):
        labels.append(figure.subplots().text(0, 0, truncate_label(name, 20)))

    chart = render_chart("chart", "", "", "", draw_figure)
    assert name in chart.svg
    assert truncate_label(name, 20) == name  # escaping ends with the export of the PNG
    png_label = labels[-1]
    expected = (name, ["STIXGeneral"]) if has_fallback_font else ("\\U0001d56c", [])
    assert (png_label.get_text(), png_label.get_fontfamily()[1:]) == expected
