"""The choice of the pairs of commits to measure. A `CommitMeasurer` measures them, or simulates that."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol

from nextword_bench.guard.history.changes import (
    DOMINANT_FRACTION,
    compute_change_size,
    find_changes,
    find_localized_changes,
    is_within_interval,
    list_changed_metrics,
)
from nextword_bench.guard.history.levels import compute_levels
from nextword_bench.guard.history.schema import (
    LATENCY_METRIC,
    CaseHistory,
    CommitComparison,
    CommitRange,
    LatencyEstimate,
)
from nextword_bench.results.verdicts import STATUS_METRIC, Verdict

MAX_EXHAUSTIVE_COMMITS = 8  # up to this many, comparing each with its parent costs no more than a bisection
SEGMENT_COUNT = 4  # into which a longer range is divided

_WHOLE_RANGE_RATE_FRACTION = 1 / (SEGMENT_COUNT + 1)  # of the false-alarm rate; the segments share the rest
_FOLLOW_UP_RATE_FRACTION = 1  # a comparison that follows an alarm cannot raise the first one
# A change that is inferred from other comparisons is measured if it exceeds this fraction of the threshold.
_SUSPECTED_THRESHOLD_FRACTION = 0.75


class CommitMeasurer(Protocol):
    """Measures one case at pairs of commits, which are indices into the range."""

    def compare_commits(self, base: int, new: int, rate_fraction: float) -> CommitComparison:
        """Run the guard, with `rate_fraction` of the case's false-alarm rate."""

    def estimate_latency_ratio(self, base: int, new: int) -> float | None:
        """Return new / base from one short trial, or None if the case fails at either commit."""

    def list_suspects(self, base: int, new: int) -> list[int]:
        """Return the commits after `base` up to `new`, except those known to change no file in use."""


def search_history(
    history: CaseHistory, measurer: CommitMeasurer, last_commit: int, stride: int | None = None
) -> None:
    """Add to `history` the measurements and the changes of the commits from 0 to `last_commit`.

    At least every `stride`-th commit that can affect the case is measured.
    """
    _Search(history, measurer).run(last_commit, stride)
    history.changes = find_changes(history)


