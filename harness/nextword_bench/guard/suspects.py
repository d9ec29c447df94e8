"""Slowdowns that the typical call does not show: stalls, and slowdowns that depend on the input.

One trial cannot tell them from noise. So a trial only raises a suspect, and later trials replay its calls in
fresh processes. Only the replays enter the interval, so the selection of the suspect cannot bias it.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from nextword_bench.guard.trial_timings import (
    PairTime,
    Trial,
    compute_robust_sd,
    estimate_geometric_mean,
    should_subtract_waits,
    sum_pair_times,
)
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.results.verdicts import VerdictKind

_CALL_THRESHOLD_FACTOR = 2  # a single call may be slower by this multiple of the threshold
_MIN_OUTLIER_Z_SCORE = 3
_MIN_CALL_EXCESS_MS = 5  # a garbage collection can move between calls, and takes up to this long
_MAX_CALL_SUSPECTS = 3  # per trial
_MIN_REPRODUCED_FRACTION = 0.5  # of a call's log-ratio; replays below it dismiss the suspect


@dataclass
class Suspect:
    """One pair of the trial `source`, or the total of its pairs, that was slower than tolerated."""

    source: Trial
    pair_index: int | None  # None for the total
    log_limit: float  # the log-ratio that the replays must exceed
    source_time: PairTime
    wait_free_log_limit: float = math.inf  # the same for the wait-free times, if those were suspect
    includes_waits: bool = False  # whether some waits were not subtracted from the screened or replayed times
    replays: list[Trial] = field(default_factory=list)
    replay_times: list[PairTime] = field(default_factory=list)
    ratio: Estimate | None = None  # new / base in the replays
    verdict: VerdictKind = "inconclusive"

    @property
    def pair_count(self) -> int:
        """The number of pairs that a replay needs."""
        return len(self.source) if self.pair_index is None else self.pair_index + 1

    @property
    def has_recurred(self) -> bool:
        """Whether it has been replayed, and the replays exceed its limit."""
        return self.ratio is not None and math.log(self.ratio.value) > self.log_limit

    def is_replayed_by(self, trial: Trial) -> bool:
        return trial.start_position == self.source.start_position and len(trial) >= self.pair_count

    def add_replay(self, trial: Trial, subtract_waits: bool) -> None:
        """Record the suspected calls of `trial`."""
        self.replay_times.append(self._sum_times(trial.compute_complete_times(subtract_waits)))
        self.replays.append(trial)
        self.includes_waits |= trial.has_remaining_waits(subtract_waits)

    def update_verdict(self, tail_probability: float) -> None:
        """Confirm or dismiss the suspect if its replays allow that.

        Wait-free times are estimates, so they can prevent a dismissal, but never confirm a suspect.
        """
        log_ratios = [time.log_ratio for time in self.replay_times]
        self.ratio = estimate_geometric_mean(log_ratios, tail_probability)
        if self.has_recurred:
            if self.ratio.low is not None and self.ratio.low > 1:
                self.verdict = "regressed"
            return
        if self._can_dismiss(self.source_time, log_ratios, self.log_limit) and not self._is_hidden_by_waits():
            self.verdict = "ok"

    def _is_hidden_by_waits(self) -> bool:
        """Return whether the times include waits, and the wait-free times do not dismiss the suspect."""
        if not self.includes_waits:
            return False
        trials = [self.source, *self.replays]
        source_time, *replay_times = (self._sum_times(trial.wait_free_times) for trial in trials)
        log_ratios = [time.log_ratio for time in replay_times]
        return not self._can_dismiss(source_time, log_ratios, self.wait_free_log_limit)

    def _can_dismiss(self, source_time: PairTime, log_ratios: Sequence[float], log_limit: float) -> bool:
        """Return whether the replays' `log_ratios` show that `source_time` was noise."""
        if statistics.fmean(log_ratios) > log_limit:
            return False
        if self.pair_index is None:
            # A stall at random calls can miss one replay, so a total that is still high needs a second.
            return len(log_ratios) > 1 or statistics.fmean([source_time.log_ratio, *log_ratios]) <= log_limit
        # A starved base can hide the slowdown of a call in one replay.
        is_unstarved = self.pair_index in self.replays[0].get_times(subtract_waits=True)
        return (is_unstarved or len(self.replays) > 1) and log_ratios[-1] <= log_limit

    def _sum_times(self, times: Sequence[PairTime]) -> PairTime:
        return _sum_suspected_times(times[: self.pair_count], self.pair_index)


