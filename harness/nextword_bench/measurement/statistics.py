"""Estimates with 95% confidence intervals. The estimators for times are nonparametric and robust."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.special import bdtr, ndtri, stdtrit

MIN_SAMPLES_FOR_INTERVAL = 6  # with fewer, even the extremes cover the median less than 95% of the time
PROCESS_SD = 0.01  # the standard deviation of the time ratio of two processes that run the same code
MAD_TO_SD = 1.4826  # for a normal distribution
_TAIL_PROBABILITY = 0.025
_BOOTSTRAP_RESAMPLES = 1000  # as in sacrebleu's bootstrap


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its confidence interval. The bounds are None if there are too few samples."""

    value: float
    low: float | None = None
    high: float | None = None

    def compute_relative_width(self) -> float:
        """Return the width of the interval divided by the value, or infinity if there is no interval."""
        return math.inf if self.low is None or self.high is None else (self.high - self.low) / self.value

    def map(self, function: Callable[[float], float]) -> Estimate:
        """Apply a monotonically increasing `function` to the value and to the bounds."""
        numbers = (self.value, self.low, self.high)
        return Estimate(*(function(number) for number in numbers if number is not None))


DerivedMetric = tuple[str, Estimate | str]  # a metric with its estimate, or with the reason why it has none


def estimate_median(values: Sequence[float]) -> Estimate:
    """Estimate the median of `values`, with an interval from order statistics."""
    return estimate_quantile(values, 0.5)


def estimate_quantile(values: Sequence[float], probability: float) -> Estimate:
    """Estimate the quantile at `probability`. The bounds are order statistics, by the binomial test."""
    sorted_values, count = np.sort(values), len(values)
    # Element i is the probability that at most i values are below the true quantile.
    cumulative = bdtr(np.arange(count + 1), count, probability)
    low_index = int(np.sum(cumulative <= _TAIL_PROBABILITY)) - 1
    high_index = int(np.sum(cumulative < 1 - _TAIL_PROBABILITY))
    value = float(np.quantile(sorted_values, probability))
    if low_index < 0 or high_index >= count:
        return Estimate(value)
    return Estimate(value, float(sorted_values[low_index]), float(sorted_values[high_index]))


def estimate_clustered_quantile(clusters: Sequence[Sequence[float]], probability: float) -> Estimate:
    """Estimate the quantile at `probability` of values that are correlated within `clusters`.

    This is Woodruff's interval: that of the fraction below the quantile, mapped back to values.
    """
    values = np.concatenate(clusters)
    quantile = float(np.quantile(values, probability))
    counts_below = [sum(value <= quantile for value in cluster) for cluster in clusters]
    fraction_below = estimate_ratio_of_sums(counts_below, list(map(len, clusters)))
    if fraction_below.low is None or fraction_below.high is None:
        return Estimate(quantile)
    half_width = (fraction_below.high - fraction_below.low) / 2
    if probability + half_width > 1:
        return Estimate(quantile)
    low, high = np.quantile(values, [max(0, probability - half_width), probability + half_width])
    return Estimate(quantile, float(low), float(high))


def estimate_ratio_of_sums(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """Estimate `sum(numerators) / sum(denominators)`, given one element per independent block.

    Blocks may have any size, and observations within a block need not be independent.
    """
    ratio = sum(numerators) / sum(denominators)
    mean_denominator = sum(denominators) / len(denominators)
    residuals = [
        (numerator - ratio * denominator) / mean_denominator
        for numerator, denominator in zip(numerators, denominators, strict=True)
    ]
    mean_residual = estimate_mean(residuals)
    return mean_residual.map(lambda residual: ratio + (residual - mean_residual.value))


def bootstrap_score(
    blocks: Sequence[Sequence[float]], compute_score: Callable[[list[float]], float]
) -> Estimate:
    """Estimate `compute_score` of the column sums of `blocks`, by resampling them with a fixed seed."""
    counts, block_count = np.array(blocks), len(blocks)
    value = compute_score(counts.sum(axis=0).tolist())
    if block_count < MIN_SAMPLES_FOR_INTERVAL:
        return Estimate(value)
    probabilities = np.full(block_count, 1 / block_count)
    weights = np.random.default_rng(0).multinomial(block_count, probabilities, _BOOTSTRAP_RESAMPLES)
    scores = [compute_score(sums) for sums in (weights @ counts).tolist()]
    low, high = np.quantile(scores, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
    return Estimate(value, float(low), float(high))


def estimate_mean(values: Sequence[float]) -> Estimate:
    """Estimate the mean of `values`, with Student's t interval."""
    mean, count = float(np.mean(values)), len(values)
    if count < MIN_SAMPLES_FOR_INTERVAL or not math.isfinite(mean):
        return Estimate(mean)
    half_width = float(stdtrit(count - 1, 1 - _TAIL_PROBABILITY) * np.std(values, ddof=1)) / math.sqrt(count)
    return Estimate(mean, mean - half_width, mean + half_width)


def add_process_variance(ratio: Estimate) -> Estimate:
    """Widen the time `ratio` of two processes by the variance between processes, which samples omit."""
    if ratio.low is None or ratio.high is None:
        return ratio
    process_margin = float(ndtri(1 - _TAIL_PROBABILITY)) * PROCESS_SD
    lower_margin = math.hypot(math.log(ratio.low / ratio.value), process_margin)
    upper_margin = math.hypot(math.log(ratio.high / ratio.value), process_margin)
    return Estimate(ratio.value, ratio.value * math.exp(-lower_margin), ratio.value * math.exp(upper_margin))


def estimate_paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """Return the Hodges-Lehmann estimate from the pairs' log-ratios, with Wilcoxon's signed-rank interval."""
    log_ratios, count = np.log(numerators) - np.log(denominators), len(numerators)
    first, second = np.triu_indices(count)
    walsh_averages = np.sort(np.exp((log_ratios[first] + log_ratios[second]) / 2))
    value = float(np.exp(np.median(np.log(walsh_averages))))
    if count < MIN_SAMPLES_FOR_INTERVAL:
        return Estimate(value)
    rank_sum_sd = math.sqrt(count * (count + 1) * (2 * count + 1) / 24)
    critical_rank = math.floor(len(walsh_averages) / 2 + ndtri(_TAIL_PROBABILITY) * rank_sum_sd + 0.5)
    return Estimate(value, float(walsh_averages[critical_rank - 1]), float(walsh_averages[-critical_rank]))
