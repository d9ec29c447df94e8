"""A back-off n-gram model, stored as a trie in flat arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextword_bench.errors import UsageError

LOG_ZERO = -99 * math.log(10)  # ARPA's sentinel for probability 0; being finite, it keeps sums comparable
LOG_ZERO_THRESHOLD = 0.9 * LOG_ZERO  # a lower score is LOG_ZERO plus back-off weights
# KenLM's score for the unknown word in a model without <unk>. Unlike LOG_ZERO, it counts as a probability.
LOG_MISSING_UNKNOWN = -100 * math.log(10)
BLOCK_SIZE = 32  # the number of entries that a top-k search can skip at once
# The first fields of `NgramTrie`, which are also the keys in a model's arrays file.
_STORED_ARRAY_NAMES = ("words", "logprobs", "backoffs", "children", "order_starts")


class NgramArrays(NamedTuple):
    """The n-grams of one order, sorted by prefix and then by last word."""

    prefixes: NDArray[np.int32]  # indices into the next lower order
    words: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    backoffs: NDArray[np.float32]  # unused in the highest order


class NgramTrie(NamedTuple):
    """Parallel arrays with one entry per n-gram, in ascending order. A unigram's index is its token id."""

    words: NDArray[np.uint16] | NDArray[np.uint32]  # the last token
    logprobs: NDArray[np.float32]  # of the last token given the prefix, in nats
    backoffs: NDArray[np.float32]  # added for a next token without an entry; omitted for the highest order
    children: NDArray[np.uint32]  # the children of entry i are range(children[i], children[i + 1])
    order_starts: NDArray[np.int64]  # the first entry of each order, followed by the number of entries
    block_maxima: NDArray[np.float32]  # the maximum of each BLOCK_SIZE consecutive logprobs

    @property
    def order(self) -> int:
        return len(self.order_starts) - 1

    @property
    def ngram_counts(self) -> list[int]:
        return [int(count) for count in np.diff(self.order_starts)]

    @property
    def size_bytes(self) -> int:
        return sum(array.nbytes for array in self)

    def get_stored_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays that are saved to disk. `restore_trie` recomputes `block_maxima`."""
        return dict(zip(_STORED_ARRAY_NAMES, self, strict=False))


def restore_trie(arrays: Mapping[str, NDArray[Any]]) -> NgramTrie:
    """Return the trie for `arrays`, which is a result of `NgramTrie.get_stored_arrays`."""
    words, logprobs, backoffs, children, order_starts = (arrays[name] for name in _STORED_ARRAY_NAMES)
    block_maxima = np.maximum.reduceat(logprobs, np.arange(0, len(logprobs), BLOCK_SIZE))
    return NgramTrie(words, logprobs, backoffs, children, order_starts, block_maxima)


def build_trie(orders: Sequence[NgramArrays]) -> NgramTrie:
    """Concatenate `orders`, which start with the unigrams, into a trie."""
    starts = np.cumsum([0, *(len(ngrams.words) for ngrams in orders)], dtype=np.int64)
    if starts[-1] >= 2**32:
        raise UsageError(f"{starts[-1]:,} n-grams exceed the limit of 2^32; prune or lower --order")
    children = np.empty(starts[-2] + 1, np.uint32)
    backoffs = np.empty(starts[-2], np.float32)
    children[0] = starts[1]
    for start, stop, lower_order, higher_order in zip(starts, starts[1:], orders, orders[1:], strict=False):
        children[start + 1 : stop + 1] = np.bincount(higher_order.prefixes, minlength=stop - start)
        backoffs[start:stop] = lower_order.backoffs
    word_dtype = _select_word_dtype(starts[1])
    return restore_trie(
        {
            "words": np.concatenate([ngrams.words for ngrams in orders], dtype=word_dtype, casting="unsafe"),
            "logprobs": np.concatenate([ngrams.logprobs for ngrams in orders]),
            "backoffs": backoffs,
            "children": np.cumsum(children, out=children),
            "order_starts": starts,
        }
    )


def compute_trie_bytes(ngram_counts: Sequence[int]) -> int:
    """Return the `size_bytes` of a trie with `ngram_counts` n-grams of each order."""
    entry_count, context_count = sum(ngram_counts), sum(ngram_counts[:-1])
    return (
        _select_word_dtype(ngram_counts[0]).itemsize * entry_count  # words
        + 4 * entry_count  # logprobs
        + 4 * context_count  # backoffs
        + 4 * (context_count + 1)  # children
        + 8 * (len(ngram_counts) + 1)  # order_starts
        + 4 * math.ceil(entry_count / BLOCK_SIZE)  # block_maxima
    )


def _select_word_dtype(vocabulary_size: int) -> np.dtype[Any]:
    return np.dtype(np.uint16 if vocabulary_size <= 2**16 else np.uint32)
