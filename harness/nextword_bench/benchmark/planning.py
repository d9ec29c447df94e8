"""Validates a suite and builds its workloads, before the first measurement."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nextword_bench.benchmark.decoder_settings import (
    DraftModelInfo,
    check_decoder_settings,
    inspect_draft_model,
    list_supplied_arguments,
)
from nextword_bench.benchmark.reference import ReferenceClient, create_decoder_inspector
from nextword_bench.benchmark.session import get_setup_timeout
from nextword_bench.benchmark.stop_rule import MAX_ADAPTIVE_SAMPLES
from nextword_bench.config.case import Case
from nextword_bench.config.shards import select_shard_cases
from nextword_bench.config.suite import Suite
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.decoders.specs import get_decoder_spec, is_custom_decoder
from nextword_bench.errors import MissingDeviceError, UnsupportedError, UsageError, WorkerError
from nextword_bench.results.schema import CaseRecord, Run
from nextword_bench.system.git import get_git_state
from nextword_bench.system.host import describe_machine, get_library_versions
from nextword_bench.system.resources import count_usable_cores
from nextword_bench.tasks.loader import create_driver
from nextword_bench.tasks.protocol import TaskDriver, Workload
from nextword_bench.verification.decoder_inspector import Inspection
from nextword_bench.workers.pool import WorkerPool

type _Drivers = Mapping[str, TaskDriver]  # by task name


@dataclass(frozen=True)
class BenchmarkPlan:
    """A run whose cases are not measured yet, and their inputs."""

    run: Run
    workloads: dict[Case, Workload]  # by workload key


def plan_benchmark(suite: Suite, pool: WorkerPool, reference: ReferenceClient) -> BenchmarkPlan:
    """Return the plan for `suite`, or raise UsageError for invalid input.

    A case already has a status in the plan if it is unsupported, or if its model or decoder fails to load.
    """
    drivers = _check_inputs(suite)
    device_names = reference.proxy.list_devices()
    inspections = _inspect_decoders(suite, pool)
    argument_names = {
        decoder: inspection.argument_names
        for decoder, inspection in inspections.items()
        if isinstance(inspection, Inspection)
    }
    suite = suite.model_copy(update={"decoder_arguments": argument_names})
    check_decoder_settings(suite)
    suite_cases = expand_suite(suite, list(device_names), count_usable_cores())
    cases = select_shard_cases(suite, suite_cases)
    _check_baseline(suite, suite_cases)
    for task_name, driver in drivers.items():
        driver.select_inputs(
            _select_task_cases(cases, task_name), _select_task_cases(suite_cases, task_name), reference.proxy
        )
    workloads, errors = _build_workloads(cases, drivers, reference, suite.samples)
    drafts = _inspect_draft_models([case for case in cases if case.workload_key in workloads], reference)
    records = []
    for case in cases:
        record = _create_record(case, workloads.get(case.workload_key))
        inspection = inspections.get(case.decoder)
        if isinstance(inspection, Inspection):
            record.source = inspection.digest
        if draft := drafts.get(case.draft_model):
            record.source += draft.revision
        error = errors.get(case.workload_key, inspection)
        if isinstance(error, Exception):
            record.record_failure(error, strict=suite.strict and isinstance(error, MissingDeviceError))
        records.append(record)
    if drafts:
        draft_bytes = max(draft.size_bytes for draft in drafts.values())
        # The scheduler derives from this size how many workers fit in memory.
        workloads = {
            key: replace(workload, size_bytes=workload.size_bytes + draft_bytes)
            for key, workload in workloads.items()
        }
    return BenchmarkPlan(_create_run(suite, records, device_names), workloads)


def _check_inputs(suite: Suite) -> _Drivers:
    """Check the input files of this shard before any worker starts, and return a driver for each task."""
    cases = select_shard_cases(suite, expand_suite(suite, ["cpu"], 1))
    drivers = {
        task_name: create_driver(task_name) for task_name in dict.fromkeys(case.task for case in cases)
    }
    for task_name, driver in drivers.items():
        driver.check_inputs(_select_task_cases(cases, task_name))
    return drivers


def _select_task_cases(cases: Iterable[Case], task_name: str) -> list[Case]:
    return [case for case in cases if case.task == task_name]


def _check_baseline(suite: Suite, cases: Sequence[Case]) -> None:
    decoders = [case.decoder for case in cases]
    if suite.baseline and suite.baseline not in decoders:
        raise UsageError(
            f"baseline {suite.baseline!r} is not among the decoders; add it beside {decoders[0]}"
        )


def _inspect_decoders(suite: Suite, pool: WorkerPool) -> dict[str, Inspection | WorkerError]:
    """Inspect the custom decoders of all shards, since their signatures determine the suite's cases."""
    cases = expand_suite(suite.model_copy(update={"decoder_arguments": {}}), ["cpu"], 1)
    return {
        decoder: _inspect_decoder(decoder, supplied_names, pool, get_setup_timeout(suite.timeout))
        for decoder, supplied_names in list_supplied_arguments(cases).items()
        if is_custom_decoder(decoder)
    }


