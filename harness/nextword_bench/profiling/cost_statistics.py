"""Statistics over several profiled calls: median costs, and significant differences between two decoders."""

import math
import statistics
from collections.abc import Callable, Sequence

from nextword_bench.measurement.statistics import MAD_TO_SD
from nextword_bench.profiling.schema import Cost, Costs

MIN_ROUNDS = 5  # of profiled calls, for a difference to be tested

_MIN_RATIO = 1.05  # two processes with the same code differ by up to half of this
_MIN_Z_SCORE = 4  # high, because hundreds of names are tested
_ROUNDS_PER_OUTLIER = 8  # one round in this many may show no increase


def compute_median_costs(rounds: Sequence[Costs]) -> Costs:
    """Return the median costs, by descending self time. A name that a round lacks counts as 0 in it."""
    medians: Costs = {}
    for name in _collect_names(rounds):
        samples = [costs.get(name, Cost()) for costs in rounds]
        medians[name] = Cost(
            call_count=statistics.median(cost.call_count for cost in samples),
            self_ms=statistics.median(cost.self_ms for cost in samples),
            total_ms=statistics.median(cost.total_ms for cost in samples),
            attributed_ms=statistics.median(cost.attributed_ms for cost in samples),
        )
    sorted_names = sorted(medians, key=lambda name: (-medians[name].self_ms, name))
    return {name: medians[name] for name in sorted_names if medians[name].call_count}


def find_significant_increases(
    base_rounds: Sequence[Costs], new_rounds: Sequence[Costs], get_time_ms: Callable[[Cost], float]
) -> dict[str, float]:
    """Return the median increase of `get_time_ms` by name, in descending order, where it is significant.

    The rounds must be paired: interleaved, and on the same inputs.
    """
    increases_ms = {}
    for name in _collect_names(new_rounds):
        base_ms = [get_time_ms(costs.get(name, Cost())) for costs in base_rounds]
        new_ms = [get_time_ms(costs.get(name, Cost())) for costs in new_rounds]
        differences_ms = [new - base for base, new in zip(base_ms, new_ms, strict=True)]
        is_only_in_new = all(new_ms) and not any(base_ms)
        exceeds_min_ratio = statistics.median(new_ms) >= _MIN_RATIO * statistics.median(base_ms)
        if is_only_in_new or (exceeds_min_ratio and _is_significantly_positive(differences_ms)):
            increases_ms[name] = statistics.median(differences_ms)
    return dict(sorted(increases_ms.items(), key=lambda item: -item[1]))


def _is_significantly_positive(differences: Sequence[float]) -> bool:
    """Return whether the median exceeds `_MIN_Z_SCORE` robust standard errors, with a consistent sign."""
    median = statistics.median(differences)
    standard_deviation = MAD_TO_SD * statistics.median(abs(value - median) for value in differences)
    outlier_count = sum(value <= 0 for value in differences)
    return (
        median > _MIN_Z_SCORE * standard_deviation / math.sqrt(len(differences))
        and outlier_count <= len(differences) // _ROUNDS_PER_OUTLIER
    )


def _collect_names(rounds: Sequence[Costs]) -> set[str]:
    return {name for costs in rounds for name in costs}