class _Search:
    """Compares the whole range and its segments, and bisects only where one of them has changed.

    So the false-alarm rate of a range without a change is the sum of the rates of those first comparisons.
    """

    def __init__(self, history: CaseHistory, measurer: CommitMeasurer) -> None:
        self._history = history
        self._measurer = measurer
        self._rate_fraction = _WHOLE_RANGE_RATE_FRACTION
        self._examined_ranges: set[tuple[int, int]] = set()

    def run(self, last_commit: int, stride: int | None) -> None:
        whole_range = self._compare(0, last_commit)
        suspects = whole_range.suspects
        if not suspects:
            return
        if stride is None and len(suspects) <= MAX_EXHAUSTIVE_COMMITS:
            stride = 1
        segment_count = math.ceil(len(suspects) / stride) if stride else SEGMENT_COUNT
        segment_rate_fraction = (1 - _WHOLE_RANGE_RATE_FRACTION) / max(segment_count, SEGMENT_COUNT)
        ends = [suspects[len(suspects) * number // segment_count - 1] for number in range(1, segment_count)]
        for base, new in pairwise([0, *ends, last_commit]):
            # The whole range shows every lasting change, so by default a segment gets only a short trial.
            if stride or whole_range.failures or self._screen_segment(base, new, whole_range):
                self._rate_fraction = segment_rate_fraction
                self._examine(base, new)
        if not whole_range.failures:
            self._examine(0, last_commit)

        comparison_count = 0
        while comparison_count != len(self._history.comparisons):
            comparison_count = len(self._history.comparisons)
            self._compare_across_failures()
            self._examine_ranges_between_steps()

    def _screen_segment(self, base: int, new: int, whole_range: CommitComparison) -> bool:
        """Return whether a segment needs a comparison: a short trial fails, or suggests a change in latency.

        A segment that has most of the change of `whole_range` is bisected at once. It needs no comparison of
        its own if that of the resulting part explains the change.
        """
        ratio = self._estimate_latency_ratio(base, new)
        if ratio is None:
            return True
        explained_ratio = 1.0
        verdict = _get_latency_change(whole_range)
        if verdict and math.log(ratio) / compute_change_size(verdict) >= DOMINANT_FRACTION:
            self._rate_fraction = _FOLLOW_UP_RATE_FRACTION
            part = self._examine(*self._narrow_by_latency(base, new, math.log(ratio)))
            if part and (part_verdict := _get_latency_change(part)):
                explained_ratio = part_verdict.ratio or 1
        return self._is_change_suspected(LATENCY_METRIC, explained_ratio, ratio)

    def _estimate_latency_ratio(self, base: int, new: int) -> float | None:
        ratio = self._measurer.estimate_latency_ratio(base, new)
        if ratio is not None:
            self._history.estimates.append(LatencyEstimate(base=base, new=new, ratio=ratio))
        return ratio

    def _compare(self, base: int, new: int) -> CommitComparison:
        for comparison in self._history.comparisons:
            if (comparison.base, comparison.new) == (base, new):
                return comparison
        comparison = self._measurer.compare_commits(base, new, self._rate_fraction)
        comparison.suspects = self._measurer.list_suspects(base, new)
        self._history.comparisons.append(comparison)
        return comparison

    def _examine(self, base: int, new: int, may_estimate: bool = True) -> CommitComparison | None:
        """Compare `base` with `new`, and locate what changed. Return None if there is nothing to compare."""
        failures = self._history.failures
        suspects = self._measurer.list_suspects(base, new)
        if not suspects or (base in failures and new in failures):
            return None
        is_status_change_known = {base, new} <= {*self._history.compared_commits} and (
            base in failures or new in failures
        )
        if is_status_change_known and len(suspects) > 1:
            middle = self._select_middle(suspects)
            self._examine(base, middle)
            self._examine(middle, new)
            return None

        comparison = self._compare(base, new)
        is_new_range = (base, new) not in self._examined_ranges
        self._examined_ranges.add((base, new))
        if is_new_range and comparison.list_changed_verdicts() and len(comparison.suspects) > 1:
            self._locate_changes(comparison, may_estimate)
        return comparison

    def _locate_changes(self, outer: CommitComparison, may_estimate: bool) -> None:
        """Examine the likeliest part of `outer`, and then the others unless its changes are explained."""
        unexplained_metrics = self._list_unexplained_metrics(outer)
        if not unexplained_metrics:
            return
        self._rate_fraction = _FOLLOW_UP_RATE_FRACTION
        if self._examine_gaps(outer, may_estimate):
            return
        base, new = outer.base, outer.new
        verdict = _get_latency_change(outer)
        if may_estimate and verdict and LATENCY_METRIC in unexplained_metrics:
            base, new = self._narrow_by_latency(base, new, compute_change_size(verdict))
        is_narrowed = (base, new) != (outer.base, outer.new)
        if not is_narrowed:
            new = self._select_middle(outer.suspects)
        inner = self._examine(base, new, may_estimate)
        if not self._list_unexplained_metrics(outer):
            return
        # A short trial misses some slowdowns, such as a periodic stall. It would then mislead at every level.
        if is_narrowed and not (inner and inner.list_changed_verdicts()):
            may_estimate = False
        self._examine(outer.base, base, may_estimate)
        self._examine(new, outer.new, may_estimate)

    def _examine_gaps(self, outer: CommitComparison, may_estimate: bool) -> bool:
        """Examine the ranges around the known steps of `outer`, and return whether that ends its search.

        It does once its changes are explained, or if the comparisons of all those ranges are conclusive.
        """
        steps = [
            inner
            for inner in self._history.comparisons
            if outer.contains(inner) and len(inner.suspects) == 1 and inner.list_changed_verdicts()
        ]
        if not steps:
            return False
        undecided_metrics: set[str] = set()
        for base, new in _list_gaps(outer.base, outer.new, sorted(steps, key=lambda step: step.base)):
            if self._list_unexplained_metrics(outer) and (gap := self._examine(base, new, may_estimate)):
                undecided_metrics.update(
                    verdict.metric for verdict in gap.verdicts if verdict.verdict == "inconclusive"
                )
        return undecided_metrics.isdisjoint(self._list_unexplained_metrics(outer))

    def _narrow_by_latency(self, base: int, new: int, total_size: float) -> tuple[int, int]:
        """Bisect with short trials for as long as one half has most of the log-ratio `total_size`."""
        suspects = self._measurer.list_suspects(base, new)
        while len(suspects) > 1:
            middle = self._select_middle(suspects)
            ratio = self._estimate_latency_ratio(base, middle)
            if ratio is None:
                break
            fraction = math.log(ratio) / total_size
            if fraction >= DOMINANT_FRACTION:
                new = middle
            elif fraction <= 1 - DOMINANT_FRACTION:
                base = middle
            else:
                break
            suspects = [suspect for suspect in suspects if base < suspect <= new]
        return base, new

    def _list_unexplained_metrics(self, comparison: CommitComparison) -> list[str]:
        """Return the metrics whose change in `comparison` is not that of the steps found in its range."""
        metrics = []
        for verdict in comparison.list_changed_verdicts():
            steps = list(filter(comparison.contains, find_localized_changes(self._history, verdict.metric)))
            steps_ratio = math.prod(step.verdict.ratio or 1 for step in steps)
            if steps and verdict.metric != LATENCY_METRIC and is_within_interval(steps_ratio, verdict):
                continue  # the first token's time is noisy, and no short trial can bisect it
            if (
                verdict.metric == STATUS_METRIC  # the parts that work still have to be compared
                or not steps
                or self._is_change_suspected(verdict.metric, steps_ratio, verdict.ratio or 1)
            ):
                metrics.append(verdict.metric)
        return metrics

    def _select_middle(self, suspects: list[int]) -> int:
        """Return the commit that best halves two or more `suspects`, if possible one not known to fail."""
        failures = self._history.failures
        _, _, commit = min(
            (commit in failures, abs(2 * count - len(suspects)), commit)
            for count, commit in enumerate(suspects[:-1], start=1)
        )
        return commit

    def _is_change_suspected(self, metric: str, level: float, other_level: float) -> bool:
        tolerance = _SUSPECTED_THRESHOLD_FRACTION * self._history.thresholds[metric]
        return abs(other_level - level) > tolerance * min(abs(level), abs(other_level))

    def _compare_across_failures(self) -> None:
        """Compare the working commits on both sides of every sequence of failing ones."""
        failures = self._history.failures
        for base, new in pairwise(self._history.working_commits):
            if any(base < index < new for index in failures):
                self._compare(base, new)

    def _examine_ranges_between_steps(self) -> None:
        """Look for a creep: a change between two steps, or an end of the range, that no segment showed."""
        working_commits = self._history.working_commits
        if len(working_commits) < 2:
            return
        first, last = working_commits[0], working_commits[-1]
        self._compare(first, last)
        for metric in list_changed_metrics(self._history):
            steps = find_localized_changes(self._history, metric)
            levels = compute_levels(self._history, metric)
            for base, new in _list_gaps(first, last, steps):
                if base not in levels or new not in levels:
                    continue
                if not steps or self._is_change_suspected(metric, levels[base], levels[new]):
                    self._examine(base, new)


def _get_latency_change(comparison: CommitComparison) -> Verdict | None:
    """Return the verdict on the latency, if it states a change."""
    verdict = comparison.get_verdict(LATENCY_METRIC)
    return verdict if verdict in comparison.list_changed_verdicts() else None


def _list_gaps(base: int, new: int, steps: Sequence[CommitRange]) -> list[tuple[int, int]]:
    """Return the ranges from `base` to `new` that lie before, between and after the sorted `steps`."""
    bases, news = [base, *(step.new for step in steps)], [*(step.base for step in steps), new]
    return list(zip(bases, news, strict=True))
