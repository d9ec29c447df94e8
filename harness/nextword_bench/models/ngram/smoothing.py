"""Converting counts to probabilities: interpolated modified Kneser-Ney as in KenLM, or unsmoothed counts.

    p(w | context) = (count - discount) / total + backoff(context) * p(w | shorter context)

The back-off weight is the probability mass of the discounts and of the pruned n-grams, so a pruned model
still sums to 1. Unsmoothed counts use the same formula with raw counts and no discount.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextword_bench.models.ngram.counting import IntArray, OrderCounts
from nextword_bench.models.ngram.trie import LOG_ZERO, NgramArrays
from nextword_bench.models.vocabulary import BEGIN

Mask = NDArray[np.bool_]
FloatArray = NDArray[np.float64]

FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)  # KenLM's values for text that is too small or too regular to estimate
_BLOCK_NGRAMS = 1 << 15


class DiscountedCounts(NamedTuple):
    """The counts and discounts of one order."""

    counts: IntArray
    discounts: tuple[float, ...]  # for a count of 1, of 2, and of 3 or more
    uses_fallback: bool = False


def get_raw_counts(orders: Sequence[OrderCounts]) -> list[DiscountedCounts]:
    """Return the counts of `orders` with zero discounts."""
    counts_by_order = _clear_begin_count([ngrams.counts for ngrams in orders])
    return [DiscountedCounts(counts, (0.0, 0.0, 0.0)) for counts in counts_by_order]


def compute_kneser_ney_counts(orders: Sequence[OrderCounts]) -> list[DiscountedCounts]:
    """Return the adjusted counts of `orders` with their estimated discounts.

    Below the highest order, the count of an n-gram is its number of distinct preceding tokens.
    """
    counts_by_order = []
    for ngrams, higher_order in pairwise(orders):
        continuation_counts = np.bincount(higher_order.suffixes, minlength=len(ngrams.counts)).astype(
            np.int32
        )
        # No token precedes the start of a passage, so those n-grams keep their raw counts.
        counts_by_order.append(np.where(continuation_counts == 0, ngrams.counts, continuation_counts))
    counts_by_order.append(orders[-1].counts)
    return [_estimate_discounts(counts) for counts in _clear_begin_count(counts_by_order)]


def _clear_begin_count(counts_by_order: list[IntArray]) -> list[IntArray]:
    """Return the counts with the unigram count of BEGIN set to 0, since BEGIN is never a target."""
    unigram_counts = counts_by_order[0].copy()
    unigram_counts[BEGIN] = 0
    return [unigram_counts, *counts_by_order[1:]]


def _estimate_discounts(counts: IntArray) -> DiscountedCounts:
    count_of_counts = {k: int(np.count_nonzero(counts == k)) for k in (1, 2, 3, 4)}
    if count_of_counts[1] and count_of_counts[2] and count_of_counts[3]:
        y = count_of_counts[1] / (count_of_counts[1] + 2 * count_of_counts[2])
        discounts = tuple(k - (k + 1) * y * count_of_counts[k + 1] / count_of_counts[k] for k in (1, 2, 3))
        if min(discounts) > 0:
            return DiscountedCounts(counts, discounts)
    return DiscountedCounts(counts, FALLBACK_DISCOUNTS, uses_fallback=True)


def interpolate_orders(
    orders: Sequence[OrderCounts], discounted_counts: Sequence[DiscountedCounts], keep_masks: Sequence[Mask]
) -> list[NgramArrays]:
    """Return the n-grams in `keep_masks` with their log-probabilities and back-off weights.

    The masks must include the prefix and the suffix of every n-gram that they include.
    """
    probabilities = np.array([1 / (len(orders[0].words) - 1)])  # uniform over every token except BEGIN
    logprobs, backoffs = [], []
    for ngrams, discounted, keep_mask in zip(orders, discounted_counts, keep_masks, strict=True):
        probabilities, backoff_weights = _interpolate_order(ngrams, discounted, keep_mask, probabilities)
        logprobs.append(_compute_clamped_log(probabilities))
        backoffs.append(_compute_clamped_log(backoff_weights))
    logprobs[0][BEGIN] = LOG_ZERO
    # Interpolating an order gives the back-off weights of the order below it. The highest order has none.
    backoffs = [*backoffs[1:], np.empty(0, np.float32)]
    arrays = [
        NgramArrays(ngrams.prefixes, ngrams.words, order_logprobs, order_backoffs)
        for ngrams, order_logprobs, order_backoffs in zip(orders, logprobs, backoffs, strict=True)
    ]
    if all(keep_mask.all() for keep_mask in keep_masks):
        return arrays
    return list(_apply_keep_masks(arrays, keep_masks))


def _interpolate_order(
    ngrams: OrderCounts, discounted: DiscountedCounts, keep_mask: Mask, lower_probabilities: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the probability of each of `ngrams`, and the back-off weight of each lower-order n-gram."""
    discounts_by_count = np.array([0, *discounted.discounts])
    probabilities, backoff_weights = np.empty(len(keep_mask)), np.ones(len(lower_probabilities))
    for block in _split_contexts_into_blocks(ngrams.prefixes):
        counts, first_context = discounted.counts[block], ngrams.prefixes[block.start]
        contexts = (ngrams.prefixes[block] - first_context).astype(np.intp)
        numerators = (counts - discounts_by_count.take(counts, mode="clip")) * keep_mask[block]
        totals = np.maximum(np.bincount(contexts, counts), 1)  # a context without n-grams has back-off 1
        block_backoffs = backoff_weights[first_context : first_context + len(totals)]
        block_backoffs -= np.bincount(contexts, numerators) / totals
        lower_order_terms = block_backoffs[contexts] * lower_probabilities.take(ngrams.suffixes[block])
        probabilities[block] = numerators / totals[contexts] + lower_order_terms
    return probabilities, backoff_weights


def _split_contexts_into_blocks(prefixes: IntArray) -> list[slice]:
    """Return slices of `prefixes` that fit in the CPU cache and never split the n-grams of one context."""
    boundaries = sorted({*np.searchsorted(prefixes, prefixes[::_BLOCK_NGRAMS]).tolist(), len(prefixes)})
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def _compute_clamped_log(probabilities: FloatArray) -> NDArray[np.float32]:
    logprobs = probabilities.astype(np.float32)
    with np.errstate(divide="ignore"):
        np.log(logprobs, out=logprobs)
    return np.maximum(logprobs, np.float32(LOG_ZERO), out=logprobs)


def _apply_keep_masks(orders: Sequence[NgramArrays], keep_masks: Sequence[Mask]) -> Iterator[NgramArrays]:
    """Yield each of `orders` without its pruned n-grams, and with its prefix indices renumbered."""
    new_indices = np.zeros(1, np.int32)
    for ngrams, mask in zip(orders, keep_masks, strict=True):
        backoffs = ngrams.backoffs[mask] if len(ngrams.backoffs) else ngrams.backoffs
        yield NgramArrays(
            new_indices[ngrams.prefixes[mask]], ngrams.words[mask], ngrams.logprobs[mask], backoffs
        )
        new_indices = np.cumsum(mask, dtype=np.int32) - 1
