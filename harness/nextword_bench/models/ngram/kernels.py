"""numba kernels that search an `NgramTrie`. They check no bounds: every token must be a valid id.

A context is an array `nodes`, where nodes[j] is the trie entry of its last j + 1 tokens, or ABSENT.
numba's cache depends on this file only: after changing a constant that is imported here, touch this file.
"""

import numpy as np
from numpy.typing import NDArray

from nextword_bench.models.ngram.trie import BLOCK_SIZE, LOG_MISSING_UNKNOWN, LOG_ZERO_THRESHOLD, NgramTrie
from nextword_bench.models.vocabulary import BEGIN, END, UNKNOWN, TokenStream
from nextword_bench.system.numba_cache import cached_njit

Nodes = NDArray[np.int64]

ABSENT = -1  # also marks padding in a token history
_SCORING_BLOCK_TOKENS = 4096  # the working arrays of one block fit in the CPU cache


@cached_njit(inline="always")
def _find_lower_bound(trie: NgramTrie, node: int, word: int) -> int:
    """Return the first child of `node` whose word is at least `word`, or the end of its children."""
    first = np.int64(trie.children[node])
    count = np.int64(trie.children[node + 1]) - first
    while count > 0:
        half = count >> 1
        # This is branchless, since a branch would be mispredicted half of the time.
        first += (trie.words[np.uint64(first + half)] < word) * (count - half)
        count = half
    return first  # type: ignore[return-value]


@cached_njit(inline="always")
def _find_child(trie: NgramTrie, node: int, word: int) -> int:
    """Return the entry that extends `node` by `word`, or ABSENT."""
    if node == ABSENT:
        return ABSENT
    entry = _find_lower_bound(trie, node, word)
    return entry if entry < trie.children[node + 1] and trie.words[entry] == word else ABSENT


@cached_njit()
def score_lines(
    trie: NgramTrie, stream: TokenStream, line_count: int
) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]:
    """Return the log-probability, target count and unknown-token count of each line in `stream`.

    The sums are computed here because numpy's reductions have a high overhead for a single line.
    """
    logprobs = np.zeros(line_count)
    target_counts, unknown_counts = np.zeros(line_count, np.int64), np.zeros(line_count, np.int64)
    context_length, line = len(trie.order_starts) - 2, -1
    lacks_unknown = trie.logprobs[UNKNOWN] == np.float32(LOG_MISSING_UNKNOWN)
    for start in range(0, len(stream), _SCORING_BLOCK_TOKENS):
        context_start, stop = max(start - context_length, 0), start + _SCORING_BLOCK_TOKENS
        block_logprobs = _score_tokens(trie, stream[context_start:stop])[start - context_start :]
        for position, logprob in enumerate(block_logprobs, start):
            if stream[position] == BEGIN:
                line += 1
            else:
                is_possible = logprob >= LOG_ZERO_THRESHOLD or (lacks_unknown and stream[position] == UNKNOWN)
                logprobs[line] += logprob if is_possible else -np.inf
                target_counts[line] += 1
                unknown_counts[line] += stream[position] == UNKNOWN
    return logprobs, target_counts, unknown_counts


@cached_njit()
def _score_tokens(trie: NgramTrie, tokens: TokenStream) -> NDArray[np.float64]:
    """Return the log-probability of each of `tokens`.

    Each pass looks up one order, for the tokens that follow a match of the next lower order. No loop branches
    on the contents of the trie, so the cache misses of neighbouring tokens overlap.
    """
    longest_matches = tokens.astype(np.uint32)  # the entry of the longest n-gram that ends at each token
    backoff_sums = np.zeros(len(tokens))  # the back-off weights of the contexts longer than that match
    is_target = np.append(tokens != BEGIN, False)
    positions = (np.flatnonzero(is_target[1:]) + 1).astype(np.uint32)
    contexts = longest_matches[positions - np.uint32(1)]
    for _ in range(len(trie.order_starts) - 2):
        entries, backoffs = _find_children(trie, contexts, tokens[positions]), trie.backoffs[contexts]
        active_count = 0
        for i in range(len(positions)):
            position, is_match = positions[i], np.minimum(np.int64(entries[i]), 1)
            longest_matches[position] = max(longest_matches[position], entries[i])
            backoff_sums[position] = (backoff_sums[position] + backoffs[i]) * (1 - is_match)
            positions[active_count], contexts[active_count] = position + 1, entries[i]
            active_count += is_match * is_target[position + 1]
        positions, contexts = positions[:active_count], contexts[:active_count]
    logprobs: NDArray[np.float64] = (trie.logprobs[longest_matches] + backoff_sums) * is_target[:-1]
    return logprobs


