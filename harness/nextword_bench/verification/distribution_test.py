"""Tests whether a sampler with its own random numbers draws independently from the reference's distribution.

Three kinds of test share the false-alarm rate. Those on ranks detect any large difference. Likelihood ratios
detect the common faults in far fewer draws, and name them. One more likelihood ratio detects rows that share
their random numbers. All are valid for any number of draws.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

FALSE_ALARM_RATE = 1e-6  # of a correct sampler, per group of draws
_LOW_TEMPERATURE_FAULTS = {
    f"a temperature {error:.0%} too low": 1 - error for error in (0.15, 0.3, 0.5, 0.75)
}
_HIGH_TEMPERATURE_FAULTS = {f"a temperature {error:.0%} too high": 1 + error for error in (0.15, 0.4, 1)}
_HIDDEN_TOP_K = 50  # generate's default
_REUSED_NOISE_BONUS = 2.0  # in logits: a token that won with some noise is more likely to win with it again
_COPY_PROBABILITY = 0.9  # in the alternative to independent rows
_RATIO_COUNT = len(_LOW_TEMPERATURE_FAULTS) + len(_HIGH_TEMPERATURE_FAULTS) + 4
# By Markov's inequality, since each ratio's mean is at most 1.
_MIN_LOG_RATIO = math.log(2 * _RATIO_COUNT / FALSE_ALARM_RATE)


class DistributionTest:
    """A goodness-of-fit test that accumulates a sampler's draws step by step."""

    def __init__(self, seed: int, is_precise: bool, total_variation: float = 0) -> None:
        """Start a test. Named faults are tested only if `is_precise`, as rounding moves a filter's cutoff.

        `total_variation` is the mean distance from the reference's distribution that rounding explains.
        """
        self._is_precise, self._total_variation = is_precise, total_variation
        self._generator = torch.Generator().manual_seed(seed ^ 0xD7A5)  # not the sampler's own numbers
        self._quantiles: list[float] = []
        # By fault: the log of its likelihood ratio, and its expectation if the sampler had the fault.
        self._log_ratios = defaultdict[str, float](float)
        self._expected_log_ratios = defaultdict[str, float](float)
        self._dependence_log_ratio = 0.0
        # For each pair of adjacent rows with equal sequences: whether they drew the same token.
        self._pair_matches: list[bool] = []

    def add_step(self, filtered_scores: Tensor, tokens: Tensor, history: Tensor, prompt_length: int) -> None:
        """Add one step: the reference's scores [rows, vocabulary], and the tokens drawn after `history`."""
        filtered_scores, tokens, history = filtered_scores.cpu(), tokens.cpu()[:, None], history.cpu()
        is_generated = torch.zeros_like(filtered_scores).scatter_(1, history[:, prompt_length:], 1)
        columns = filtered_scores.isfinite().any(dim=0).index_fill(0, tokens[:, 0], True)
        expected = filtered_scores[:, columns].log_softmax(dim=-1)
        tokens = (columns.cumsum(dim=0) - 1)[tokens]
        drawn, probabilities = expected.gather(1, tokens), expected.double().exp()
        above, tied = ((probabilities * mask).sum(dim=-1) for mask in (expected > drawn, expected == drawn))
        uniforms = torch.rand(len(drawn), generator=self._generator, dtype=torch.double)
        self._quantiles += (above + tied * uniforms).tolist()  # uniform for a correct sampler
        self._add_row_pairs(drawn[:, 0], tokens[:, 0], history)
        for name, scores in _apply_faults(expected, is_generated[:, columns]) if self._is_precise else ():
            faulty = scores.log_softmax(dim=-1)
            self._log_ratios[name] += float((faulty.gather(1, tokens) - drawn)[drawn.isfinite()].sum())
            if name in _LOW_TEMPERATURE_FAULTS:
                self._expected_log_ratios[name] += float((faulty.exp() * (faulty - expected)).nansum())

    def compute_result(self) -> tuple[float, str]:
        """Return the distance from the reference's distribution and the cause, or (0, "") for a pass."""
        if self._dependence_log_ratio > _MIN_LOG_RATIO:
            return sum(self._pair_matches) / len(self._pair_matches), (
                f"its rows are not independent: after equal sequences, two rows drew the same token "
                f"{sum(self._pair_matches)} times out of {len(self._pair_matches)}"
            )
        distance = _compute_ks_distance(self._quantiles)
        faults = [name for name, log_ratio in self._log_ratios.items() if log_ratio > _MIN_LOG_RATIO]
        if not faults and not self._has_nonuniform_ranks(distance):
            return 0, ""
        cause = f"; they fit {max(faults, key=self._log_ratios.__getitem__)}" if faults else ""
        return distance, f"its draws do not fit the reference's distribution (distance {distance:.2f}){cause}"

    def get_detectable_temperature_error(self) -> float | None:
        """Return the smallest relative error that these draws would almost always have detected."""
        errors = (
            1 - ratio
            for name, ratio in _LOW_TEMPERATURE_FAULTS.items()
            if self._expected_log_ratios[name] > 2 * _MIN_LOG_RATIO
        )
        return min(errors, default=None)

    def _add_row_pairs(self, log_probabilities: Tensor, tokens: Tensor, history: Tensor) -> None:
        """Update the independence test with the adjacent rows that have equal histories."""
        is_pair = (history[1:] == history[:-1]).all(dim=1) & log_probabilities[1:].isfinite()
        is_copy = (tokens[1:] == tokens[:-1])[is_pair]
        probabilities = log_probabilities[1:][is_pair].double().exp() + self._total_variation
        ratios = 1 - _COPY_PROBABILITY + torch.where(is_copy, _COPY_PROBABILITY / probabilities, 0)
        self._dependence_log_ratio += float(ratios.log().sum())
        self._pair_matches += is_copy.tolist()

    def _has_nonuniform_ranks(self, ks_distance: float) -> bool:
        """Test the quantiles' mean by a sub-Gaussian bound, and `ks_distance` by the DKW inequality."""
        draw_count, exponent = len(self._quantiles), math.log(8 / FALSE_ALARM_RATE)
        mean_shift, ks_shift = (
            max(0, distance - self._total_variation)
            for distance in (abs(sum(self._quantiles) / draw_count - 0.5), ks_distance)
        )
        return 6 * draw_count * mean_shift**2 > exponent or 2 * draw_count * ks_shift**2 > exponent


def _apply_faults(scores: Tensor, is_generated: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield each fault's name, and the scores from which a sampler with it would draw."""
    for name, ratio in (_LOW_TEMPERATURE_FAULTS | _HIGH_TEMPERATURE_FAULTS).items():
        yield name, scores / ratio
    lowest = scores.nan_to_num(neginf=0).amin(dim=-1, keepdim=True)
    is_dropped = (scores == lowest) & (scores < scores.amax(dim=-1, keepdim=True))
    yield "a filter that keeps one token too few", scores.masked_fill(is_dropped, -math.inf)
    cutoff = scores.topk(min(_HIDDEN_TOP_K, scores.shape[1])).values[:, -1:]
    yield f"a hidden top_k={_HIDDEN_TOP_K}", scores.masked_fill(scores < cutoff, -math.inf)
    yield "a bias to repeat tokens, as from reused noise", scores + _REUSED_NOISE_BONUS * is_generated


def _compute_ks_distance(quantiles: Sequence[float]) -> float:
    """Return the Kolmogorov-Smirnov distance from the uniform distribution."""
    count = len(quantiles)
    return max(max(value - i / count, (i + 1) / count - value) for i, value in enumerate(sorted(quantiles)))
