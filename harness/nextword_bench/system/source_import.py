"""Imports of the user's code, which is named as `FILE.py:NAME` or `module:NAME`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from nextword_bench.errors import DecoderNotFoundError, UsageError, make_unknown_name_error
from nextword_bench.system.paths import expand_user

_PACKAGE_NAME = __name__.partition(".")[0]
_local_module_names: set[str] = set()  # imported in the latest `isolate_local_imports` block


def import_source(name: str, kind: str) -> ModuleType:
    """Import the file or module of `name`. Errors call the file a `kind`, such as "decoder"."""
    source = name.rpartition(":")[0]
    return _import_file(source, kind) if source.endswith(".py") else _import_module(source)


def get_callable(name: str, module: ModuleType) -> Callable[..., Any]:
    """Return the function or class that `name` refers to in `module`."""
    source, _, attribute = name.rpartition(":")
    target: Callable[..., Any] | None = getattr(module, attribute, None)
    if target is None or not callable(target):
        candidates = [key for key, value in vars(module).items() if callable(value) and key[:1] != "_"]
        kind = f"function or class in {source}:"
        raise DecoderNotFoundError(
            str(make_unknown_name_error(kind, attribute, candidates or ["none so far"]))
        )
    return target


@contextmanager
def isolate_local_imports(name: str) -> Iterator[list[Path]]:
    """Yield a list that receives the files which the block imports from the directory of `FILE.py:NAME`.

    The modules of the previous block are unloaded first. Two directories may each have a `model.py`, and a
    file may have been edited since.
    """
    for module_name in _local_module_names:
        sys.modules.pop(module_name, None)
    _local_module_names.clear()
    path = expand_user(name.rpartition(":")[0]).resolve()
    directories = [path.parent, *(package.parent for package in _list_packages(path)[-1:])]
    previous_names = set(sys.modules)
    paths: list[Path] = []
    importlib.invalidate_caches()
    try:
        yield paths
    finally:
        imported_paths = {path}
        for module_name in sys.modules.keys() - previous_names:
            if module_path := _find_local_file(module_name, directories):
                _local_module_names.add(module_name)
                imported_paths.add(module_path)
        paths += sorted(imported_paths)


def _find_local_file(module_name: str, directories: Sequence[Path]) -> Path | None:
    """Return the file of an imported module if one of `directories` has its top-level module or package."""
    top_name = module_name.partition(".")[0]
    file_name = getattr(sys.modules[module_name], "__dict__", {}).get("__file__")
    if not isinstance(file_name, str) or top_name == _PACKAGE_NAME:
        return None
    path = Path(file_name)
    is_local = any(
        path == directory / f"{top_name}.py" or path.is_relative_to(directory / top_name)
        for directory in directories
    )
    return path if is_local and path.suffix == ".py" and "site-packages" not in path.parts else None


def _list_packages(path: Path) -> list[Path]:
    """Return the directories of the packages that contain the file `path`, the innermost first."""
    return list(takewhile(lambda directory: (directory / "__init__.py").is_file(), path.parents))


def _import_file(source: str, kind: str) -> ModuleType:
    path = expand_user(source).resolve()
    if not path.is_file():
        raise DecoderNotFoundError(f"{kind} file {source} does not exist; check the path")
    package_module = _import_package_module(path)
    if package_module:
        return package_module
    sys.path.insert(0, str(path.parent))  # so that it can import its sibling modules
    name = path.stem
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name = f"_{kind}_{name}"  # a file called tokenize.py must not replace the library's module
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # The source is compiled directly: cached bytecode can miss an edit made within one second, and would
    # add files to the user's directory.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _import_package_module(path: Path) -> ModuleType | None:
    """Import the file at `path` by its qualified name, so that its relative imports work.

    Return None if the file is not in a package, or cannot be imported by that name.
    """
    packages = _list_packages(path)
    if not packages:
        return None
    root_package = packages[-1]
    name_parts = path.relative_to(root_package.parent).with_suffix("").parts
    loaded_package = sys.modules.get(root_package.name)
    if loaded_package and str(root_package) not in getattr(loaded_package, "__path__", ()):
        return None  # another module has that name
    if any("." in part for part in name_parts):
        return None
    sys.path.insert(0, str(root_package.parent))
    sys.path.append(str(path.parent))  # last, or a types.py there would shadow the standard library's
    return importlib.import_module(".".join(name_parts).removesuffix(".__init__"))


def _import_module(source: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    if not all(map(str.isidentifier, source.split("."))):
        raise UsageError(f"{source!r} is neither a .py file nor a module; give FILE.py:NAME or module:NAME")
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}."):
            raise DecoderNotFoundError(f"no module {source!r}; install it, or give FILE.py:NAME") from None
        raise
