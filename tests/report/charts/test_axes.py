"""Tests of labeled points."""

from matplotlib.figure import Figure

from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.charts.axes import Point, label_points, plot_points
from nextword_bench.report.styles import SeriesStyle


def test_leader_lines_are_dotted_and_oblique():
    ax = Figure().subplots(subplot_kw={"xlim": (0, 2), "ylim": (0, 2)})
    estimate = Estimate(1, 0.9, 1.1)
    points = [Point(f"model {index}", SeriesStyle("red", "o"), estimate, estimate) for index in range(8)]
    plot_points(ax, points)
    whiskers = list(ax.lines)
    label_points(ax, points)
    leader_lines = [line for line in ax.lines if line not in whiskers]
    assert len(ax.texts) == len(points)
    assert {line.get_linestyle() for line in whiskers} == {"-"}
    assert {line.get_linestyle() for line in leader_lines} == {":"}
    for line in leader_lines:
        start, end = ax.transAxes.transform(line.get_xydata())
        width, height = abs(end - start)
        assert min(width, height) > max(width, height) / 3