@cached_njit()
def _find_children(trie: NgramTrie, nodes: NDArray[np.uint32], words: TokenStream) -> NDArray[np.uint32]:
    """Return `_find_child` for each node and word, with 0 for ABSENT. The binary searches are interleaved."""
    trie_words, children = trie.words, trie.children
    lower_bounds, counts, pending = np.empty_like(nodes), np.empty_like(nodes), np.empty_like(nodes)
    pending_count = 0
    for i in range(len(nodes)):
        counts[i] = children[nodes[i] + 1] - children[nodes[i]]
        lower_bounds[i] = children[nodes[i]] * (counts[i] > 0)
        pending[pending_count] = i
        pending_count += counts[i] > 1
    while pending_count:
        searches, pending_count = pending[:pending_count], 0
        for j in searches:
            half = counts[j] >> np.uint32(1)
            lower_bounds[j] += half * (trie_words[lower_bounds[j] + half] <= words[j])
            counts[j] -= half
            pending[pending_count] = j
            pending_count += counts[j] > 1
    for i in range(len(nodes)):
        lower_bounds[i] *= trie_words[lower_bounds[i]] == words[i]
    return lower_bounds


@cached_njit()
def find_context_nodes(trie: NgramTrie, history: TokenStream) -> Nodes:
    """Return the context after the tokens in `history`. END resets the context to the start of a passage."""
    nodes = np.full(len(trie.order_starts) - 2, ABSENT, np.int64)
    for token in history[max(len(history) - len(nodes), 0) :]:
        for j in range(len(nodes) - 1, 0, -1):
            nodes[j] = ABSENT if token == END else _find_child(trie, nodes[j - 1], token)
        nodes[0] = BEGIN if token == END else token
    return nodes


@cached_njit()
def fill_logprob_rows(trie: NgramTrie, histories: TokenStream, rows: NDArray[np.floating]) -> None:
    """Fill `rows`, [n, vocabulary], with the next-token log-probabilities of `histories`, [n, tokens]."""
    for row_index in range(len(rows)):
        row, nodes = rows[row_index], find_context_nodes(trie, histories[row_index])
        backoffs = _sum_backoffs(trie, nodes)
        for word in range(len(row)):
            row[word] = trie.logprobs[word] + backoffs[0]
        for j, node in enumerate(nodes):
            if node != ABSENT:
                for entry in range(trie.children[node], trie.children[node + 1]):
                    row[trie.words[entry]] = trie.logprobs[entry] + backoffs[j + 1]


@cached_njit()
def find_top_words(trie: NgramTrie, nodes: Nodes, low: int, high: int, k: int) -> list[tuple[int, float]]:
    """Return the `k` most probable ids in `range(low, high)` with their log-probabilities, best first.

    The search is exact. The range must contain at least `k` ids.
    """
    top_words = [(high, -np.inf)] * k
    last_word, last_score = top_words[-1]
    backoffs = _sum_backoffs(trie, nodes)
    for length in range(len(nodes), -1, -1):  # the longest context first, to raise the threshold early
        entry, stop = low, high
        if length:
            if nodes[length - 1] == ABSENT:
                continue
            entry = _find_lower_bound(trie, nodes[length - 1], low)
            stop = _find_lower_bound(trie, nodes[length - 1], high)
        while entry < stop:
            if trie.block_maxima[entry // BLOCK_SIZE] + backoffs[length] < last_score:
                entry = (entry // BLOCK_SIZE + 1) * BLOCK_SIZE
                continue
            word: int = np.int64(trie.words[entry])  # type: ignore[assignment]
            score = trie.logprobs[entry] + backoffs[length]
            entry += 1
            if _ranks_higher(word, score, last_word, last_score) and not _has_entry(
                trie, nodes[length:], word
            ):
                index = k - 1
                while index and _ranks_higher(word, score, top_words[index - 1][0], top_words[index - 1][1]):
                    top_words[index] = top_words[index - 1]
                    index -= 1
                top_words[index] = (word, score)
                last_word, last_score = top_words[-1]
    return top_words


@cached_njit(inline="always")
def _ranks_higher(word: int, score: float, other_word: int, other_score: float) -> bool:
    return score > other_score or (score == other_score and word < other_word)


@cached_njit()
def _has_entry(trie: NgramTrie, nodes: Nodes, word: int) -> bool:
    """Return whether any of `nodes` has an entry for `word`, which overrides that of a shorter context."""
    for node in nodes:  # noqa: SIM110 (numba does not compile generator expressions)
        if _find_child(trie, node, word) != ABSENT:
            return True
    return False


@cached_njit()
def _sum_backoffs(trie: NgramTrie, nodes: Nodes) -> NDArray[np.float64]:
    """Return, at index j, the total back-off weight of an entry that matches the last j context tokens."""
    sums = np.zeros(len(nodes) + 1)
    for j in range(len(nodes) - 1, -1, -1):
        sums[j] = sums[j + 1] + (0.0 if nodes[j] == ABSENT else trie.backoffs[nodes[j]])
    return sums
