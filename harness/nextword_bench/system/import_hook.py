"""Shortens the import of transformers in this package's own processes. Other imports are unaffected.

On every import, transformers reads the source of all its models twice to list their exports, and it imports
scipy for the training losses of object detection.
"""

import hashlib
import marshal
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

lazy from nextword_bench.system.cache import get_cache_directory
lazy from nextword_bench.system.filesystem import write_atomically

_SCAN_MODULE, _SCAN_FUNCTION = "transformers.utils.import_utils", "define_import_structure"
# No decoder computes these losses, so their imports cannot resolve inside a timed call.
_LOSS_MODULE_PREFIX = "transformers.loss."
_LAZY_LOSS_IMPORTS = ("scipy.optimize",)


def install_import_hook() -> None:
    """Speed up a later import of transformers."""
    if _TransformersFinder not in sys.meta_path:
        sys.meta_path.insert(0, _TransformersFinder)


class _TransformersFinder:
    """A `sys.meta_path` finder that selects the loaders below."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _SCAN_MODULE and not name.startswith(_LOSS_MODULE_PREFIX):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = (_ScanModuleLoader if name == _SCAN_MODULE else _LossModuleLoader)(
            name, spec.loader.path
        )
        return spec


class _LossModuleLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__lazy_modules__"] = _LAZY_LOSS_IMPORTS
        super().exec_module(module)


class _ScanModuleLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if scan := vars(module).get(_SCAN_FUNCTION):  # another release may lack it
            setattr(module, _SCAN_FUNCTION, partial(load_import_structure, scan))


def load_import_structure(
    scan: Callable[..., Any], module_path: Any, *arguments: Any, **keywords: Any
) -> Any:
    """Return the result of `scan`, from a disk cache if `module_path` is the package of all models."""
    directory = Path(str(module_path).removesuffix("__init__.py"))
    if directory.name != "models":
        return scan(module_path, *arguments, **keywords)
    key = hashlib.sha256(repr((str(directory), arguments, keywords)).encode(errors="replace")).hexdigest()
    cache_path = get_cache_directory() / "imports" / key
    signature = _compute_source_signature(directory.parent)
    with suppress(OSError, EOFError, ValueError, TypeError):
        cached_signature, structure = marshal.loads(cache_path.read_bytes())
        if cached_signature == signature:
            return structure
    structure = scan(module_path, *arguments, **keywords)
    with suppress(OSError, ValueError):  # with a read-only cache, every process scans
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(cache_path, marshal.dumps((signature, structure)))
    return structure


@cache
def _compute_source_signature(directory: Path) -> str:
    """Return a digest of the path, size and modification time of every source file under `directory`."""
    return hashlib.sha256(
        repr(sorted(_list_source_files(str(directory)))).encode(errors="replace")
    ).hexdigest()


def _list_source_files(directory: str) -> Iterator[tuple[str, int, int]]:
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.endswith(".py"):
                status = entry.stat()
                yield entry.path, status.st_size, status.st_mtime_ns
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _list_source_files(entry.path)
