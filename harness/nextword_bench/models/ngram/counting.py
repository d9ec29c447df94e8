"""Counting n-grams by sorting.

The text positions are kept sorted by the n-gram that starts at each. Sorting every run of equal n-grams by
the following token gives the next order, so the sort is done in blocks that fit in the CPU cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from nextword_bench.models.vocabulary import END, TokenStream

IntArray = NDArray[np.int32]

MAX_TOKENS = 2**31 - 1  # positions and counts are int32
_BLOCK_POSITIONS = 1 << 15


@dataclass(frozen=True)
class OrderCounts:
    """The distinct n-grams of one order, sorted, with their counts. Order 1 has the whole vocabulary."""

    prefixes: IntArray  # the index, in the next lower order, of the n-gram without its last token
    suffixes: IntArray  # the index, in the next lower order, of the n-gram without its first token
    words: IntArray  # the last token
    counts: IntArray


def count_ngrams(stream: TokenStream, vocabulary_size: int, order: int) -> list[OrderCounts]:
    """Count the n-grams in `stream` of orders 1 to `order`. No n-gram spans two passages."""
    root_indices = np.zeros(vocabulary_size, np.int32)
    counts = np.bincount(stream, minlength=vocabulary_size).astype(np.int32)
    orders = [OrderCounts(root_indices, root_indices, np.arange(vocabulary_size, dtype=np.int32), counts)]
    positions, ngram_indices = _sort_positions_by_token(stream), stream
    word_bits = vocabulary_size.bit_length()
    for n in range(2, order + 1):
        order_counts, positions, ngram_indices = _count_next_order(
            orders[-1], positions, ngram_indices, stream[n - 1 :], word_bits, is_last=n == order
        )
        orders.append(order_counts)
    return orders


def _sort_positions_by_token(stream: TokenStream) -> IntArray:
    """Return the positions of all tokens except END, sorted by token."""
    keys = stream.astype(np.int64)
    keys <<= 32
    keys |= np.arange(len(stream), dtype=np.int32)
    non_end_keys: NDArray[np.int64] = keys[stream != END]
    del keys
    non_end_keys.sort()
    return non_end_keys.astype(np.int32)  # the low 32 bits


def _count_next_order(
    lower_order: OrderCounts,
    positions: IntArray,
    ngram_indices: IntArray,
    next_tokens: TokenStream,
    word_bits: int,
    is_last: bool,
) -> tuple[OrderCounts, IntArray, IntArray]:
    """Return the counts of the next order and, unless `is_last`, its `positions` and `ngram_indices`.

    `positions` holds the start positions of the n-grams of `lower_order` that do not end a passage, sorted by
    n-gram. At such a position, `ngram_indices` has that n-gram's index, and `next_tokens` the token after it.
    """
    position_bits = len(ngram_indices).bit_length()
    run_lengths = np.where(lower_order.words == END, 0, lower_order.counts)
    # Pages are committed only when they are written, so the unused ends of these arrays cost no memory.
    prefixes, suffixes, words, counts, next_positions = (np.empty_like(positions) for _ in range(5))
    next_ngram_indices = np.empty_like(ngram_indices)
    read_offset = ngram_count = write_offset = 0
    for low, high in _split_runs_into_blocks(run_lengths, max_runs=1 << (63 - word_bits - position_bits)):
        # Each sort key packs the lower-order n-gram, the next token and the position.
        keys = np.repeat(np.arange(high - low) << word_bits, run_lengths[low:high])
        block_positions = positions[read_offset : read_offset + len(keys)]
        read_offset += len(keys)
        keys |= next_tokens.take(block_positions)
        keys <<= position_bits
        keys |= block_positions
        keys.sort()
        sorted_positions = keys & ((1 << position_bits) - 1)
        keys >>= position_bits

        is_run_start = np.ones(len(keys), np.bool_)
        np.not_equal(keys[1:], keys[:-1], out=is_run_start[1:])
        run_starts = np.flatnonzero(is_run_start)
        distinct_keys, output_slice = keys[run_starts], slice(ngram_count, ngram_count + len(run_starts))
        prefixes[output_slice] = (distinct_keys >> word_bits) + low
        suffixes[output_slice] = ngram_indices.take(sorted_positions[run_starts] + 1)
        words[output_slice] = distinct_keys & ((1 << word_bits) - 1)
        counts[output_slice] = np.diff(run_starts, append=len(keys))
        if not is_last:
            next_ngram_indices[sorted_positions] = np.cumsum(is_run_start, dtype=np.int32) + (ngram_count - 1)
            extendable_positions = sorted_positions[keys & ((1 << word_bits) - 1) != END]
            next_positions[write_offset : write_offset + len(extendable_positions)] = extendable_positions
            write_offset += len(extendable_positions)
        ngram_count = output_slice.stop
    order_counts = OrderCounts(
        prefixes[:ngram_count], suffixes[:ngram_count], words[:ngram_count], counts[:ngram_count]
    )
    return order_counts, next_positions[:write_offset], next_ngram_indices


def _split_runs_into_blocks(run_lengths: IntArray, max_runs: int) -> Iterator[tuple[int, int]]:
    """Return ranges of runs, each with about _BLOCK_POSITIONS positions and at most `max_runs` runs."""
    run_ends = np.cumsum(run_lengths, dtype=np.int32)
    block_starts = np.arange(0, run_ends[-1] if len(run_ends) else 0, _BLOCK_POSITIONS, dtype=np.int32)
    run_count = len(run_ends)
    boundaries = {
        *np.searchsorted(run_ends, block_starts).tolist(),
        *range(0, run_count, max_runs),
        run_count,
    }
    return pairwise(sorted(boundaries))
