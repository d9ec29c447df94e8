"""Changes in a case's metrics from run to run, on one machine and the same text."""

from nextword_bench.report.findings import HistoryFinding, MetricSeries, SpeedupDecline, Trend
from nextword_bench.report.grouping import group_by
from nextword_bench.report.result_group import ResultGroup

# Twice the guard's threshold, to allow for machine drift that does not slow all code equally.
_DECLINE_THRESHOLD = 0.1


def build_metric_series(group: ResultGroup, metric: str) -> list[MetricSeries]:
    """Return the series of `metric` for each case with two or more runs, the largest range first.

    Speed-ups over different baselines are separate series.
    """
    is_speedup = metric == "speedup"
    results = [result for result in group.history if result.has_metrics(metric)]
    if is_speedup:
        results = [result for result in results if not result.is_baseline]
    results_by_case = group_by(
        results,
        lambda result: (result.record.id, result.record.data, result.baseline if is_speedup else None),
    )
    all_series = [MetricSeries(metric, results) for results in results_by_case if len(results) > 1]
    return sorted(all_series, key=lambda series: -series.relative_range)


def find_history_change(group: ResultGroup) -> HistoryFinding | None:
    """Return the most important change across runs, or None if no case has two runs.

    Speed-ups are preferred to latencies, because most machine drift cancels out of them.
    """
    speedup_series = build_metric_series(group, "speedup")
    current_series = [series for series in speedup_series if series.results[-1] in group.results]
    declines = list(filter(None, map(_find_decline, current_series)))
    if declines:
        return SpeedupDecline(group, max(declines, key=lambda series: series.relative_range), len(declines))
    all_series = speedup_series or build_metric_series(group, "latency_ms")
    return Trend(group, all_series[0], len(all_series)) if all_series else None


def _find_decline(series: MetricSeries) -> MetricSeries | None:
    """Return the last result that is significantly above the latest, followed by the latest."""
    latest = series.results[-1]
    latest_high = latest.metrics[series.metric].high
    if not latest_high:
        return None
    for result in reversed(series.results):
        low = result.metrics[series.metric].low
        if low is not None and low > latest_high * (1 + _DECLINE_THRESHOLD):
            return MetricSeries(series.metric, [result, latest])
    return None
