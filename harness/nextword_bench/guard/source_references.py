"""Static analysis of the modules and files that source code names, whether or not a call reached them."""

import ast
import re
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from pathlib import Path, PurePosixPath

_MODULE_SUFFIXES = (".py", ".pyc", ".so", ".pyd")
_IMPORT_FUNCTIONS = frozenset(
    {"import_module", "__import__", "spec_from_file_location", "run_module", "run_path", "exec"}
)


@dataclass
class SourceReferences:
    """The names in some source files of the checkout at `directory`, and in all that those can import."""

    directory: Path
    import_directories: Collection[PurePosixPath]  # the entries of `sys.path`, relative to `directory`
    module_names: set[str] = field(default_factory=set)
    file_names: set[str] = field(default_factory=set)
    directory_names: set[str] = field(default_factory=set)
    is_complete: bool = True  # false if a source file could not be parsed
    has_computed_imports: bool = False  # if true, the sources may import a module that they do not name

    def add_sources(self, files: Iterable[PurePosixPath], importable_files: Iterable[PurePosixPath]) -> None:
        """Add the names in `files`, and transitively those in the `importable_files` that they name."""
        pending = {file for file in files if file.suffix == ".py"}
        candidates = {
            file: self._list_module_names(file) for file in importable_files if file.suffix == ".py"
        }
        while pending:
            for file in pending:
                candidates.pop(file, None)
                self._add_source(file)
            pending = {file for file, names in candidates.items() if not self.module_names.isdisjoint(names)}

    def can_import(self, file: PurePosixPath, other_module_names: Collection[str] = ()) -> bool:
        """Return whether `file` is a module that these sources or `other_module_names` name."""
        return any(
            name in self.module_names or name in other_module_names for name in self._list_module_names(file)
        )

    def can_open(self, file: PurePosixPath) -> bool:
        """Return whether a string ends in the name of `file` or of its directory."""
        return file.name in self.file_names or not self.directory_names.isdisjoint(file.parts[-2:])

    def _add_source(self, file: PurePosixPath) -> None:
        try:
            source = (self.directory / file).read_bytes()
            imports, strings, has_computed_imports = _parse_source(source, file.parent.parts)
        except FileNotFoundError:  # git tracks it, but it was deleted
            return
        except OSError, SyntaxError, ValueError:
            self.is_complete = False
            return
        self.has_computed_imports |= has_computed_imports
        for name in imports | strings:  # a string may be the argument of `import_module`
            self.module_names.update(accumulate(name.split("."), "{}.{}".format))
        for string in strings:
            self.file_names.add(re.split(r"[/\\]", string)[-1])
            # A directory or a package, to which the code appends a name: "tables/" or "kernels.".
            self.directory_names.add(re.split(r"[./\\]", string.rstrip("./\\"))[-1])

    def _list_module_names(self, file: PurePosixPath) -> list[str]:
        """Return the names by which `file` could be imported. Any non-package directory can be a root."""
        if file.suffix not in _MODULE_SUFFIXES:
            return []
        stem = file.name.partition(".")[0]
        parts = file.parent.parts if stem == "__init__" else (*file.parent.parts, stem)
        roots = [PurePosixPath(*parts[:depth]) for depth in range(len(parts))]
        return [
            ".".join(parts[depth:])
            for depth, root in enumerate(roots)
            if not depth
            or root in self.import_directories
            or not (self.directory / root / "__init__.py").exists()
        ]


@lru_cache(maxsize=4096)  # the cases of a suite share most of their sources
def _parse_source(source: bytes, package: tuple[str, ...]) -> tuple[frozenset[str], frozenset[str], bool]:
    """Return the imported names and the one-line strings of `source`, and whether it computes an import.

    `package` is the path of its directory.
    """
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    imports: set[str] = set()
    strings: set[str] = set()
    has_computed_imports = False
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                imports.update(alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                parent = package[: len(package) + 1 - level] if level else ()
                imports.update(".".join(filter(None, [*parent, module, alias.name])) for alias in aliases)
            case ast.Constant(value=str(string)) if "\n" not in string:
                strings.add(string)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in _IMPORT_FUNCTIONS:
                arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
                has_computed_imports |= not all(isinstance(argument, ast.Constant) for argument in arguments)
    return frozenset(imports), frozenset(strings), has_computed_imports
