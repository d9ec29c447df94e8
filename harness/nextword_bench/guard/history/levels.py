"""The level of a metric at each measured commit, from comparisons of pairs of commits."""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from nextword_bench.config.metrics import TIME_METRICS
from nextword_bench.guard.history.schema import LATENCY_METRIC, CaseHistory

_ESTIMATE_WEIGHT = 0.5  # of a residual; one short trial has about twice the error of a full comparison


class _Edge(NamedTuple):
    base: int
    new: int
    log_ratio: float
    weight: float


def compute_levels(history: CaseHistory, metric: str) -> dict[int, float]:
    """Return the level of `metric` by commit, in ascending order of the commits.

    A time is relative to that of the first commit, since only the ratios of interleaved calls are free of
    the machine's drift. Any other metric is the median of its measurements.
    """
    verdicts = [(pair, verdict) for pair in history.comparisons if (verdict := pair.get_verdict(metric))]
    if metric in TIME_METRICS:
        edges = [
            _Edge(pair.base, pair.new, math.log(verdict.ratio), 1)
            for pair, verdict in verdicts
            if verdict.ratio
        ]
        if metric == LATENCY_METRIC:
            failures = history.failures
            edges += [
                _Edge(estimate.base, estimate.new, math.log(estimate.ratio), _ESTIMATE_WEIGHT)
                for estimate in history.estimates
                if estimate.base not in failures and estimate.new not in failures
            ]
        return _fit_levels(edges) if edges else {}

    values_by_commit = defaultdict(list)
    for pair, verdict in verdicts:
        for index, value in (pair.base, verdict.base), (pair.new, verdict.new):
            if value is not None:
                values_by_commit[index].append(value)
    return {index: statistics.median(values_by_commit[index]) for index in sorted(values_by_commit)}


def _fit_levels(edges: list[_Edge]) -> dict[int, float]:
    """Fit the log-ratios by weighted least squares, for the commits that are connected to the first."""
    connected = {min(edge.base for edge in edges)}
    while crossing := [edge for edge in edges if (edge.base in connected) != (edge.new in connected)]:
        connected.update(index for edge in crossing for index in (edge.base, edge.new))
    commits = sorted(connected)
    edges = [edge for edge in edges if edge.base in connected]
    design = np.zeros((len(edges), len(commits)))
    for row, edge in enumerate(edges):
        design[row, [commits.index(edge.base), commits.index(edge.new)]] = -edge.weight, edge.weight
    log_levels, *_ = np.linalg.lstsq(design, [edge.log_ratio * edge.weight for edge in edges])
    return dict(zip(commits, np.exp(log_levels - log_levels[0]).tolist(), strict=True))
