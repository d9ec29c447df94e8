"""Tests of the assignment of colors to data series."""

from nextword_bench.report.styles import assign_styles


def test_colors_are_unique_and_stable_for_built_in_decoders():
    styles = assign_styles(["hf", *map(str, range(200)), "cached"])
    assert len({style.color for style in styles.values()}) == len(styles)
    assert styles["cached"].color == assign_styles(["cached"])["cached"].color
