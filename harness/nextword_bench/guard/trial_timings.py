"""The timings of paired trials, and the time ratio that they give."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from nextword_bench.measurement.statistics import MAD_TO_SD, PROCESS_SD, Estimate

# A short scheduler wait only adds to a segment's time, and is subtracted. Threads that wait for this
# fraction of a segment are spinning on each other on one core, so both revisions' segments are excluded.
_STARVED_WAIT_FRACTION = 0.45
_MAX_WAIT_FRACTION = 0.9  # that is subtracted; the sum of several threads' waits can exceed a segment's time
_MIN_USABLE_SEGMENT_FRACTION = 1 / 3  # a pair with fewer usable segments is excluded entirely
# The differences between the revisions' wait fractions from which a segment enters each sign test.
_SIGN_TEST_DIFFERENCES = (0.05, _STARVED_WAIT_FRACTION)
_SIGN_TEST_Z_SCORE = 2.5
_MAX_LOG_HALF_WIDTH = 20.0  # keeps exp() of a confidence bound finite

# One call of each revision, [segments, 4]: base ms, new ms, base scheduler wait ms, new scheduler wait ms.
type PairedCall = NDArray[np.float64]


class PairTime(NamedTuple):
    """The time of both revisions for the same work."""

    base_ms: float
    new_ms: float

    @property
    def log_ratio(self) -> float:
        return math.log(self.new_ms / self.base_ms)


def sum_pair_times(times: Sequence[PairTime]) -> PairTime:
    return PairTime(sum(time.base_ms for time in times), sum(time.new_ms for time in times))


class _Segment(NamedTuple):
    """One row of a `PairedCall`."""

    raw_time: PairTime
    wait_free_time: PairTime
    base_wait_fraction: float
    new_wait_fraction: float

    @property
    def is_starved(self) -> bool:
        return max(self.base_wait_fraction, self.new_wait_fraction) >= _STARVED_WAIT_FRACTION


def _build_segment(base_ms: float, new_ms: float, base_wait_ms: float, new_wait_ms: float) -> _Segment:
    wait_free_time = PairTime(
        base_ms - min(base_wait_ms, _MAX_WAIT_FRACTION * base_ms),
        new_ms - min(new_wait_ms, _MAX_WAIT_FRACTION * new_ms),
    )
    return _Segment(PairTime(base_ms, new_ms), wait_free_time, base_wait_ms / base_ms, new_wait_ms / new_ms)


@dataclass(frozen=True, eq=False)
class Trial:
    """The paired calls of one fresh process per revision. Iteration yields `pairs`."""

    pairs: Sequence[PairedCall]
    warmups: Sequence[PairTime] = ()  # by pair, if recorded: the warm-up and rehearsal calls before it
    start_position: int = 0  # of the first pair's input, in the order in which inputs are timed

    def __iter__(self) -> Iterator[PairedCall]:
        return iter(self.pairs)

    def __len__(self) -> int:
        return len(self.pairs)

    def get_times(self, subtract_waits: bool) -> dict[int, PairTime]:
        """Return the times by pair index. With `subtract_waits`, pairs that mostly waited are absent."""
        return self._corrected_times if subtract_waits else self._raw_times

    def compute_complete_times(self, subtract_waits: bool) -> list[PairTime]:
        """Return the time of every pair, with its warm-ups.

        Any segment may contain a stall, so a starved one is not excluded, but counts with its waits.
        """
        times = self._complete_corrected_times if subtract_waits else list(self._raw_times.values())
        if not self.warmups:
            return times
        return [sum_pair_times(parts) for parts in zip(times, self.warmups, strict=True)]

    def has_remaining_waits(self, subtract_waits: bool) -> bool:
        """Return whether the result of `compute_complete_times` includes a recorded wait."""
        if not subtract_waits:
            return bool(self.wait_differences)
        return any(segment.is_starved for segments in self._segments_by_pair for segment in segments)

    @cached_property
    def wait_free_times(self) -> list[PairTime]:
        """The time of every pair without any wait, which is only an estimate for a starved segment.

        Warm-ups are absent, because their waits are not recorded.
        """
        return [
            sum_pair_times([segment.wait_free_time for segment in segments])
            for segments in self._segments_by_pair
        ]

    @cached_property
    def wait_differences(self) -> list[float]:
        """For each segment, the new revision's wait fraction minus the base's."""
        return [
            segment.new_wait_fraction - segment.base_wait_fraction
            for segments in self._segments_by_pair
            for segment in segments
            if segment.base_wait_fraction or segment.new_wait_fraction
        ]

    @cached_property
    def _segments_by_pair(self) -> list[list[_Segment]]:
        return [[_build_segment(*row) for row in pair.tolist()] for pair in self.pairs]

    @cached_property
    def _raw_times(self) -> dict[int, PairTime]:
        return {
            index: sum_pair_times([segment.raw_time for segment in segments])
            for index, segments in enumerate(self._segments_by_pair)
        }

    @cached_property
    def _corrected_times(self) -> dict[int, PairTime]:
        times = {}
        for index, segments in enumerate(self._segments_by_pair):
            usable_times = [segment.wait_free_time for segment in segments if not segment.is_starved]
            if len(usable_times) >= _MIN_USABLE_SEGMENT_FRACTION * len(segments):
                times[index] = sum_pair_times(usable_times)
        return times

    @cached_property
    def _complete_corrected_times(self) -> list[PairTime]:
        return [
            sum_pair_times(
                [segment.raw_time if segment.is_starved else segment.wait_free_time for segment in segments]
            )
            for segments in self._segments_by_pair
        ]


def should_subtract_waits(trials: Sequence[Trial]) -> bool:
    """Return whether the scheduler waits of `trials` are background noise that can be subtracted.

    They are not if one revision waits more than the other, by sign tests at two effect sizes: that revision
    oversubscribes the cores itself. The choice does not depend on the ratio or on its interval.
    """
    differences = [difference for trial in trials for difference in trial.wait_differences]
    for min_difference in _SIGN_TEST_DIFFERENCES:
        signs = [math.copysign(1, value) for value in differences if abs(value) > min_difference]
        if abs(sum(signs)) > _SIGN_TEST_Z_SCORE * math.sqrt(len(signs)):
            return False
    usable_trial_count = sum(bool(trial.get_times(subtract_waits=True)) for trial in trials)
    return bool(differences) and 2 * usable_trial_count > len(trials)


def list_log_ratios(trials: Sequence[Trial]) -> list[list[float]]:
    """Return the log-ratios of the usable pairs, for every trial that has any."""
    subtract_waits = should_subtract_waits(trials)
    times_by_trial = (trial.get_times(subtract_waits).values() for trial in trials)
    return [[time.log_ratio for time in times] for times in times_by_trial if times]


def compute_interquartile_mean(values: Sequence[float]) -> float:
    """Return the mean of the middle half of `values`, which is the median for up to four values."""
    trimmed_count = (len(values) + 1) // 4
    return statistics.fmean(sorted(values)[trimmed_count : len(values) - trimmed_count])


def compute_robust_sd(values: Sequence[float]) -> float:
    """Return the standard deviation of `values`, estimated from their median absolute deviation."""
    median = statistics.median(values)
    return MAD_TO_SD * statistics.median(abs(value - median) for value in values)


def estimate_pair_sd(pairs: Sequence[PairedCall]) -> float:
    """Return the standard deviation of the log-ratios of `pairs`, which are of one trial."""
    (log_ratios,) = list_log_ratios([Trial(pairs)])
    return compute_robust_sd(log_ratios)


def compute_typical_base_ms(trials: Sequence[Trial]) -> float:
    """Return the median time of the base's calls, including their waits."""
    return statistics.median(
        time.base_ms for trial in trials for time in trial.get_times(subtract_waits=False).values()
    )


