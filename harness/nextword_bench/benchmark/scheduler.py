"""Splits a run's pending cases into groups that fit in memory, and measures each group."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from nextword_bench.benchmark.runner import CaseGroup, RunEnvironment
from nextword_bench.benchmark.session import count_resident_workers, split_into_groups
from nextword_bench.config.case import Case
from nextword_bench.decoders.specs import get_decoder_spec
from nextword_bench.results.schema import CaseRecord
from nextword_bench.results.writer import RunWriter

# Receives the workload key that is being measured, and the fractional number of finished cases.
type ProgressCallback = Callable[[Case, float], None]


def measure_cases(writer: RunWriter, environment: RunEnvironment, report_progress: ProgressCallback) -> None:
    """Measure every pending case of the writer's run, and save each as it ends."""
    run, workloads = writer.run, environment.workloads
    finished_count = 0
    for records in run.group_cases(lambda case: case.comparison_group).values():
        pending_keys = [record.case.workload_key for record in records if record.status is None]
        if not pending_keys:
            continue
        largest_key = max(pending_keys, key=lambda key: workloads[key].size_bytes)
        group_size = count_resident_workers(environment.reference, largest_key, workloads[largest_key])
        for group in schedule_groups(records, run.get_baseline_decoder(largest_key), group_size):
            pending_count = sum(record.status is None for record in group)
            save_case = partial(writer.save_case, writer.allocate_group_index())
            report_group_progress = _scale_progress(
                report_progress, largest_key, finished_count, pending_count
            )
            report_group_progress(0)
            CaseGroup(environment, group, save_case, report_group_progress).measure_cases()
            report_group_progress(1)
            finished_count += pending_count


def schedule_groups(
    records: Sequence[CaseRecord], baseline_decoder: str, group_size: int
) -> Iterator[list[CaseRecord]]:
    """Yield groups of pending `records`, each preceded by the finished cases that they are compared with."""
    # For each decoder, the others that its metrics compare it with, apart from the baseline.
    extra_baselines = {
        record.case.decoder: list(get_decoder_spec(record.case.decoder).extra_speedups.values())
        for record in records
    }
    # Such pairs directly follow the baseline, so that they are likely to be in the same group.
    decoder_order = [
        baseline_decoder,
        *(name for names in extra_baselines.values() for name in names),
        *(decoder for decoder, names in extra_baselines.items() if names),
    ]

    def get_sort_key(record: CaseRecord) -> tuple[str, str, int]:
        case = record.case
        priority = decoder_order.index(case.decoder) if case.decoder in decoder_order else len(decoder_order)
        return case.model, case.strategy, priority

    def select_baselines(pending_records: Sequence[CaseRecord]) -> list[CaseRecord]:
        workload_key = pending_records[0].case.workload_key
        finished_by_decoder = {
            record.case.decoder: record
            for record in reversed(records)  # of a decoder's parameter sets, the first is the baseline
            if record.status == "ok" and record.case.workload_key == workload_key
        }
        decoders = [baseline_decoder]
        for record in pending_records:
            decoders += extra_baselines[record.case.decoder]
        baselines = [
            finished_by_decoder[name] for name in dict.fromkeys(decoders) if name in finished_by_decoder
        ]
        return baselines[: group_size - 1]  # at least one pending case must fit

    return split_into_groups(sorted(records, key=get_sort_key), group_size, select_baselines)


def _scale_progress(
    report_progress: ProgressCallback, workload_key: Case, finished_count: int, pending_count: int
) -> Callable[[float], None]:
    """Return a callback that converts the completed fraction of `pending_count` cases to a run's progress."""
    return lambda fraction: report_progress(workload_key, finished_count + pending_count * fraction)
