"""The parent's handles to the untimed workers."""

from nextword_bench.benchmark.pool import NUMBA_PRELOAD_MODULE
from nextword_bench.config.suite import Suite
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.workers.pool import RestartingWorker, WorkerPool
lazy from nextword_bench.verification.decoder_inspector import DecoderInspector
lazy from nextword_bench.verification.reference_worker import ReferenceWorker

type ReferenceClient = RestartingWorker[ReferenceWorker]


def create_reference_client(pool: WorkerPool, suite: Suite | None = None) -> ReferenceClient:
    """Return a client of the reference worker, which restarts if a model crashes it.

    If a model of `suite` needs numba, the worker shares that import with the workers of the cases.
    """
    needs_numba = suite and any(case.is_local_model for case in expand_suite(suite, ["cpu"], 1))
    return RestartingWorker(pool, create_reference_worker, NUMBA_PRELOAD_MODULE if needs_numba else None)


def create_reference_worker() -> ReferenceWorker:
    """Create the reference worker's object. Only a worker process calls this, since it imports torch."""
    return ReferenceWorker()


def create_decoder_inspector() -> DecoderInspector:
    """Create a decoder inspector. Only a worker process calls this, since it imports torch."""
    return DecoderInspector()
