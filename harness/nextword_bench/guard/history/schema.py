"""The schema of `history.json`. A commit is referred to by its index in `History.commits`."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from nextword_bench.config.case import Case
from nextword_bench.results.schema import RedactedText, StoredModel, get_timestamp
from nextword_bench.results.verdicts import STATUS_METRIC, Verdict

FORMAT_VERSION = 1
LATENCY_METRIC = "latency_ms"

_SHORT_HASH_LENGTH = 7

# A step is one commit's change, and a creep is spread over several. `unresolved` is not known to be either.
type ChangeKind = Literal["step", "creep", "unresolved"]


class Commit(StoredModel):
    hash: str
    subject: RedactedText
    date: datetime
    merged_range: str = ""  # for a merge, the GOOD..BAD of the branch that it merged

    @property
    def short_hash(self) -> str:
        return abbreviate_hash(self.hash)


class CommitRange(StoredModel):
    """The commits after `base`, up to and including `new`."""

    base: int
    new: int

    @property
    def commit_count(self) -> int:
        return self.new - self.base

    def contains(self, other: CommitRange) -> bool:
        return self.base <= other.base and other.new <= self.new

    def overlaps(self, other: CommitRange) -> bool:
        return self.base < other.new and other.base < self.new


class LatencyEstimate(CommitRange):
    """The result of one short trial. It directs the bisection, and never decides a verdict."""

    ratio: float  # new / base


class CommitComparison(CommitRange, BaseModel):
    """The guard's verdicts on one case at the commit `new`, against the commit `base`."""

    verdicts: list[Verdict]
    failures: dict[int, RedactedText] = {}  # the cause, for either commit at which the case does not work
    suspects: list[int] = []  # the commits of the range that change a file which the case may use
    seconds: float = 0

    def get_verdict(self, metric: str) -> Verdict | None:
        return next((verdict for verdict in self.verdicts if verdict.metric == metric), None)

    def describe_outcome(self) -> str:
        """List the metrics whose verdict is not `ok`, each with its verdict."""
        verdicts = self.list_changed_verdicts() if self.failures else []
        verdicts = verdicts or [verdict for verdict in self.verdicts if verdict.verdict != "ok"]
        return ", ".join(f"{verdict.metric} {verdict.verdict}" for verdict in verdicts) or "ok"

    def list_changed_verdicts(self) -> list[Verdict]:
        """Return the verdicts that state a change. A case that works again has an improved status."""
        if self.base in self.failures and self.new not in self.failures:
            note = f"the case works; before, it did not ({self.failures[self.base]})"
            return [Verdict(case=self.verdicts[0].case, metric=STATUS_METRIC, verdict="improved", note=note)]
        if self.new in self.failures and self.base not in self.failures:
            note = self.failures[self.new]
            return [Verdict(case=self.verdicts[0].case, metric=STATUS_METRIC, verdict="regressed", note=note)]
        return [
            verdict
            for verdict in self.verdicts
            if verdict.verdict in ("regressed", "improved") and not verdict.is_budget
        ]


class Change(CommitRange):
    """A change in one metric that a comparison of `base` and `new` has confirmed."""

    kind: ChangeKind
    suspects: list[int]  # the commits that can have caused it; a step has one
    verdict: Verdict
    is_reverted: bool = False  # a later improvement has undone this regression

    @property
    def is_failure(self) -> bool:
        return self.verdict.verdict == "regressed" and not self.is_reverted


class CaseHistory(StoredModel, BaseModel):
    """The measurements of one case, and the changes that are derived from them."""

    case: str
    thresholds: dict[str, float] = {}  # as fractions, by metric
    comparisons: list[CommitComparison] = []  # the first is that of the whole range
    estimates: list[LatencyEstimate] = []
    changes: list[Change] = []

    @property
    def failures(self) -> dict[int, str]:
        """The cause, for every commit at which the case did not work in some comparison."""
        return {
            index: cause for comparison in self.comparisons for index, cause in comparison.failures.items()
        }

    @property
    def compared_commits(self) -> list[int]:
        return sorted({index for pair in self.comparisons for index in (pair.base, pair.new)})

    @property
    def working_commits(self) -> list[int]:
        failures = self.failures
        return [index for index in self.compared_commits if index not in failures]

    def list_range_failures(self, strict: bool) -> list[Verdict]:
        """Return the verdicts with which a guard of the last commit against the first would fail."""
        return [verdict for verdict in self.comparisons[0].verdicts if verdict.is_failure(strict)]

    def list_undecided(self) -> list[tuple[CommitComparison, Verdict]]:
        return [
            (comparison, verdict)
            for comparison in self.comparisons
            for verdict in comparison.verdicts
            if verdict.verdict == "inconclusive"
        ]


class History(StoredModel, BaseModel):
    """The contents of `history.json`."""

    format: int = FORMAT_VERSION
    finished: datetime = Field(default_factory=get_timestamp)
    command: str = ""
    strict: bool = False
    commits: list[Commit]  # from GOOD to BAD, each a parent of the next
    cases: list[CaseHistory]
    case_settings: dict[str, Case] = {}  # by id; the report derives the labels from them
    load_failures: dict[str, RedactedText] = {}  # the cause, by case that failed before any commit ran
    notes: list[RedactedText] = []
    environment: dict[str, str | int] = {}  # the machine and the library versions

    @property
    def has_comparison(self) -> bool:
        """Whether some case worked at two commits or more."""
        return any(len(case.working_commits) > 1 for case in self.cases)

    @property
    def passed(self) -> bool:
        """Whether something was compared, no regression remains, and the guard passes the whole range."""
        has_failure = any(
            any(change.is_failure for change in case.changes)
            or case.list_range_failures(self.strict)
            or (self.strict and case.list_undecided())
            for case in self.cases
        )
        return self.has_comparison and not has_failure and not self.load_failures


def abbreviate_hash(commit_hash: str) -> str:
    return commit_hash[:_SHORT_HASH_LENGTH]
