"""The life cycle of a case's worker, which `run`, `guard` and `profile` share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, Self

from nextword_bench.benchmark.pool import NUMBA_PRELOAD_MODULE
from nextword_bench.benchmark.reference import ReferenceClient
from nextword_bench.config.case import Case
from nextword_bench.errors import CALL_ERRORS
from nextword_bench.measurement.diagnostics import Diagnostics
from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.results.schema import CaseRecord
from nextword_bench.tasks.protocol import Workload
from nextword_bench.workers.pool import BackendError, Worker, WorkerPool

_MIN_SETUP_TIMEOUT_S = 20  # a short --timeout is meant for calls; importing a library may take longer
_MIN_RESIDENT_WORKERS = 2  # a comparison needs both of its cases loaded
# A worker's memory is estimated as its model times this factor, for conversions and caches, plus an overhead.
_MODEL_MEMORY_FACTOR = 2
_WORKER_OVERHEAD_BYTES = 700_000_000


class SessionRunner(Protocol):
    """The methods that a session calls on the object in its worker. `CaseRunner` documents them."""

    def load(self, case: Case, /) -> str: ...
    def set_up(self, for_memory_pass: bool, /) -> MeasurementSet: ...
    def time_first_call(self, call_input: Any, /) -> MeasurementSet: ...
    def take_diagnostics(self) -> Diagnostics: ...


class WorkerSession[T: SessionRunner]:
    """One case and its current worker. As a context manager, it terminates the worker on exit."""

    def __init__(
        self, pool: WorkerPool, factory: Callable[[], T], record: CaseRecord, timeout: float, first_input: Any
    ) -> None:
        """Create a session without a worker.

        `factory` creates the object in each worker, and `first_input` is the input of its first call.
        `timeout` is the limit for one call, in seconds. A failure is stored in `record`.
        """
        self.record = record
        self.revision = ""  # of the model, once it is loaded
        self.diagnostics = Diagnostics()  # of all the session's workers, as far as they are collected
        self.has_failed = False
        self._pool = pool
        self._factory = factory
        self._timeout = timeout
        self._first_input = first_input
        self._worker: Worker[T] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def runner(self) -> T:
        """A proxy of the object in the current worker, with the session's timeout."""
        return self.get_proxy(self._timeout)

    def get_proxy(self, timeout: float | None) -> T:
        """Return a proxy of the object in the current worker, with `timeout` in seconds if given."""
        assert self._worker is not None, "the session has no running worker"
        return self._worker.get_proxy(timeout)

    def start(self, for_memory_pass: bool = False) -> MeasurementSet:
        """Replace the worker with a fresh one, and return the measurements of its set-up and first call.

        `for_memory_pass` applies that pass's allocator settings from the start, so nothing can be timed.
        """
        self.close()
        self._worker = self._start_worker()
        self.revision = self.get_proxy(timeout=None).load(self.record.case)
        measurements = self.get_proxy(get_setup_timeout(self._timeout)).set_up(for_memory_pass)
        measurements.extend(self.runner.time_first_call(self._first_input))
        return measurements

    def restart(self, for_memory_pass: bool = False) -> None:
        """Collect the current worker's diagnostics, and replace it with a fresh one."""
        self.collect_diagnostics()
        self.start(for_memory_pass)

    def collect_diagnostics(self) -> None:
        """Add the diagnostics of the timed calls since the last collection to `diagnostics`."""
        self.diagnostics.merge(self.runner.take_diagnostics())

    @contextmanager
    def open_worker(self, case: Case) -> Iterator[Worker[T]]:
        """Provide a worker that is set up for `case`: the current one if it is, or else a temporary one."""
        if self._worker is not None and case == self.record.case:
            yield self._worker
            return
        with self._start_worker() as worker:
            worker.get_proxy(timeout=None).load(case)
            worker.get_proxy(get_setup_timeout(self._timeout)).set_up(False)
            yield worker

    @contextmanager
    def record_failure(self) -> Iterator[None]:
        """Suppress a failed call in this block, and end the session, so that other cases can continue.

        The error goes into the record, unless the case already has a status, as a rerun baseline does.
        """
        try:
            yield
        except BackendError:
            raise
        except CALL_ERRORS as error:
            self.close()
            self.has_failed = True
            if self.record.status is None:
                self._store_failure(error)

    def close(self) -> None:
        """Terminate the current worker, if there is one, which releases its memory."""
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    def _start_worker(self) -> Worker[T]:
        preload_module = NUMBA_PRELOAD_MODULE if self.record.case.is_local_model else None
        return self._pool.start_worker(self._factory, preload_module)

    def _store_failure(self, error: Exception) -> None:
        self.record.record_failure(error)


def get_setup_timeout(call_timeout: float) -> float:
    """Return the timeout for importing or setting up a decoder, in seconds."""
    return max(call_timeout, _MIN_SETUP_TIMEOUT_S)


def run_interleaved[S: WorkerSession[Any]](sessions: Iterable[S], step: Callable[[S], object]) -> None:
    """Run `step` on each of `sessions` that has not failed. A failure ends only its own session."""
    for session in sessions:
        if not session.has_failed:
            with session.record_failure():
                step(session)


def count_resident_workers(reference: ReferenceClient, case: Case, workload: Workload) -> int:
    """Return how many workers with the model of `case` fit in free memory together, and at least 2."""
    try:
        free_bytes = reference.proxy.get_free_bytes(case)
    except CALL_ERRORS:
        return _MIN_RESIDENT_WORKERS  # each case will raise the same error, and record it
    worker_bytes = _MODEL_MEMORY_FACTOR * workload.size_bytes + _WORKER_OVERHEAD_BYTES
    return max(_MIN_RESIDENT_WORKERS, free_bytes // worker_bytes)


def split_into_groups(
    records: Sequence[CaseRecord],
    group_size: int,
    select_baselines: Callable[[Sequence[CaseRecord]], list[CaseRecord]],
) -> Iterator[list[CaseRecord]]:
    """Yield groups of at most `group_size` records until every one of `records` has a status.

    The caller must finish each group before it requests the next. A group starts with the finished records
    that `select_baselines` returns for the pending ones, which are measured again for comparison.
    """
    while pending_records := [record for record in records if record.status is None]:
        yield [*select_baselines(pending_records), *pending_records][:group_size]
