"""Comparison of the latencies of two cases, paired by sample.

Their separate intervals mostly reflect the inputs and the machine's drift, which pairing cancels.
"""

from collections.abc import Mapping

from nextword_bench.measurement.statistics import add_process_variance, estimate_paired_ratio
from nextword_bench.report.findings import SpeedupDirection, classify_speedup
from nextword_bench.report.result_group import CaseResult


def compare_paired_latencies(
    latencies_ms: Mapping[int, float], other_latencies_ms: Mapping[int, float]
) -> SpeedupDirection:
    """Classify the speed of one process relative to another, given their latencies by sample index."""
    samples = sorted(latencies_ms.keys() & other_latencies_ms.keys())
    if not samples:
        return SpeedupDirection.NO_INTERVAL
    ratio = estimate_paired_ratio(
        [other_latencies_ms[sample] for sample in samples], [latencies_ms[sample] for sample in samples]
    )
    return classify_speedup(add_process_variance(ratio))


def compare_speed(result: CaseResult, other: CaseResult) -> SpeedupDirection:
    """Classify the speed of `result` relative to `other`. It has no interval unless they were interleaved."""
    if result.reader is not other.reader:
        return SpeedupDirection.NO_INTERVAL
    # A baseline also runs in the later groups of its workload.
    group_index = max(result.record.group_index or 0, other.record.group_index or 0)
    return compare_paired_latencies(_load_latencies(result, group_index), _load_latencies(other, group_index))


def is_significantly_faster(result: CaseResult, other: CaseResult) -> bool:
    """Return whether `result` is faster than `other`: in pairs if possible, else by disjoint intervals."""
    direction = compare_speed(result, other)
    if direction is SpeedupDirection.NO_INTERVAL:
        return other.is_significantly_above([result], "latency_ms")
    return direction is SpeedupDirection.FASTER


def _load_latencies(result: CaseResult, group_index: int) -> dict[int, float]:
    """Return the mean latency, by sample index, of the calls of `result` in the group `group_index`."""
    record = result.record.model_copy(update={"group_index": group_index})
    means = result.reader.select_measurements(record, "latency_ms").groupby("sample").value.mean()
    return dict(zip(map(int, means.index), means.tolist(), strict=True))
