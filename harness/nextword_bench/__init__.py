"""Benchmarks next-token decoders: `run` measures them, `read` opens a result, and `load` loads a model.

`run_guard` and `compare_runs` check for regressions.
"""

from nextword_bench.errors import RegressionError, UsageError
lazy from nextword_bench.api import compare_runs, run, run_guard
lazy from nextword_bench.predictor import load
lazy from nextword_bench.results.dataframes import read, read_samples

__all__ = [
    "RegressionError",
    "UsageError",
    "compare_runs",
    "load",
    "read",
    "read_samples",
    "run",
    "run_guard",
]
