"""Facts about the runs that a report is built from: what is missing, and what was merged."""

from collections.abc import Iterator, Sequence

from nextword_bench.report.findings import (
    IncompleteRun,
    MergedShards,
    MissingShards,
    MultipleMachines,
    MultipleRuns,
    Notice,
    UnfinishedCases,
)
from nextword_bench.report.result_group import ResultGroup
from nextword_bench.results.merge import MergedRun
from nextword_bench.results.schema import CaseRecord


def find_incomplete_runs(runs: Sequence[MergedRun], groups: Sequence[ResultGroup]) -> Iterator[IncompleteRun]:
    """Check the latest run, and each run that contributes a current result to `groups`."""
    current_readers = {result.reader for group in groups for result in group.results}
    for merged_run in runs:
        if merged_run is not runs[-1] and current_readers.isdisjoint(merged_run.readers):
            continue
        run = merged_run.readers[0].run if len(runs) > 1 else None
        if merged_run.missing_shards:
            present_shards = [number for number, _ in merged_run.shards]
            yield MissingShards(run, merged_run.missing_shards, present_shards, merged_run.shards[0][1])
        records = _list_records(merged_run)
        unfinished_count = sum(record.status is None for record in records)
        if unfinished_count:
            yield UnfinishedCases(run, unfinished_count, len(records))


def find_merge_notices(runs: Sequence[MergedRun], groups: Sequence[ResultGroup]) -> Iterator[Notice]:
    """Yield notices if the report combines several machines, shards or runs."""
    machine_numbers = {group.machine_number for group in groups} - {None}
    if machine_numbers:
        yield MultipleMachines(len(machine_numbers))
    if len(runs) > 1:
        yield MultipleRuns(len(runs))
    elif runs and len(runs[0].shards) > 1:
        yield MergedShards(len(runs[0].shards))


def list_attention_implementations(runs: Sequence[MergedRun]) -> list[tuple[str, str]]:
    """Return each Hugging Face model with the attention implementation that it was loaded with."""
    records = [record for merged_run in runs for record in _list_records(merged_run)]
    pairs = dict.fromkeys((record.case.model, record.attention_implementation) for record in records)
    return [(model, implementation) for model, implementation in pairs if implementation]


def _list_records(merged_run: MergedRun) -> list[CaseRecord]:
    return [record for reader in merged_run.readers for record in reader.run.cases]
