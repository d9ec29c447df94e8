"""N-gram pruning. Each function returns one keep mask per order, and never prunes unigrams."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from nextword_bench.models.ngram.counting import OrderCounts
from nextword_bench.models.ngram.smoothing import Mask
from nextword_bench.models.ngram.trie import NgramArrays, compute_trie_bytes


def prune_by_count(orders: Sequence[OrderCounts], thresholds: Sequence[int]) -> list[Mask]:
    """Keep the n-grams whose count exceeds the threshold of their order, as `lmplz --prune` does.

    The last of `thresholds` applies to all higher orders.
    """
    masks = [np.ones(len(orders[0].counts), np.bool_)]
    for index, ngrams in enumerate(orders[1:], 1):
        masks.append(ngrams.counts > thresholds[min(index, len(thresholds) - 1)])
    return masks


def prune_to_top_k(
    orders: Sequence[OrderCounts],
    unpruned: Sequence[NgramArrays],
    keep_masks: Sequence[Mask],
    k: int,
    first_word_id: int,
) -> list[Mask]:
    """Restrict `keep_masks` to the `k` most probable words of each context, by the `unpruned` model.

    Tokens below `first_word_id`, such as punctuation, are kept if they rank above the k-th word. The prefix
    and the suffix of a kept n-gram are kept too: the trie requires the prefix, and KenLM requires both.
    """
    masks = [keep_masks[0]]
    for ngrams, keep_mask in zip(unpruned[1:], keep_masks[1:], strict=True):
        sort_order = np.lexsort((-ngrams.logprobs, ngrams.prefixes))  # sorts within each context only
        is_word = (keep_mask & (ngrams.words >= first_word_id))[sort_order]
        preceding_words = np.cumsum(is_word, dtype=np.int32) - is_word
        context_starts = np.searchsorted(ngrams.prefixes, ngrams.prefixes)
        is_in_top_k = np.empty_like(keep_mask)
        is_in_top_k[sort_order] = preceding_words - preceding_words[context_starts] < k
        masks.append(keep_mask & is_in_top_k)
    for index in range(len(orders) - 1, 1, -1):
        masks[index - 1][orders[index].prefixes[masks[index]]] = True
        masks[index - 1][orders[index].suffixes[masks[index]]] = True
    return masks


def prune_to_size(orders: Sequence[OrderCounts], keep_masks: Sequence[Mask], max_bytes: float) -> list[Mask]:
    """Restrict `keep_masks` so that the trie fits in `max_bytes`, which must suffice for the unigrams.

    N-grams are ranked by count, then by lower order, then by the count of their last word. In that ranking
    every n-gram comes after its prefix and its suffix.
    """

    def apply_threshold(threshold: int) -> list[Mask]:
        count_masks = prune_by_count(orders, [threshold])
        return [keep_mask & count_mask for keep_mask, count_mask in zip(keep_masks, count_masks, strict=True)]

    def is_within_size(threshold: int) -> bool:
        return compute_trie_bytes(_count_kept_ngrams(apply_threshold(threshold))) <= max_bytes

    threshold = bisect_left(range(int(orders[0].counts.max()) + 1), True, key=is_within_size)
    masks = apply_threshold(threshold)
    for index, ngrams in enumerate(orders[1:], 1):
        tied_indices = np.flatnonzero(keep_masks[index] & (ngrams.counts == threshold))
        capacity = _compute_spare_capacity(_count_kept_ngrams(masks), index, len(tied_indices), max_bytes)
        if capacity < len(tied_indices):
            frequency_order = np.argsort(-orders[0].counts[ngrams.words[tied_indices]], kind="stable")
            masks[index][tied_indices[frequency_order[:capacity]]] = True
            break
        masks[index][tied_indices] = True
    return masks


def _count_kept_ngrams(masks: Sequence[Mask]) -> list[int]:
    return [int(np.count_nonzero(mask)) for mask in masks]


def _compute_spare_capacity(ngram_counts: list[int], index: int, max_count: int, max_bytes: float) -> int:
    """Return how much `ngram_counts[index]` can grow within `max_bytes`, up to `max_count`."""

    def exceeds_size(added_count: int) -> bool:
        new_counts = ngram_counts.copy()
        new_counts[index] += added_count
        return compute_trie_bytes(new_counts) > max_bytes

    return bisect_left(range(1, max_count + 1), True, key=exceeds_size)
