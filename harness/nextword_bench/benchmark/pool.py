"""Creates worker pools. It imports little, so that the fork server starts before the parent's own imports."""

from collections.abc import Sequence

from nextword_bench.workers.pool import WorkerPool

_PRELOAD_MODULE = "nextword_bench.benchmark.preload"
NUMBA_PRELOAD_MODULE = "nextword_bench.benchmark.preload_numba"


def create_worker_pool(python: str | None = None, import_paths: Sequence[str] | None = None) -> WorkerPool:
    """Return a pool whose workers have imported torch, transformers and the measuring code.

    `python` defaults to this interpreter, and `import_paths` to its `sys.path`.
    """
    return WorkerPool(_PRELOAD_MODULE, python, import_paths)
