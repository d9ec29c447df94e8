"""Resolution of GOOD..BAD to a sequence of commits, each a parent of the next."""

from datetime import datetime

from nextword_bench.errors import UsageError
from nextword_bench.guard.history.schema import Commit, abbreviate_hash
from nextword_bench.guard.repository import Repository

_LIST_OPTIONS = ("rev-list", "--no-commit-header", "--format=%H%x00%P%x00%cI%x00%s")


def list_commits(repository: Repository, revision_range: str) -> list[Commit]:
    """Return the commits from GOOD to BAD, both included, or raise `UsageError`. BAD defaults to HEAD.

    At a merge, the sequence follows the first parent that descends from GOOD.
    """
    good_ref, separator, bad_ref = revision_range.partition("..")
    if not good_ref or not separator or bad_ref.startswith("."):
        raise UsageError(f"{revision_range!r} is not a range; write GOOD..BAD, such as v1.0..HEAD")
    bad_ref = bad_ref or "HEAD"
    good, bad = repository.resolve_commit(good_ref), repository.resolve_commit(bad_ref)
    if good == bad:
        raise UsageError(f"{good_ref} and {bad_ref} are the same commit; name an earlier one as GOOD")

    lines = [
        repository.read_output(*_LIST_OPTIONS, "--max-count=1", good, "--"),
        *repository.read_output(*_LIST_OPTIONS, "--ancestry-path", f"{good}..{bad}", "--").split("\n"),
    ]
    commits: dict[str, Commit] = {}
    parents: dict[str, list[str]] = {}
    for line in filter(None, lines):
        commit_hash, parent_hashes, date, subject = line.split("\0")
        subject = subject.encode(errors="replace").decode()  # JSON cannot store undecodable bytes
        commits[commit_hash] = Commit(hash=commit_hash, subject=subject, date=datetime.fromisoformat(date))
        parents[commit_hash] = parent_hashes.split()
    if bad not in commits:
        raise _make_ancestry_error(repository, good_ref, bad_ref)

    sequence = [commits[bad]]
    while sequence[-1].hash != good:
        commit = sequence[-1]
        parent = next(parent for parent in parents[commit.hash] if parent in commits)
        other_parents = [other for other in parents[commit.hash] if other != parent]
        merge_base = other_parents and repository.read_output("merge-base", parent, other_parents[0])
        if merge_base and merge_base != other_parents[0]:
            commit.merged_range = f"{abbreviate_hash(merge_base)}..{abbreviate_hash(other_parents[0])}"
        sequence.append(commits[parent])
    return sequence[::-1]


def _make_ancestry_error(repository: Repository, good_ref: str, bad_ref: str) -> UsageError:
    good, bad = repository.resolve_commit(good_ref), repository.resolve_commit(bad_ref)
    merge_base = repository.read_output("merge-base", good, bad)
    if merge_base == bad:
        advice = f"write the older commit first: {bad_ref}..{good_ref}"
    elif merge_base:
        advice = f"start at their merge base: {abbreviate_hash(merge_base)}..{bad_ref}"
    else:
        advice = "if this clone is shallow, run `git fetch --unshallow`"
    return UsageError(f"{good_ref} is not an ancestor of {bad_ref}; {advice}")
