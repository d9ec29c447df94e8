"""Redirects a worker's imports and file reads to one checkout of a repository, however it is installed."""

import builtins
import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from nextword_bench.system.paths import PathLike, expand_user

_PACKAGE_NAME = "nextword_bench"
_SUBMODULE_PREFIX = f"{_PACKAGE_NAME}."
_ENTRY_FILE_NAME = "entry.py"
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class SourceCheckout:
    """The files of one revision of a repository."""

    repository_root: Path  # the working tree
    directory: Path  # the revision's files: `repository_root` itself, or an exported commit
    # For each package of the repository with a non-editable install, the directory that holds its source.
    package_sources: Mapping[str, Path] = field(default_factory=dict)

    def map_path(self, path: PathLike) -> Path | None:
        """Return the checkout's version of `path`, or None outside the repository or in an environment."""
        path = expand_user(path).resolve()
        if not path.is_relative_to(self.repository_root) or self.is_installed_file(path):
            return None
        if path.is_relative_to(self.directory) and not self.repository_root.is_relative_to(self.directory):
            return None
        return self.directory / path.relative_to(self.repository_root)

    def is_installed_file(self, path: Path) -> bool:
        """Return whether the absolute `path` is in a Python environment that is not the repository itself."""
        is_in_repository = path.is_relative_to(self.repository_root)
        parts = path.relative_to(self.repository_root).parts if is_in_repository else ()
        return not _INSTALL_DIRECTORIES.isdisjoint(parts) or any(
            path.is_relative_to(prefix) and not self.repository_root.is_relative_to(prefix)
            for prefix in (sys.prefix, sys.base_prefix)
        )

    def list_module_files(self, module_names: Iterable[str]) -> list[str]:
        """Return the sorted relative paths of the imported modules `module_names` that are in the checkout.

        Of this package's own modules, only the entry module is listed.
        """
        relative_paths = set()
        prefix = os.path.normcase(self.directory)  # pathlib takes 0.1 s for the libraries' modules
        for name in list(module_names):
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if (
                isinstance(file, str)
                and os.path.normcase(file).startswith(prefix)
                and Path(file).is_relative_to(self.directory)
            ):
                relative_paths.add(Path(file).relative_to(self.directory))
        return select_measured_files(
            path.as_posix() for path in relative_paths if self.map_path(self.repository_root / path)
        )


def select_measured_files(relative_paths: Iterable[str]) -> list[str]:
    """Return the sorted `relative_paths`, without this package's modules other than the entry module."""
    return sorted(
        path
        for path in relative_paths
        if _PACKAGE_NAME not in Path(path).parts or Path(path).name == _ENTRY_FILE_NAME
    )


class CheckoutFinder:
    """A `sys.meta_path` finder that imports the repository's modules from one checkout.

    If the repository contains this package, the checkout's copy is loaded in addition to the measuring one.
    """

    def __init__(self, checkout: SourceCheckout) -> None:
        self._checkout = checkout
        self._contains_package = checkout.map_path(__file__) is not None
        self._inactive_modules: dict[str, ModuleType] = {}  # the copy that is not in `sys.modules` now

    @contextmanager
    def redirect_imports(self) -> Iterator[None]:
        """Import from the checkout in this block.

        Measuring code that runs in it must have resolved its lazy imports, or it would get the checkout's
        modules. The checkout's lazy imports stay lazy, whatever filter the measuring code has installed.
        """
        lazy_imports_filter = sys.get_lazy_imports_filter()
        sys.set_lazy_imports_filter(None)
        self._swap_package_modules()
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._swap_package_modules()
            sys.set_lazy_imports_filter(lazy_imports_filter)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Locate `name` through the other finders, such as an editable install's, then in the checkout."""
        checkout = self._checkout
        if source := checkout.package_sources.get(name):
            return _find_in_directories(name, [checkout.directory / source], is_required=True)
        if checkout.directory == checkout.repository_root:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None:  # the working tree may have deleted the module
            return _find_in_directories(name, self._map_paths(path or sys.path), is_required=False)
        locations = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
        directories = [location.parent for location in self._map_paths(locations)]
        return _find_in_directories(name, directories, is_required=True) if directories else spec

    def _map_paths(self, paths: Iterable[str]) -> list[Path]:
        return list(filter(None, map(self._checkout.map_path, paths)))

    def _swap_package_modules(self) -> None:
        if self._contains_package:
            names = [
                name for name in sys.modules if name.startswith(_SUBMODULE_PREFIX) or name == _PACKAGE_NAME
            ]
            removed_modules = {name: sys.modules.pop(name) for name in names}
            sys.modules.update(self._inactive_modules)
            self._inactive_modules = removed_modules


@contextmanager
def redirect_reads(checkout: SourceCheckout, model: str) -> Iterator[None]:
    """In this block, make a read of a working-tree file open the version in `checkout`, if there is one.

    Files in the directory `model` are exempt, since all of a model comes from the same checkout.
    Both sides of a guard install the wrapper, so that they have the same overhead.
    """
    original_open, model_path = builtins.open, expand_user(model).resolve()

    def open_in_checkout(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        if isinstance(file, str | os.PathLike) and set(mode).isdisjoint("wax+"):
            path = expand_user(os.fsdecode(file)).resolve()
            mapped_path = None if path.is_relative_to(model_path) else checkout.map_path(path)
            if mapped_path is not None and mapped_path.is_file() and mapped_path != path:
                file = mapped_path
        return original_open(file, mode, *arguments, **keywords)

    builtins.open = io.open = open_in_checkout
    try:
        yield
    finally:
        builtins.open = io.open = original_open


def _find_in_directories(name: str, directories: Sequence[Path], is_required: bool) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, list(map(str, directories)))
    if is_required and not spec:
        raise ModuleNotFoundError(f"the base has no module named {name!r}", name=name)
    return spec
