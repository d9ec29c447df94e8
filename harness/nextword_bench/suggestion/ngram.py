"""Suggestions and likelihoods from the trie of a word n-gram model, without torch or full logits."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from nextword_bench.models.ngram import kernels
from nextword_bench.models.ngram.scoring import NgramScorer
from nextword_bench.models.ngram.trie import LOG_ZERO_THRESHOLD, NgramTrie
from nextword_bench.models.tokenization import Likelihoods
from nextword_bench.models.vocabulary import BEGIN, Vocabulary
from nextword_bench.suggestion.protocol import Suggestion, SuggestionHit
from nextword_bench.suggestion.word_completion import PrefixCompleter, Ranking, make_row_ranking

_ZERO_PROBABILITY_THRESHOLD = math.exp(LOG_ZERO_THRESHOLD)
# The trie search keeps its results in a sorted list. For a larger k, ranking a full row is faster.
_MAX_TRIE_SEARCH_K = 256


class NgramSuggester:
    """A `Suggester` for an n-gram model whose tokens are whole words."""

    def __init__(self, trie: NgramTrie, vocabulary: Vocabulary) -> None:
        self._trie = trie
        self._vocabulary = vocabulary
        self._completer = PrefixCompleter(vocabulary)
        self._scorer = NgramScorer(trie, vocabulary)
        self._context_length = max(trie.order - 1, 1)
        self._initial_ranking = self._make_ranking([BEGIN])

    def suggest(self, text: str, k: int) -> list[Suggestion]:
        tokens, prefix = self._completer.encode_context(text, self._context_length)
        suggestions = self._completer.suggest(prefix, self._select_ranking(tokens), k)
        return [
            suggestion
            if suggestion.probability > _ZERO_PROBABILITY_THRESHOLD
            else Suggestion(suggestion.word, 0.0)
            for suggestion in suggestions
        ]

    def clear_cache(self) -> None:
        """Do nothing, because this suggester keeps no state between calls."""

    def compute_hits(self, lines: Sequence[str]) -> list[list[SuggestionHit]]:
        return [self._compute_line_hits(line) for line in lines]

    def compute_likelihoods(self, lines: Sequence[str]) -> Likelihoods:
        return self._scorer.compute_likelihoods(lines)

    def _compute_line_hits(self, line: str) -> list[SuggestionHit]:
        tokens, targets = self._completer.encode_targets(line)
        hits = []
        for last_index, word in targets:
            context = tokens[max(last_index + 1 - self._context_length, 0) : last_index + 1]
            hits.append(self._completer.compute_hit(word, self._select_ranking(context)))
        return hits

    def _select_ranking(self, tokens: list[int]) -> Ranking:
        return self._completer.select_ranking(tokens[-1], self._make_ranking(tokens), self._initial_ranking)

    def _make_ranking(self, tokens: list[int]) -> Ranking:
        """Return the model's ranking of the token that follows `tokens`."""
        history = np.array(tokens, np.int32)
        context_nodes = kernels.find_context_nodes(self._trie, history)

        def find_top_tokens(start: int, stop: int, k: int) -> Iterable[tuple[int, float]]:
            if k <= _MAX_TRIE_SEARCH_K:
                return kernels.find_top_words(self._trie, context_nodes, start, stop, k)
            logprobs = np.empty((1, len(self._vocabulary)))
            kernels.fill_logprob_rows(self._trie, history[None], logprobs)
            return make_row_ranking(logprobs[0])(start, stop, k)

        return find_top_tokens
