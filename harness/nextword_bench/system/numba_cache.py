"""A variant of numba's `njit` whose disk cache tolerates concurrent processes and write errors."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from filelock import FileLock
from numba import njit
from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys


class _SharedCache(FunctionCache):
    """A function cache that saves under a file lock and removes unindexed files first.

    numba chooses an unused file name without a lock, and adds it to the index before it writes the file. Two
    processes could therefore swap their code, and an interrupted one could index the code of an older source.
    """

    dependency_digest = ""
    is_self_contained = False

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return super()._index_key(signature, codegen), self.dependency_digest  # type: ignore[no-untyped-call]

    def load_overload(self, signature: Any, context: Any) -> Any:
        if not self.is_self_contained:
            return super().load_overload(signature, context)  # type: ignore[no-untyped-call]
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)  # type: ignore[no-untyped-call]

    def save_overload(self, signature: Any, code: Any) -> None:
        directory = Path(self.cache_path)
        with suppress(OSError), FileLock(directory / "kernels.lock"):
            indexed_names = self._cache_file._load_index().values()
            for path in directory.glob(f"{self._impl.filename_base}.*.nbc"):
                if path.name not in indexed_names:
                    path.unlink()
            super().save_overload(signature, code)  # type: ignore[no-untyped-call]


def cached_njit[F: Callable[..., Any]](
    dependencies: Sequence[str] = (), is_self_contained: bool = False, **options: Any
) -> Callable[[F], F]:
    """Return a decorator that applies `njit(**options)` and caches the compiled code on disk.

    numba detects edits to a function's own file only. `dependencies` names the other modules of its package
    whose code is compiled into it. A function that `is_self_contained` uses only numbers and arrays, so it is
    loaded without importing numba's implementations of everything else, which take 25 MB.
    """

    def compile_function(function: F) -> F:
        dispatcher: Any = njit(**options)(function)
        with suppress(RuntimeError):  # no cache directory is writable, so every process compiles
            dispatcher._cache = _SharedCache(function)  # type: ignore[no-untyped-call]
            dispatcher._cache.is_self_contained = is_self_contained
            sources = (Path(inspect.getfile(function)).with_stem(name).read_bytes() for name in dependencies)
            dispatcher._cache.dependency_digest = hashlib.sha256(b"".join(sources)).hexdigest()
        return cast(F, dispatcher)

    return compile_function
