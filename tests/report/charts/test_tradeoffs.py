"""Tests of the Pareto front."""

import random

from nextword_bench.report.charts.tradeoffs import find_pareto_front


def is_dominated(point, other):
    return other != point and other["cost"] <= point["cost"] and other["quality"] >= point["quality"]


def test_pareto_front_matches_exhaustive_search():
    for seed in range(20):
        rng = random.Random(seed)
        points = [{"cost": rng.randint(1, 5), "quality": rng.randint(1, 5)} for _ in range(8)]
        expected = [point for point in points if not any(is_dominated(point, other) for other in points)]
        expected.sort(key=lambda point: point["cost"])
        assert find_pareto_front(points, "cost", "quality") == expected, seed