def estimate_ratio(trials: Sequence[Trial], tail_probability: float) -> tuple[Estimate, float, float]:
    """Return new / base for the typical call, and the typical base and new times in ms."""
    log_ratios = list(map(compute_interquartile_mean, list_log_ratios(trials)))
    ratio = estimate_geometric_mean(log_ratios, tail_probability)
    base_ms = compute_typical_base_ms(trials)
    return ratio, base_ms, base_ms * ratio.value  # a raw time would include waits that the ratio excludes


def estimate_geometric_mean(log_ratios: Sequence[float], tail_probability: float) -> Estimate:
    """Estimate a ratio from one log-ratio per trial, with Student's t interval.

    Processes differ by an unknown amount, so only trials, and not their pairs, are independent observations.
    `tail_probability` is that of each side of the interval. One trial gives no interval.
    """
    mean, count = statistics.fmean(log_ratios), len(log_ratios)
    if count < 2:
        return Estimate(math.exp(mean))
    variance = sum((log_ratio - mean) ** 2 for log_ratio in log_ratios) / (count - 1)
    standard_error = math.sqrt(max(PROCESS_SD**2, variance) / count)
    half_width = min(_MAX_LOG_HALF_WIDTH, float(stdtrit(count - 1, 1 - tail_probability)) * standard_error)
    return Estimate(math.exp(mean), math.exp(mean - half_width), math.exp(mean + half_width))


def estimate_process_sd(trials: Sequence[Trial]) -> tuple[float, float]:
    """Return the standard deviations of the log-ratio between processes, and between one process's pairs.

    This is a one-way analysis of variance. It needs two trials, each with at least two usable pairs.
    """
    groups = [log_ratios for log_ratios in list_log_ratios(trials) if len(log_ratios) > 1]
    sum_of_squares = sum((len(group) - 1) * statistics.variance(group) for group in groups)
    within_variance = sum_of_squares / sum(len(group) - 1 for group in groups)
    sampling_variance = statistics.fmean(within_variance / len(group) for group in groups)
    between_variance = statistics.variance(map(statistics.fmean, groups)) - sampling_variance
    return math.sqrt(max(0, between_variance)), math.sqrt(within_variance)
