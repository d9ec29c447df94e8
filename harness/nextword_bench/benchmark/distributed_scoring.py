"""Distributes untimed scoring among the processes of a launch.

The other ranks work only on a request from rank 0, which waits for every response before it continues.
Nothing therefore runs while it times a call.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

lazy import torch

from nextword_bench.benchmark.pool import create_worker_pool
from nextword_bench.benchmark.reference import create_reference_worker
from nextword_bench.config.case import Case
from nextword_bench.errors import CALL_ERRORS, UsageError, WorkerError
from nextword_bench.system.process_group import get_process_group
from nextword_bench.system.resources import count_usable_cores
from nextword_bench.tasks.protocol import Workload
from nextword_bench.workers.pool import WorkerPool
lazy from nextword_bench.verification.reference_worker import ReferenceWorker

type _Results = dict[int, Any]  # by chunk index
type _Request = Callable[[ReferenceWorker], _Results]  # runs on a rank, with a proxy of its reference worker


def map_across_ranks[C, R](
    reference: ReferenceWorker,
    case: Case,
    report_progress: Callable[[float], None],
    function: Callable[[ReferenceWorker, Case, C], R],
    chunks: Sequence[C],
) -> list[R]:
    """Apply `function` to each of `chunks` in the ranks' reference workers, and return the results in order.

    `reference` is the proxy of rank 0's worker. `report_progress` receives the fraction that rank 0 has done.
    """
    get_process_group().broadcast(partial(_process_local_chunks, function, case, chunks))
    results = _gather_results(
        partial(_process_local_chunks, function, case, chunks, reference, report_progress)
    )
    return [results[index] for index in range(len(chunks))]


def check_process_group(workloads: Mapping[Case, Workload]) -> None:
    """Wait until the other ranks have started, and check that they have the same models as rank 0."""
    revisions = {
        workload_key: workload.revision
        for workload_key, workload in workloads.items()
        if workload_key.task_spec.is_scoring_distributed
    }
    get_process_group().broadcast(partial(_check_revisions, revisions))
    try:
        _gather_results(dict)
    except WorkerError as error:
        raise UsageError(f"{error}; leave that machine out of the launch") from None


def serve_rank_zero() -> None:
    """Serve the requests of rank 0 until it has finished the run."""
    process_group = get_process_group()
    with create_worker_pool() as pool:
        for request in process_group.receive_requests():
            process_group.gather(_capture_call_errors(partial(_serve_request, pool, request)))


def _serve_request(pool: WorkerPool, request: _Request) -> _Results:
    """Run `request` with a new worker, so that this rank uses no memory between requests."""
    with pool.start_worker(create_reference_worker) as worker:
        return request(worker.get_proxy(timeout=None))


def _gather_results(compute_local_results: Callable[[], _Results]) -> _Results:
    """Merge the results of all ranks. An error is raised only after every rank has stopped working."""
    results: _Results = {}
    for rank, response in enumerate(get_process_group().gather(_capture_call_errors(compute_local_results))):
        if isinstance(response, CALL_ERRORS):
            raise type(response)(f"process {rank} of the launch: {response}") if rank else response
        results |= response
    return results


def _capture_call_errors(function: Callable[[], _Results]) -> _Results | UsageError | WorkerError:
    try:
        return function()
    except CALL_ERRORS as error:
        return error


def _process_local_chunks[C, R](
    function: Callable[[ReferenceWorker, Case, C], R],
    case: Case,
    chunks: Sequence[C],
    reference: ReferenceWorker,
    report_progress: Callable[[float], None] | None = None,
) -> dict[int, R]:
    process_group, local_case = get_process_group(), _assign_local_hardware(case)
    indices = range(process_group.rank, len(chunks), process_group.world_size)
    results = {}
    for index in indices:
        results[index] = reference.apply_function(function, local_case, chunks[index])
        if report_progress is not None:
            report_progress(len(results) / len(indices))
    return results


def _check_revisions(revisions: Mapping[Case, str], reference: ReferenceWorker) -> _Results:
    for case, revision in revisions.items():
        if reference.get_revision(_assign_local_hardware(case)) != revision:
            raise UsageError(f"its {case.model} is not process 0's; put the same files on every machine")
    return {}


def _assign_local_hardware(case: Case) -> Case:
    """Return `case` with this rank's part of the machine's cores, and its own GPU unless one is named."""
    process_group, device = get_process_group(), case.device
    if process_group.local_world_size == 1:
        return case
    if device == "cuda" and process_group.local_rank:  # creating the process group has imported torch
        device = f"cuda:{process_group.local_rank % max(1, torch.cuda.device_count())}"
    threads = min(case.threads, max(1, count_usable_cores() // process_group.local_world_size))
    return case.model_copy(update={"threads": threads, "device": device})
