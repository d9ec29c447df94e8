"""Partitioning of a suite's cases among machines, for `--shard I/N`."""

from collections import Counter
from collections.abc import Sequence

from nextword_bench.config.case import Case
from nextword_bench.config.suite import Suite
from nextword_bench.config.suite_expansion import expand_suite


def select_shard_cases(suite: Suite, cases: Sequence[Case]) -> list[Case]:
    """Return the `cases` that belong to the shard of `suite`. The partition is the same on every machine."""
    if suite.shard is None:
        return list(cases)
    shard_number, shard_count = suite.shard
    # Shards are balanced by case count: sampling has a time budget, so all cases take about equally long.
    case_counts = Counter(map(_get_partition_key, expand_suite(suite, available_devices=[""], core_count=0)))
    shard_sizes = [0] * min(shard_count, len(case_counts))
    selected_keys = set()
    for key, case_count in case_counts.most_common():
        smallest_index = shard_sizes.index(min(shard_sizes))
        shard_sizes[smallest_index] += case_count
        if smallest_index + 1 == shard_number:
            selected_keys.add(key)
    return [case for case in cases if _get_partition_key(case) in selected_keys]


def _get_partition_key(case: Case) -> Case:
    """Return the comparison group without its device and thread count, whose defaults vary by machine."""
    return case.comparison_group.model_copy(update={"device": "", "threads": 0})
