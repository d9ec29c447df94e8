"""The memory timeline of a call."""

import pytest
import torch

from nextword_bench.profiling.memory_profile import record_timeline


@pytest.mark.slow
def test_timeline_starts_at_zero_and_ends_at_retained_memory():
    retained = []
    points = record_timeline(lambda: retained.append(torch.ones(50_000_000, dtype=torch.uint8)))
    assert points == sorted(points, key=lambda point: point[0])
    assert (points[0], points[-1][1]) == ((0, 0), pytest.approx(50, abs=3))
