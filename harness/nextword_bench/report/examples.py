"""Selection of the stored prompts and outputs that the HTML page shows."""

from typing import NamedTuple

from nextword_bench.report.analysis import select_best_decoder
from nextword_bench.report.grouping import interleave_by
from nextword_bench.report.result_group import CaseResult, ResultGroup

_MAX_DIVERGENCES = 12
_MAX_STRATEGIES = 8


class SampleOutputs(NamedTuple):
    """The outputs of the cases in `group`, as pairs of a strategy and its output for each prompt."""

    group: ResultGroup
    outputs_by_prompt: dict[str, list[tuple[str, str]]]


def select_divergences(group: ResultGroup) -> list[CaseResult]:
    """Return the cases that diverge from the reference: mismatches first, and round-robin by series."""
    diverging_results = [result for result in group.results if result.record.divergence]
    interleaved_results = interleave_by(diverging_results, lambda result: result.label)
    return sorted(interleaved_results, key=lambda result: result.record.status == "ok")[:_MAX_DIVERGENCES]


def select_strategies(group: ResultGroup) -> ResultGroup:
    """Return the largest set of cases that differ only in their strategy, preferring longer outputs."""
    subgroups = group.filter_by_metrics("latency_ms").split_by_settings("strategy")
    return max(
        map(select_best_decoder, subgroups),
        key=lambda subgroup: (len(subgroup.results), subgroup.results[0].case.new_tokens),
        default=group.with_results([]),
    )


def select_sample_outputs(group: ResultGroup) -> SampleOutputs:
    subgroup = select_strategies(
        group.with_results(result for result in group.results if result.record.examples)
    )
    outputs_by_prompt: dict[str, list[tuple[str, str]]] = {}
    for result in subgroup.results[:_MAX_STRATEGIES]:
        for example in result.record.examples:
            outputs_by_prompt.setdefault(example.prompt, []).append((result.case.strategy, example.output))
    return SampleOutputs(subgroup, outputs_by_prompt)