class _Screening:
    """The limits for the `times` of one trial, from the noise in the `pooled_times` of all trials."""

    def __init__(self, times: Sequence[PairTime], pooled_times: Iterable[PairTime], threshold: float) -> None:
        log_ratios = [time.log_ratio for time in pooled_times]
        median = statistics.median(log_ratios)
        # A slowdown of every call is for the test of the typical call, so only an excess over it is suspect.
        even_slowdown = median if median > math.log1p(threshold) else 0
        self._times = times
        self._total_limit = even_slowdown + math.log1p(threshold)
        self._call_limit = even_slowdown + math.log1p(_CALL_THRESHOLD_FACTOR * threshold)
        self._outlier_limit = max(
            self._call_limit, median + _MIN_OUTLIER_Z_SCORE * compute_robust_sd(log_ratios)
        )

    def list_suspect_indices(self) -> list[int | None]:
        """Return the indices of the slowest outliers, then None if the total exceeds its limit."""
        times = self._times
        outlier_indices = [
            index
            for index, time in enumerate(times)
            if time.log_ratio > self._outlier_limit and time.new_ms - time.base_ms > _MIN_CALL_EXCESS_MS
        ]
        outlier_indices.sort(key=lambda index: -times[index].log_ratio)
        total_indices = [None] if sum_pair_times(times).log_ratio > self._total_limit else []
        return [*outlier_indices[:_MAX_CALL_SUSPECTS], *total_indices]

    def compute_log_limit(self, pair_index: int | None) -> float:
        """Return the log-ratio that the replays of a suspect must exceed."""
        if pair_index is None:
            return self._total_limit
        return max(self._call_limit, _MIN_REPRODUCED_FRACTION * self._times[pair_index].log_ratio)


def find_suspects(trial: Trial, trials: Sequence[Trial], threshold: float) -> Iterator[Suspect]:
    """Yield the suspects of `trial`, which is one of `trials`.

    The total counts only in the first trial, which is the long one. Waits that are not subtracted can hide a
    stall, both as noise and in the base's time. So if there are any, the wait-free times are screened too.
    """
    subtract_waits = should_subtract_waits(trials)
    times = trial.compute_complete_times(subtract_waits)
    pooled_times = (time for other in trials for time in other.compute_complete_times(subtract_waits))
    screening = _Screening(times, pooled_times, threshold)
    indices = screening.list_suspect_indices()
    includes_waits = any(other.has_remaining_waits(subtract_waits) for other in trials)
    if not (indices or includes_waits):
        return

    pooled_times = (time for other in trials for time in other.wait_free_times)
    wait_free_screening = _Screening(trial.wait_free_times, pooled_times, threshold)
    wait_free_indices = wait_free_screening.list_suspect_indices()
    if includes_waits:
        indices = list(dict.fromkeys([*wait_free_indices, *indices]))
    for index in indices:
        if index is None and trial is not trials[0]:
            continue
        yield Suspect(
            source=trial,
            pair_index=index,
            log_limit=screening.compute_log_limit(index),
            source_time=_sum_suspected_times(times, index),
            wait_free_log_limit=wait_free_screening.compute_log_limit(index)
            if index in wait_free_indices
            else math.inf,
            includes_waits=includes_waits,
        )


def _sum_suspected_times(times: Sequence[PairTime], pair_index: int | None) -> PairTime:
    return sum_pair_times(times) if pair_index is None else times[pair_index]
