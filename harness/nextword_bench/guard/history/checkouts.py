"""The files of the commits of a range, which are exported on demand."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from nextword_bench.guard.history.schema import Commit
from nextword_bench.guard.repository import Repository
from nextword_bench.workers.source_checkout import SourceCheckout

_MAX_EXPORTED_COMMITS = 4  # a tree may contain a model; a comparison needs two


class CommitCheckouts:
    """Exports `commits` into `directory`, and keeps the most recently used ones."""

    def __init__(
        self, repository: Repository, commits: Sequence[Commit], working_tree: SourceCheckout, directory: Path
    ) -> None:
        self.repository = repository
        self.commits = commits
        self.working_tree = working_tree
        # By commit, except the first: the files in which it differs from the previous one.
        self.changed_files = {
            index: repository.list_changed_files(parent.hash, commit.hash)
            for index, (parent, commit) in enumerate(pairwise(commits), start=1)
        }
        self._directory = directory
        self._checkouts: dict[int, SourceCheckout] = {}  # the least recently used first

    def export_commit(self, index: int) -> SourceCheckout:
        """Return the checkout of the commit `index`. This may delete one that was returned long before."""
        checkout = self._checkouts.pop(index, None)
        if checkout is None:
            if len(self._checkouts) == _MAX_EXPORTED_COMMITS:
                shutil.rmtree(self._checkouts.pop(next(iter(self._checkouts))).directory, ignore_errors=True)
            checkout = replace(self.working_tree, directory=self._directory / self.commits[index].hash)
            self.repository.export_commit(self.commits[index].hash, checkout.directory)
        self._checkouts[index] = checkout
        return checkout
