"""Division of a result group into comparisons, and the order of the cases in each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nextword_bench.report.findings import SpeedupDirection, classify_speedup
from nextword_bench.report.grouping import group_by
from nextword_bench.report.result_group import CaseResult, ResultGroup
from nextword_bench.report.time_comparison import is_significantly_faster

_SCORE_METRICS = ("top3", "bleu")  # these rank the models or strategies of a task
_STATUS_ORDER = ("ok", "unverified", "mismatch", "failed", "skipped")


@dataclass(frozen=True, eq=False)
class Ranking:
    """The cases of one comparison, the best first."""

    group: ResultGroup
    results: list[CaseResult]
    # What they are sorted by. It is None for cases of different workloads, which keep the suite's order.
    metric: str | None

    @property
    def is_by_score(self) -> bool:
        return self.metric in _SCORE_METRICS

    @property
    def winner(self) -> CaseResult | None:
        """The first case, if it is correct and significantly better than the baseline or the runner-up."""
        first, *others = self.results
        if self.metric is None or not others or first.is_inexact or not first.has_metrics(self.metric):
            return None
        if self.metric == "speedup":
            is_clear = classify_speedup(first.metrics["speedup"]) is SpeedupDirection.FASTER
        elif not others[0].has_metrics(self.metric):
            is_clear = False
        elif self.is_by_score:
            is_clear = first.is_significantly_above(others[:1], self.metric)
        else:
            is_clear = is_significantly_faster(first, others[0])
        return first if is_clear else None


def rank_cases(group: ResultGroup) -> list[Ranking]:
    """Return a ranking by score of each set of models or strategies, and one by speed of each workload."""
    workloads = [sort_by_speed(workload.results) for workload in group.split_by_settings()]
    rankings = list(_rank_by_score(group, [results[0] for results in workloads]))
    ranked_results = {result for ranking in rankings for result in ranking.results}
    unranked_results = []
    for results in workloads:
        if len(results) > 1:
            has_speedup = any(result.has_metrics("speedup") for result in results)
            rankings.append(Ranking(group, results, "speedup" if has_speedup else "latency_ms"))
        elif results[0] not in ranked_results:
            unranked_results += results
    rankings.append(Ranking(group, unranked_results, None))
    return [
        ranking
        for ranking in rankings
        if any(result.record.status != "skipped" for result in ranking.results)
    ]


def sort_by_speed(results: Sequence[CaseResult]) -> list[CaseResult]:
    """Sort the cases of one workload: exact output, then inexact, then the others, each the fastest first."""

    def get_rank(result: CaseResult) -> tuple[int, bool, float, float]:
        return (
            _STATUS_ORDER.index(str(result.record.status)),
            result.is_inexact,
            -result["speedup"] if result.has_metrics("speedup") else 0,
            result["latency_ms"] if result.has_metrics("latency_ms") else math.inf,
        )

    return sorted(results, key=get_rank)


def _rank_by_score(group: ResultGroup, leaders: Sequence[CaseResult]) -> Iterator[Ranking]:
    """Rank `leaders`, the best case of each workload, against those that scored the same text."""
    metric = next((name for name in _SCORE_METRICS if group.filter_by_metrics(name).results), None)
    if metric is None:
        return
    for results in group_by(leaders, lambda result: result.case.comparison_group):
        results = sort_by_speed(results)
        results.sort(key=lambda result: -result[metric] if result.has_metrics(metric) else math.inf)
        if len(results) > 1:
            yield Ranking(group, results, metric)
