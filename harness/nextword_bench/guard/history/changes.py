"""Derivation of steps and creeps from the comparisons of a case. This module measures nothing."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from nextword_bench.config.metrics import REGRESSION_RULES
from nextword_bench.guard.history.levels import compute_levels
from nextword_bench.guard.history.schema import CaseHistory, Change, CommitRange
from nextword_bench.results.verdicts import STATUS_METRIC, Verdict

# A part of a range that has this fraction of the range's change is taken to be its source.
DOMINANT_FRACTION = 0.75


def find_changes(history: CaseHistory) -> list[Change]:
    """Return the changes of all metrics, in the order of the commits."""
    changes = []
    for metric in list_changed_metrics(history):
        metric_changes = find_localized_changes(history, metric)
        metric_changes += _find_spread_changes(history, metric, metric_changes)
        for change in metric_changes:
            change.is_reverted = _is_reverted(history, change, metric_changes)
        changes += metric_changes
    return sorted(changes, key=lambda change: (change.suspects[-1], change.suspects[0]))


def list_changed_metrics(history: CaseHistory) -> list[str]:
    verdicts = (verdict for pair in history.comparisons for verdict in pair.list_changed_verdicts())
    return list(dict.fromkeys(verdict.metric for verdict in verdicts))


def find_localized_changes(history: CaseHistory, metric: str) -> list[Change]:
    """Return the changes that cannot be narrowed, in order: steps, and changes across failing commits."""
    failures, working_commits = history.failures, history.working_commits
    changes = []
    for change in _list_confirmed_changes(history, metric):
        interior = range(change.base + 1, change.new)
        if len(change.suspects) == 1:
            change.kind = "step"
            changes.append(change)
        elif (
            metric != STATUS_METRIC
            and any(index in failures for index in interior)
            and not any(index in working_commits for index in interior)
        ):
            changes.append(change)
    changes.sort(key=lambda change: change.commit_count)
    return _select_disjoint([*changes, *_infer_steps(history, metric)])


def is_within_interval(ratio: float, verdict: Verdict) -> bool:
    return verdict.low is not None and verdict.high is not None and verdict.low <= ratio <= verdict.high


def compute_change_size(verdict: Verdict) -> float:
    """Return the signed size of a change: its log-ratio, or its difference if it has no ratio."""
    if verdict.ratio:
        return math.log(verdict.ratio)
    return (verdict.new or 0) - (verdict.base or 0)


def _list_confirmed_changes(history: CaseHistory, metric: str) -> list[Change]:
    return [
        Change(
            base=pair.base,
            new=pair.new,
            kind="unresolved",
            suspects=pair.suspects,
            verdict=verdict.model_copy(),
        )
        for pair in history.comparisons
        for verdict in pair.list_changed_verdicts()
        if verdict.metric == metric and pair.suspects
    ]


def _infer_steps(history: CaseHistory, metric: str) -> Iterator[Change]:
    """Yield the steps of another metric at which `metric` is undecided, but matches a confirmed change.

    Its estimate must exceed the threshold, and its interval must cover the change of an enclosing range.
    """
    confirmed_changes = _list_confirmed_changes(history, metric)
    for pair in history.comparisons:
        verdict = pair.get_verdict(metric)
        is_step = len(pair.suspects) == 1 and pair.list_changed_verdicts()
        if not (is_step and verdict and verdict.verdict == "inconclusive" and verdict.ratio):
            continue
        for outer in confirmed_changes:
            signed_size = compute_change_size(verdict) * (1 if outer.verdict.verdict == "regressed" else -1)
            if (
                outer.contains(pair)
                and is_within_interval(outer.verdict.ratio or 1, verdict)
                and signed_size > math.log1p(history.thresholds[metric])
            ):
                note = "confirmed over an enclosing range"
                inferred = verdict.model_copy(update={"verdict": outer.verdict.verdict, "note": note})
                yield Change(
                    base=pair.base, new=pair.new, kind="step", suspects=pair.suspects, verdict=inferred
                )


def _find_spread_changes(history: CaseHistory, metric: str, localized: Sequence[Change]) -> Iterator[Change]:
    """Yield the confirmed changes over ranges that contain none of the `localized` ones."""
    candidates = [
        change
        for change in _list_confirmed_changes(history, metric)
        if not any(map(change.overlaps, localized))
    ]
    for outer in _select_disjoint(sorted(candidates, key=lambda change: -change.commit_count)):
        # A narrower range replaces it if the remainder is small, both in proportion and for the threshold.
        size = abs(compute_change_size(outer.verdict))
        min_size = max(DOMINANT_FRACTION * size, size - history.thresholds.get(metric, 0) / 2)
        sources = [
            inner
            for inner in candidates
            if outer.contains(inner)
            and inner.verdict.verdict == outer.verdict.verdict
            and abs(compute_change_size(inner.verdict)) >= min_size
        ]
        change = min(sources, key=lambda source: source.commit_count)
        if _is_gradual(history, metric, change):
            change.kind = "creep"
        yield change


def _is_gradual(history: CaseHistory, metric: str, commits: CommitRange) -> bool:
    """Return whether no two successive measured commits of `commits` account for most of its change."""
    levels = [
        level
        for index, level in compute_levels(history, metric).items()
        if commits.base <= index <= commits.new
    ]
    if len(levels) < 3 or levels[0] == levels[-1]:
        return False
    total = levels[-1] - levels[0]
    return all((later - earlier) / total < DOMINANT_FRACTION for earlier, later in pairwise(levels))


def _is_reverted(history: CaseHistory, change: Change, metric_changes: Sequence[Change]) -> bool:
    """Return whether a later improvement brought the metric to within its threshold of the earlier level."""
    improvements = [
        other for other in metric_changes if other.base >= change.new and other.verdict.verdict == "improved"
    ]
    if change.verdict.verdict != "regressed" or not improvements:
        return False
    metric = change.verdict.metric
    if metric == STATUS_METRIC:
        return True
    levels = compute_levels(history, metric)
    if change.base not in levels:
        return False
    before, rule = levels[change.base], REGRESSION_RULES[metric]
    tolerance = max(history.thresholds[metric] * abs(before), rule.noise_floor)
    sign = -1 if rule.higher_is_better else 1
    return any(sign * (levels.get(other.new, math.nan) - before) <= tolerance for other in improvements)


def _select_disjoint(changes: Sequence[Change]) -> list[Change]:
    """Return, sorted by commit, each of `changes` that overlaps no earlier selected one."""
    selected: list[Change] = []
    for change in changes:
        if not any(map(change.overlaps, selected)):
            selected.append(change)
    return sorted(selected, key=lambda change: change.base)
