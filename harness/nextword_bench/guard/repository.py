"""Read-only access to the user's git repository: base selection, and the export of a commit."""

import filecmp
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Self

from nextword_bench.errors import UsageError
from nextword_bench.system.git import run_git

_DEFAULT_BRANCHES = ("origin/HEAD", "origin/main", "origin/master", "main", "master")
_UNSHALLOW_ADVICE = "run `git fetch --unshallow`, or set `fetch-depth: 0` on actions/checkout"
_FULL_CHECKOUT_OPTIONS = ("-c", "core.sparseCheckout=false")
_UNSPLIT_INDEX_OPTIONS = ("-c", "core.splitIndex=false")  # or a temporary index would add a file to .git
_LFS_FILTER_OPTIONS = ("-c", "filter.lfs.process=git-lfs filter-process", "-c", "filter.lfs.required=true")
_LFS_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/"
_MAX_PATH_ARGUMENTS = 100  # of one command


@dataclass(frozen=True)
class Repository:
    """A git repository. No method changes its working tree, its index or its refs."""

    root: Path
    environment: Mapping[str, str] = field(default_factory=dict)  # added to that of every git command

    @classmethod
    def from_working_directory(cls) -> Self:
        """Return the repository that contains the current directory, or raise `UsageError`."""
        result = cls(Path.cwd())._run_git("rev-parse", "--show-toplevel")
        if result.returncode:
            error_lines = result.stderr.strip().splitlines()
            advice = "run guard inside your repository, or use `compare` on saved runs"
            if "safe.directory" in result.stderr:  # as in a container, where another user owns the checkout
                advice = f"if you trust it, run `{error_lines[-1].strip()}`"
            raise UsageError(f"{error_lines[0].removeprefix('fatal: ')}; {advice}")
        return cls(Path(result.stdout.removesuffix("\n")).resolve())

    def resolve_commit(self, ref: str) -> str:
        """Return the hash of the commit that `ref` names, or raise `UsageError`."""
        commit = self._find_commit(ref)
        if commit:
            return commit
        if self._is_shallow():
            raise UsageError(f"this shallow clone lacks {ref!r}; {_UNSHALLOW_ADVICE}, and fetch its branch")
        if self._find_commit(f"origin/{ref}"):
            advice = f"did you mean 'origin/{ref}'?"
        else:
            advice = "check the name, or fetch it"
        raise UsageError(f"git cannot resolve {ref!r} to a commit; {advice}")

    def find_default_base(self) -> tuple[str, str]:
        """Return the description and the hash of the default base.

        That is the merge base with the default branch, or the parent commit if HEAD is on that branch.
        """
        head = self.resolve_commit("HEAD")
        default_branch = self._find_default_branch()
        if default_branch:
            merge_base = self.read_output("merge-base", "HEAD", default_branch)
            current_branch = self.read_output("branch", "--show-current")
            is_detached_on_default = not current_branch and merge_base == head
            if current_branch == default_branch.removeprefix("origin/") or is_detached_on_default:
                if not self._find_commit("HEAD~1") and not self._is_shallow():
                    raise UsageError("HEAD is the first commit; name a base, such as --against HEAD")
                return "HEAD~1", self.resolve_commit("HEAD~1")
            if merge_base:
                return f"the merge base with {default_branch}", merge_base
        if self._is_shallow():
            raise UsageError(
                f"this shallow clone lacks the merge base with the default branch; {_UNSHALLOW_ADVICE}"
            )
        raise UsageError("there is no merge base with a branch main or master; name a base with --against")

    def export_commit(self, commit: str, directory: Path) -> None:
        """Write `commit` with its submodules to `directory`, and add the working tree's generated modules."""
        self._check_out_files(commit, directory)
        ignored_paths = self._read_entries(
            "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"
        )
        for path in ignored_paths:
            source, target = self.root / path, directory / path
            if path.endswith(".py") and source.is_file() and target.parent.is_dir() and not target.exists():
                shutil.copyfile(source, target)  # such as the _version.py of setuptools-scm

    def list_tracked_files(self) -> list[str]:
        return self._read_entries("ls-files", "--recurse-submodules")

    def list_changed_files(self, commit: str, other_commit: str | None = None) -> list[str]:
        """Return the tracked files that differ between `commit` and `other_commit` or the working tree."""
        options = ("--name-only", "--no-renames", "--ignore-submodules=none")
        if other_commit:
            return self._read_entries("diff", *options, commit, other_commit, "--")
        # `git diff` rewrites the index if a file has only a new timestamp, even under --no-optional-locks.
        index_file = self.root / self.read_output("rev-parse", "--git-path", "index")
        with tempfile.TemporaryDirectory() as directory:
            index_copy = str(Path(directory, "index"))
            with suppress(FileNotFoundError):  # no file has been added or checked out
                shutil.copy2(index_file, index_copy)  # git compares the index's timestamp with the files'
            return self._read_entries("diff", *options, commit, "--", GIT_INDEX_FILE=index_copy)

    def list_differing_files(self, commit: str, export_directory: Path) -> list[str]:
        """Return the changed and the untracked files. `export_directory` holds the export of `commit`."""
        untracked_files = self._read_entries(
            "ls-files", "--others", "--exclude-standard", "--exclude=__pycache__"
        )
        # `git diff` does not read a file that is marked assume-unchanged or skip-worktree.
        marked_files = [entry[2:] for entry in self._read_entries("ls-files", "-v") if entry[0] != "H"]
        _, modified_files, absent_files = filecmp.cmpfiles(
            self.root, export_directory, marked_files, shallow=False
        )
        return [*self.list_changed_files(commit), *untracked_files, *modified_files, *absent_files]

    def read_commit_messages(self, base_commit: str, new_commit: str) -> list[tuple[str, str]]:
        """Return the hash and the message of the commits of `new_commit` that `base_commit` lacks."""
        revisions = ("--end-of-options", f"{base_commit}..{new_commit}", "--")
        entries = self._read_entries("log", "--no-show-signature", "--format=%H %B", *revisions)
        return [(commit, message) for commit, _, message in (entry.partition(" ") for entry in entries)]

    def _check_out_files(self, commit: str, directory: Path) -> None:
        """Check out `commit` through a temporary index. `git archive` would omit export-ignore files."""
        directory.mkdir(exist_ok=True)
        checkout_command = ("checkout-index", "--force", f"--prefix={directory.as_posix()}/")
        with tempfile.TemporaryDirectory() as index_directory:
            index_file = str(Path(index_directory, "index"))

            def run_step(*command: str, **variables: str) -> None:
                arguments = (*_FULL_CHECKOUT_OPTIONS, *command)
                result = self._run_git(*arguments, GIT_INDEX_FILE=index_file, **variables)
                if result.returncode:
                    cause = " ".join(result.stderr.split())
                    raise UsageError(f"git cannot check out {commit[:12]} of {self.root.name}: {cause}")

            run_step("read-tree", commit)
            run_step(*checkout_command, "--all")
            for files in batched(self._list_skipped_lfs_files(directory), _MAX_PATH_ARGUMENTS, strict=False):
                run_step(*_LFS_FILTER_OPTIONS, *checkout_command, "--", *files, GIT_LFS_SKIP_SMUDGE="0")
        self._check_out_submodules(commit, directory)

    def _list_skipped_lfs_files(self, directory: Path) -> list[str]:
        """Return the Git LFS files that are pointers in `directory`, but not in the working tree.

        That is the case after `git lfs pull`, in a clone that is configured to download nothing by itself.
        """
        return [
            file
            for file in self._read_entries("ls-files", "--", ":(attr:filter=lfs)")
            if _is_lfs_pointer(directory / file)
            and (self.root / file).is_file()
            and not _is_lfs_pointer(self.root / file)
        ]

    def _check_out_submodules(self, commit: str, directory: Path) -> None:
        """Check out the initialized submodules that have the commit which `commit` pins."""
        for entry in self._read_entries("ls-tree", "-r", commit):
            metadata, _, path = entry.partition("\t")
            _, object_type, pinned_commit = metadata.split()
            submodule_root = self.root / path
            if object_type != "commit" or not (submodule_root / ".git").exists():
                continue
            # In a git hook, the inherited variables point to the outer repository.
            environment = {"GIT_DIR": str(submodule_root / ".git"), "GIT_WORK_TREE": str(submodule_root)}
            submodule = Repository(submodule_root, environment)
            if submodule._find_commit(pinned_commit):
                submodule._check_out_files(pinned_commit, directory / path)

    def _find_default_branch(self) -> str | None:
        branch = next(filter(self._find_commit, _DEFAULT_BRANCHES), None)
        return self.read_output("rev-parse", "--abbrev-ref", branch) if branch == "origin/HEAD" else branch

    def _find_commit(self, ref: str) -> str | None:
        result = self._run_git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
        return None if result.returncode else result.stdout.strip()

    def _is_shallow(self) -> bool:
        return self.read_output("rev-parse", "--is-shallow-repository") == "true"

    def read_output(self, *arguments: str) -> str:
        """Return the standard output of the git command `arguments`, which must only read."""
        return self._run_git(*arguments).stdout.strip()

    def _read_entries(self, command: str, *arguments: str, **variables: str) -> list[str]:
        """Return the NUL-terminated entries that `command` prints under `-z`."""
        return self._run_git(command, "-z", *arguments, **variables).stdout.split("\0")[:-1]

    def _run_git(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        try:
            environment = {**self.environment, **variables}
            return run_git(*_UNSPLIT_INDEX_OPTIONS, *arguments, cwd=self.root, environment=environment)
        except FileNotFoundError:
            raise UsageError("guard needs git; install it, or use `compare` on saved runs") from None


def _is_lfs_pointer(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX
