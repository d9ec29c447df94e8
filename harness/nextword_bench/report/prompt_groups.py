"""The table of the results for each value of `--group-by`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.grouping import group_by
from nextword_bench.report.result_group import CaseResult, ResultGroup
from nextword_bench.report.tables import Column, build_summary_columns, drop_empty_columns


@dataclass(frozen=True, eq=False)
class _PromptGroupResult(CaseResult):
    """A case with the metrics of only its samples in one prompt group."""

    prompt_group: str = ""

    @override
    @cached_property
    def metrics(self) -> dict[str, Estimate]:
        return self.reader.get_prompt_group_estimates(self.record, self.prompt_group)

    def count_samples(self) -> int:
        samples = self.reader.get_sample_values(self.record.group_index, self.record.id, "latency_ms")
        return sum(self.record.get_prompt_group(sample) == self.prompt_group for sample in samples)


def build_prompt_group_columns(group: ResultGroup) -> list[Column]:
    """Return a row for each prompt group and case of `group`, or no columns if no case has groups."""
    candidates = [
        _PromptGroupResult(result.reader, result.record, result.decoder_names, prompt_group)
        for result in group.results
        for prompt_group in result.record.prompt_groups
    ]
    measured = [result for result in candidates if result.metrics]
    results = [
        result
        for same_group in group_by(measured, lambda result: (result.case.group_by, result.prompt_group))
        for result in same_group
    ]
    if not results:
        return []
    heading = ", ".join(dict.fromkeys(str(result.case.group_by) for result in results))
    summary_columns = build_summary_columns(replace(group, results=list(results)))
    # The settings precede the metrics. The verification covers the whole case, so its columns are omitted.
    label_count = next(index for index, column in enumerate(summary_columns) if column.metric)
    statuses = ["" if result.record.status == "ok" else str(result.record.status) for result in results]
    columns = [
        Column(heading, [result.prompt_group for result in results]),
        *summary_columns[:label_count],
        Column("samples", [str(result.count_samples()) for result in results], numeric=True),
        *(column for column in summary_columns if any(column.metric in result.metrics for result in results)),
        Column("status", statuses),
    ]
    return drop_empty_columns(columns)
