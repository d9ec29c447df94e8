"""Intended regressions, which `--accept` or the commit trailer `Accept-Regression` declares."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from nextword_bench.config.case import Case
from nextword_bench.config.metrics import REGRESSION_RULES
from nextword_bench.config.thresholds import parse_percentage
from nextword_bench.errors import UsageError, make_unknown_name_error
from nextword_bench.guard.repository import Repository
from nextword_bench.results.verdicts import Verdict

_REMOVAL = "missing"
_ANY_SIZE = "any"  # no percentage covers an increase from 0
# Any line counts, not only the last paragraph, because a squash merge concatenates the commits' messages.
_TRAILER_PATTERN = re.compile(r"^Accept-Regression:(.*)$", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Acceptance:
    """One `CASE_GLOB:METRIC=SIZE` or `CASE_GLOB:missing`."""

    source: str  # the flag or the commit, with the text
    case_glob: str
    metric_glob: str | None  # None for a removed case
    max_degradation: float = math.inf  # as a fraction of the base's value

    @classmethod
    def parse(cls, text: str, origin: str) -> Self:
        """Parse `text`, or raise `UsageError`. `origin` names the flag or the commit that it is from."""
        source = f"{origin} {text!r}"
        case_glob, _, rule = (part.strip() for part in text.rpartition(":"))
        metric_glob, separator, size = (part.strip() for part in rule.partition("="))
        if not case_glob or not (separator or rule == _REMOVAL):
            raise UsageError(f"{source}: write CASE_GLOB:METRIC=10% or CASE_GLOB:{_REMOVAL}")
        if rule == _REMOVAL:
            return cls(source, case_glob, None)
        if not any(fnmatchcase(metric, metric_glob) for metric in REGRESSION_RULES):
            raise UsageError(f"{source}: {make_unknown_name_error('metric', metric_glob, REGRESSION_RULES)}")
        max_degradation = math.inf if size == _ANY_SIZE else parse_percentage(f"{source}: the size", size)
        return cls(source, case_glob, metric_glob, max_degradation)

    def matches(self, verdict: Verdict, case_names: Iterable[str]) -> bool:
        """Return whether this refers to `verdict`, whatever its size. `case_names` identify its case."""
        if not any(name == self.case_glob or fnmatchcase(name, self.case_glob) for name in case_names):
            return False
        if self.metric_glob is None:
            return verdict.is_removed
        is_regression = verdict.verdict == "regressed" and verdict.metric in REGRESSION_RULES
        return is_regression and fnmatchcase(verdict.metric, self.metric_glob)


def parse_acceptances(texts: str | Iterable[str]) -> list[Acceptance]:
    """Parse the values of `--accept`, or a single one."""
    return [Acceptance.parse(text, "--accept") for text in ([texts] if isinstance(texts, str) else texts)]


def read_commit_acceptances(
    repository: Repository, base_commit: str, new_commit: str = "HEAD"
) -> tuple[list[Acceptance], list[str]]:
    """Return the trailers of the commits after `base_commit`, and a note for every invalid one.

    An invalid trailer is no error, because a published commit cannot be corrected.
    """
    acceptances, notes = [], []
    for commit, message in repository.read_commit_messages(base_commit, new_commit):
        for text in _TRAILER_PATTERN.findall(message):
            try:
                acceptances.append(Acceptance.parse(text.strip().strip("'\""), f"commit {commit[:10]}'s"))
            except UsageError as error:
                notes.append(f"ignored: {error}")
    return acceptances, notes


def apply_acceptances(
    verdicts: Iterable[Verdict], acceptances: Sequence[Acceptance], cases: Iterable[Case]
) -> list[str]:
    """Change the `verdicts` that `acceptances` cover to `accepted`, and return a note on every unused one.

    A glob matches a case's id, or the name or the decoder that `cases` give it.
    """
    names_by_id = {case.id: [case.decoder, case.name or case.decoder] for case in cases}
    used_acceptances: set[Acceptance] = set()
    for verdict in verdicts:
        case_names = [verdict.case, *names_by_id.get(verdict.case, [])]
        matches = [acceptance for acceptance in acceptances if acceptance.matches(verdict, case_names)]
        if not matches:
            continue
        used_acceptances.update(matches)
        largest = max(matches, key=lambda acceptance: acceptance.max_degradation)
        degradation = math.inf if verdict.ratio is None else round(abs(verdict.ratio - 1), 9)
        if degradation <= largest.max_degradation:
            verdict.verdict, note = "accepted", f"accepted by {largest.source}"
        else:
            note = f"that exceeds {largest.source}"
        verdict.note = "; ".join(filter(None, [verdict.note, note]))
    return [
        f"{acceptance.source} matches no regression"
        for acceptance in acceptances
        if acceptance not in used_acceptances
    ]
