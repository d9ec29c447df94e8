"""Significance of cost differences, on simulated noise."""

import random

from nextword_bench.profiling.cost_statistics import find_significant_increases
from nextword_bench.profiling.schema import Cost

SIMULATION_COUNT = 300


def test_small_added_cost_is_significant_and_large_noisy_cost_rarely_is():
    rng = random.Random(0)

    def simulate_rounds(**extra_costs):
        return [{"matmul": Cost(self_ms=rng.gauss(300, 25))} | extra_costs for _ in range(5)]

    results = [
        find_significant_increases(
            simulate_rounds(), simulate_rounds(added=Cost(self_ms=3)), lambda cost: cost.self_ms
        )
        for _ in range(SIMULATION_COUNT)
    ]
    assert all("added" in increases for increases in results)
    assert sum("matmul" in increases for increases in results) <= 0.03 * SIMULATION_COUNT
