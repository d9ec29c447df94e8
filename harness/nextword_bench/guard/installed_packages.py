"""Detection of packages installed from the repository, which both revisions would otherwise share."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import Distribution, distributions
from pathlib import Path, PurePosixPath
from urllib.parse import urlparse
from urllib.request import url2pathname

from nextword_bench.guard.repository import Repository

_HARNESS_DISTRIBUTION = "nextword-bench"
_BUILD_INPUT_SUFFIXES = (
    *(".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cu", ".cuh", ".mm", ".rs", ".pyx", ".pxd"),
    *("CMakeLists.txt", "meson.build", "Cargo.toml", "Cargo.lock", "setup.py"),
)


@dataclass(frozen=True)
class InstalledPackages:
    """The non-editable installs of packages whose source is in the repository."""

    # By top-level module: the directory that contains its source, relative to the repository's root.
    sources: dict[str, Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on the packages that cannot run from their source


def find_installed_packages(repository: Repository) -> InstalledPackages:
    """Locate the source of the pure-Python packages that `pip install .` copied from `repository`."""
    packages = InstalledPackages()
    for distribution in _find_local_distributions(repository.root):
        if _has_compiled_code(distribution):
            packages.notes.append(
                f"{distribution.name} is installed with compiled code, "
                "so both sides ran the same build of it; to compare two builds, use --base-python"
            )
            continue
        tracked_files = [PurePosixPath(file) for file in repository.list_tracked_files()]
        for file in distribution.files or []:
            is_top_level_module = file.suffix == ".py" and file.parts[1:] in ((), ("__init__.py",))
            source_directory = _find_source_directory(file, tracked_files) if is_top_level_module else None
            if source_directory is not None:
                packages.sources[file.parts[0].removesuffix(".py")] = source_directory
    return packages


def find_unbuilt_changes(repository: Repository, commit: str) -> list[str]:
    """Return the files changed since `commit` that both revisions run from one build with compiled code."""
    unbuilt_files: list[str] = []
    for distribution in _find_local_distributions(repository.root, include_editable=True):
        if not _has_compiled_code(distribution):
            continue
        module_suffixes = tuple(
            f"/{file.as_posix()}" for file in distribution.files or [] if file.suffix == ".py"
        )
        unbuilt_files += [
            path
            for path in repository.list_changed_files(commit)
            if is_build_input(path) or f"/{path}".endswith(module_suffixes)
        ]
    return unbuilt_files


def is_build_input(path: str) -> bool:
    """Return whether `path` is the source of compiled code, or configures its build."""
    return path.endswith(_BUILD_INPUT_SUFFIXES)


def _find_source_directory(module_file: PurePosixPath, tracked_files: Sequence[PurePosixPath]) -> Path | None:
    """Return the shallowest directory under which `module_file` is tracked, or None."""
    depth = len(module_file.parts)
    directories = [file.parts[:-depth] for file in tracked_files if file.parts[-depth:] == module_file.parts]
    return Path(*min(directories, key=len)) if directories else None


def _has_compiled_code(distribution: Distribution) -> bool:
    return any(file.name.endswith(tuple(EXTENSION_SUFFIXES)) for file in distribution.files or [])


def _find_local_distributions(root: Path, include_editable: bool = False) -> Iterator[Distribution]:
    """Yield the distributions whose direct_url.json points into `root`.

    This package is excluded, because its installed copy is the measuring code.
    """
    for distribution in distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        url = urlparse(origin.get("url", ""))
        is_local = url.scheme == "file" and Path(url2pathname(url.path)).resolve().is_relative_to(root)
        is_editable = origin.get("dir_info", {}).get("editable")
        if is_local and (include_editable or not is_editable) and distribution.name != _HARNESS_DISTRIBUTION:
            yield distribution
