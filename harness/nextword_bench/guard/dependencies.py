"""The files on which a case depends. A case that depends on no changed file need not be timed.

Three sources are combined: the case's settings, one traced call, and the names in its source code, which
cover the branches that this call did not take. Any doubt counts as a dependency: a later call may compute the
name of a file, so the repository's code depends on every data file but the documentation.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from nextword_bench.benchmark.session import WorkerSession
from nextword_bench.config.case import Case
from nextword_bench.guard.installed_packages import is_build_input
from nextword_bench.guard.revision import RevisionRun
from nextword_bench.guard.source_references import SourceReferences
from nextword_bench.results.schema import CaseRecord
from nextword_bench.system.file_watcher import FileWatcher
from nextword_bench.system.paths import expand_user
from nextword_bench.tasks.loader import create_runner
from nextword_bench.workers.access_log import AccessLog, create_with_access_log, get_access_log
from nextword_bench.workers.source_checkout import SourceCheckout

# These determine the installed libraries, which every case uses.
_ENVIRONMENT_PATTERNS = (
    *("pyproject.toml", "setup.cfg", "*requirements*.txt", "requirements/*", "constraints*.txt"),
    *("*.lock", "pylock*.toml", "environment.y*ml", ".python-version"),
)
_PATH_SETTINGS = ("model", "draft_model", "tokenizer", "decoder", "prompts", "text")
# These count only if the case is seen to use them, or if its source names them.
_DOCUMENTATION_PATTERNS = (
    *("*.md", "*.rst", "doc/**", "docs/**", ".github/**", "**/.gitignore"),
    *("**/README*", "**/CHANGELOG*", "**/LICENSE*", "**/NOTICE*"),
)


@dataclass(frozen=True)
class CaseDependencies:
    """What a case uses of a repository. Paths are relative to its root."""

    paths: set[PurePosixPath]  # a directory stands for everything in it
    doubt: str = ""  # the reason why the case may use any file
    module_files: set[PurePosixPath] = field(default_factory=set)
    module_names: set[str] = field(default_factory=set)  # a new or deleted file may shadow one of these
    references: SourceReferences | None = None
    has_unobserved_reads: bool = False  # by native code, or by the repository's code in a later call

    def find_change(self, changed_files: Iterable[str], harness_files: Collection[str] = ()) -> str:
        """Return why `changed_files` may affect the case, or an empty string if they cannot.

        The `harness_files` among them, such as the suite, are treated like documentation.
        """
        files = list(map(PurePosixPath, changed_files))
        if file := next(filter(self._depends_on, files), None):
            return f"{file} differs"
        for file in files:
            if str(file) not in harness_files and self._may_use_unobserved(file):
                return f"{file} differs, and a later call may use it"
        return self.doubt

    def _may_use_unobserved(self, file: PurePosixPath) -> bool:
        if file.suffix == ".py":
            return self.references is not None and self.references.has_computed_imports
        return self.has_unobserved_reads and not any(map(file.full_match, _DOCUMENTATION_PATTERNS))

    def _depends_on(self, file: PurePosixPath) -> bool:
        if is_build_input(file.name) or any(map(file.match, _ENVIRONMENT_PATTERNS)):
            return True
        if not self.paths.isdisjoint([file, *file.parents]):
            return True
        if any(file in path.parents for path in self.paths):  # a submodule, or a link to a directory
            return True
        references = self.references
        return references is not None and (
            references.can_import(file, self.module_names) or references.can_open(file)
        )


def list_declared_dependencies(case: Case, checkout: SourceCheckout) -> CaseDependencies:
    """Return the files and directories that the settings of `case` name. This starts no worker."""
    values = [getattr(case, setting) for setting in _PATH_SETTINGS]
    values += case.decoder_parameters.values()
    names = [value for value in values if isinstance(value, str)]
    names += [name.rpartition(":")[0] for name in names]  # FILE.py:NAME
    return CaseDependencies(set(_select_checkout_paths(filter(None, names), checkout)))


def trace_dependencies(
    run: RevisionRun, source_files: Iterable[str], watched_files: Collection[str]
) -> CaseDependencies:
    """Load the case of `run` and make one call, in an untimed worker, and return what it depends on.

    `source_files` are the repository's files. Reads by native code are detected only for `watched_files`.
    """
    checkout = run.revision.checkout
    paths = list_declared_dependencies(run.record.case, checkout).paths
    roots = {checkout.directory, checkout.repository_root}
    with FileWatcher(root / file for root in roots for file in watched_files) as watcher:
        log = _trace_call(run)
    if log is None:
        return CaseDependencies(paths, doubt="its first call failed")
    if log.uses_other_process:
        return CaseDependencies(paths, doubt="it uses a child process or a server")

    module_files = set(_select_checkout_paths(log.module_files, checkout))
    accessed_paths = [*log.opened_files, *log.listed_directories, *map(str, watcher.opened_paths)]
    paths |= {*module_files, *_select_checkout_paths(accessed_paths, checkout)}
    import_directories = set(_select_checkout_paths(log.import_directories, checkout))
    references = SourceReferences(checkout.directory, import_directories)
    references.add_sources(paths, map(PurePosixPath, source_files))
    return CaseDependencies(
        paths,
        doubt="" if references.is_complete else "one of its source files cannot be parsed",
        module_files=module_files,
        module_names=log.module_names,
        references=references,
        has_unobserved_reads=bool(module_files) or not watcher.is_complete,
    )


def _trace_call(run: RevisionRun) -> AccessLog | None:
    """Return what a fresh worker uses up to the end of its first call, or None if it fails."""
    case = run.record.case
    factory = partial(create_with_access_log, partial(create_runner, case, run.revision.checkout))
    record = CaseRecord(id=run.record.id, case=case)  # its own, so that a failure changes no verdict
    session = WorkerSession(run.revision.pool, factory, record, run.timeout, run.workload.memory_input)
    with session, session.record_failure():
        session.start()
        log = session.runner.run_in_checkout(get_access_log)
        log.uses_other_process |= session.runner.has_child_processes()
        return log
    return None


def _select_checkout_paths(names: Iterable[str], checkout: SourceCheckout) -> Iterator[PurePosixPath]:
    """Yield the relative paths of the `names` in the checkout or the working tree, and of their targets."""
    for name in names:
        path = expand_user(name).absolute()
        if not checkout.is_installed_file(path):
            yield from filter(None, (_make_relative(variant, checkout) for variant in {path, path.resolve()}))


def _make_relative(path: Path, checkout: SourceCheckout) -> PurePosixPath | None:
    for root in (checkout.directory, checkout.repository_root):
        if path.is_relative_to(root):
            return PurePosixPath(path.relative_to(root).as_posix())
    return None
