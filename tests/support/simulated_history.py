"""A `CommitMeasurer` for commits whose metrics are given as numbers."""

import math
import random
from dataclasses import dataclass, field
from datetime import UTC, datetime

from nextword_bench.config.metrics import REGRESSION_RULES
from nextword_bench.config.thresholds import RegressionLimits
from nextword_bench.guard.history.schema import CaseHistory, Commit, CommitComparison, History
from nextword_bench.guard.history.search import search_history
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.results.verdicts import Verdict, classify_time_ratio, compare_metrics

CASE = "generate/tiny/mine.py:decode"
CAUSE = "mismatch: token 3 differs"
_THRESHOLDS = {metric: rule.threshold for metric, rule in REGRESSION_RULES.items()}


@dataclass
class SimulatedCommits:
    """Each dictionary gives, by commit, the factor by which that commit changes a metric."""

    last_commit: int = 30
    latency: dict[int, float] = field(default_factory=dict)
    memory: dict[int, float] = field(default_factory=dict)
    failing: range = range(0)
    used_commits: list[int] | None = None  # those that change a file of the case; None for all
    noise_sd: float = 0  # of a comparison; an estimate has twice as much
    half_width: float = 0.02
    is_hidden_from_estimates: bool = False
    seed: int = 0
    rate_fractions: list[float] = field(default_factory=list)

    def __post_init__(self):
        self._generator = random.Random(self.seed)

    def search(self, stride=None, strict=False):
        case = CaseHistory(case=CASE, thresholds=_THRESHOLDS)
        search_history(case, self, self.last_commit, stride)
        commits = [
            Commit(
                hash=f"c{index:02}" + 37 * "0",
                subject=f"Edit <{index}>",
                date=datetime(2026, 1, 1, tzinfo=UTC),
            )
            for index in range(self.last_commit + 1)
        ]
        return History(commits=commits, cases=[case], strict=strict)

    def compare_commits(self, base, new, rate_fraction):
        self.rate_fractions.append(rate_fraction)
        failures = {index: CAUSE for index in (base, new) if index in self.failing}
        if failures:
            kind = "base_failed" if base in failures else "regressed"
            verdict = Verdict(case=CASE, metric="status", verdict=kind, note=CAUSE, broken=new in failures)
            return CommitComparison(base=base, new=new, verdicts=[verdict], failures=failures)
        ratio = self._measure_latency_ratio(base, new, self.noise_sd)
        low, high = ratio * math.exp(-self.half_width), ratio * math.exp(self.half_width)
        kind = classify_time_ratio(Estimate(ratio, low, high), _THRESHOLDS["latency_ms"])
        values = {"base": 100, "new": 100 * ratio, "ratio": ratio, "low": low, "high": high}
        memory = [
            {"model_memory_mb": 400 * _multiply_factors(self.memory, 0, index)} for index in (base, new)
        ]
        verdicts = [
            Verdict(case=CASE, metric="latency_ms", verdict=kind, **values),
            *compare_metrics(CASE, *memory, RegressionLimits()),
        ]
        return CommitComparison(base=base, new=new, verdicts=verdicts)

    def estimate_latency_ratio(self, base, new):
        if base in self.failing or new in self.failing:
            return None
        return (
            1 if self.is_hidden_from_estimates else self._measure_latency_ratio(base, new, 2 * self.noise_sd)
        )

    def list_suspects(self, base, new):
        commits = range(base + 1, new + 1)
        return [index for index in commits if self.used_commits is None or index in self.used_commits]

    def _measure_latency_ratio(self, base, new, noise_sd):
        return _multiply_factors(self.latency, base, new) * math.exp(self._generator.gauss(0, noise_sd))


def _multiply_factors(factors, base, new):
    return math.prod(factor for index, factor in factors.items() if base < index <= new)
