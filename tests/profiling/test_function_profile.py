"""Classification of source files, and attribution of library time."""

import contextlib
import json
import time
from pathlib import Path

import pytest
import torch

from nextword_bench.measurement import timer
from nextword_bench.profiling.function_profile import FunctionProfiler, locate_source_file


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [
        ("/repo/src/custom.py", ("src/custom.py", "user")),
        ("/repo/.venv/lib/site-packages/torch/nn/a.py", ("torch/nn/a.py", "library")),
        (
            "/env/site-packages/nextword_bench/generation/a.py",
            ("nextword_bench/generation/a.py", "first_party"),
        ),
        pytest.param(timer.__file__, ("nextword_bench/measurement/timer.py", "instrumentation"), id="timer"),
        pytest.param(json.__file__, ("json/__init__.py", "library"), id="stdlib"),
    ],
)
def test_source_location_is_independent_of_checkout(file_name, expected):
    assert locate_source_file(file_name, Path("/repo")) == expected


def test_caller_gets_library_time_but_not_that_of_user_callbacks(monkeypatch):
    durations_s = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: sum(durations_s))

    class SlowLayer(torch.nn.Module):
        def forward(self, hidden):
            durations_s.append(5)

    def decode():
        torch.nn.Sequential(SlowLayer(), SlowLayer())(0)
        with contextlib.ExitStack() as library_object:
            library_object.callback(durations_s.append, 1)

    profiler = FunctionProfiler(Path(__file__).parent)
    with profiler.attribute_library_time():
        profiler.runcall(decode)
    attributed_ms = {
        name.split(".", 1)[-1]: cost.attributed_ms for name, cost in profiler.compute_costs().items()
    }
    assert attributed_ms["decode (test_function_profile.py)"] == 1000
    assert attributed_ms["SlowLayer.forward (test_function_profile.py)"] == 10_000