def _inspect_decoder(
    decoder: str, supplied_names: Collection[str], pool: WorkerPool, timeout: float
) -> Inspection | WorkerError:
    """Import the custom `decoder` in its own worker, and return its inspection or the error."""
    with pool.start_worker(create_decoder_inspector) as worker:
        try:
            return worker.get_proxy(timeout).inspect_decoder(decoder, supplied_names)
        except WorkerError as error:
            return WorkerError(f"while importing: {error}")


def _inspect_draft_models(
    cases: Sequence[Case], reference: ReferenceClient
) -> dict[str | None, DraftModelInfo]:
    """Return the draft models of `cases` by name. This downloads them, so that no worker's set-up does."""
    drafts: dict[str | None, DraftModelInfo] = {}
    for name, case in {case.draft_model: case for case in cases if case.draft_model}.items():
        with suppress(UnsupportedError, WorkerError):  # the case's own worker will raise it again
            drafts[name] = reference.proxy.apply_function(inspect_draft_model, case)
    return drafts


def _build_workloads(
    cases: Sequence[Case], drivers: _Drivers, reference: ReferenceClient, sample_count: int | None
) -> tuple[dict[Case, Workload], dict[Case, Exception]]:
    """Return the workloads of `cases`, and the errors of those that cannot be built, by workload key."""
    workloads: dict[Case, Workload] = {}
    errors: dict[Case, Exception] = {}
    unprimed_cases = {(case.model, case.decoder): case for case in cases if _needs_priming(case)}
    keys = dict.fromkeys(case.workload_key for case in cases)
    # In this order the reference worker loads each model only once.
    for key in sorted(keys, key=lambda key: (key.model, key.device, key.dtype)):
        max_samples = sample_count or key.task_spec.default_samples or MAX_ADAPTIVE_SAMPLES
        try:
            workloads[key] = drivers[key.task].build_workload(key, reference.proxy, max_samples)
        except (UnsupportedError, WorkerError) as error:
            errors[key] = error
            continue
        for case in unprimed_cases.values():
            if case.workload_key == key:
                with suppress(UnsupportedError, WorkerError):  # the case's own worker will raise it again
                    reference.proxy.prime_decoder(case)
    return workloads, errors


def _needs_priming(case: Case) -> bool:
    """Return whether the decoder must fill its disk cache beforehand, which would add to its memory."""
    task, spec = case.task_spec, get_decoder_spec(case.decoder)
    runs_task = task.generates_tokens or spec.suggests_words
    return spec.needs_priming and runs_task and not task.uses_encoder_decoder


def _create_record(case: Case, workload: Workload | None) -> CaseRecord:
    record = CaseRecord(id=case.id, case=case)
    if workload is not None:
        record.data, record.revision = workload.data_id, workload.revision
        record.attention_implementation = workload.attention_implementation
        record.prompt_groups = workload.prompt_groups
    return record


def _create_run(suite: Suite, records: list[CaseRecord], device_names: Mapping[str, str | None]) -> Run:
    accelerators = {device: name for device, name in device_names.items() if name}
    git_commit, git_dirty = get_git_state()
    return Run(
        suite=suite,
        machine=describe_machine() | accelerators,
        versions=get_library_versions(),
        git_commit=git_commit,
        git_dirty=git_dirty,
        cases=records,
    )
