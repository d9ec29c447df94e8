"""Prefix completion and capitalization for every model whose tokens are whole words.

The model supplies a `Ranking` for each context. `make_row_ranking` builds one from log-probabilities:

    tokens, prefix = completer.encode_context(text)
    ranking = completer.select_ranking(tokens[-1], rank_after(tokens), rank_after([BEGIN]))
    suggestions = completer.suggest(prefix, ranking, k)
"""

import math
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from nextword_bench.data.segmentation import (
    find_word_spans,
    normalize_word,
    split_partial_word,
    split_words_and_punctuation,
    starts_sentence,
)
from nextword_bench.models.vocabulary import BEGIN, END, UNKNOWN, Vocabulary, capitalize_word
from nextword_bench.suggestion.protocol import SUGGESTION_COUNT, Suggestion, SuggestionHit

# Takes (start, stop, k), and returns the k most likely tokens in range(start, stop), best first, each with
# its log-probability. Ties go to the lower token id.
type Ranking = Callable[[int, int, int], Iterable[tuple[int, float]]]

_MAX_CHARACTER = chr(sys.maxunicode)
_WHITESPACE = " \t\n\r\v\f\0"
_TRAILING_NON_WHITESPACE = regex.compile(rf"(?r)[^{_WHITESPACE}]*")
_SENTENCE_TERMINATORS = frozenset(".!?")
_MIN_PASSAGE_END_LOGPROB = math.log(0.5)
_ESTIMATED_CHARACTERS_PER_TOKEN = 12  # sets the length of the first suffix that is tokenized


class TypedPrefix(NamedTuple):
    """The partial word at the end of a text."""

    text: str
    is_capitalized: bool  # it starts with a capital letter or, if it is empty, starts a sentence


class PrefixCompleter:
    """Top-k completion over a word vocabulary. It omits special tokens, punctuation and duplicates."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # A `whitespace` token keeps its case, and may include adjacent punctuation.
        self._has_raw_tokens = vocabulary.kind == "whitespace"
        self._normalized_tokens = (
            list(map(normalize_word, vocabulary.tokens)) if self._has_raw_tokens else vocabulary.tokens
        )

    def encode_context(self, text: str, max_tokens: int | None = None) -> tuple[list[int], TypedPrefix]:
        """Split the last line of `text` into tokens, starting with BEGIN, and the partial word after them.

        With `max_tokens`, only that many of the last tokens are returned.
        """
        context, typed_text = split_partial_word(text[text.rfind("\n") + 1 :])
        prefix = TypedPrefix(typed_text, typed_text[0].isupper() if typed_text else starts_sentence(context))
        end = self._find_last_token_end(context, len(context))
        if max_tokens is None:
            return [BEGIN, *self._encode_text(context[:end])], prefix
        suffix_length = _ESTIMATED_CHARACTERS_PER_TOKEN * (max_tokens + 1)
        while suffix_length < end:
            tokens = self._encode_text(context[context.rfind(" ", 0, end - suffix_length) + 1 : end])
            if len(tokens) >= max_tokens:
                return tokens[len(tokens) - max_tokens :], prefix
            suffix_length *= 4
        tokens = [BEGIN, *self._encode_text(context[:end])]
        return tokens[max(len(tokens) - max_tokens, 0) :], prefix

    def encode_targets(self, line: str) -> tuple[list[int], list[tuple[int, str]]]:
        """Return the tokens before the last word of `line`, and each word with its context's last index."""
        tokens, targets, encoded_end = [BEGIN], [], 0
        for start, end in find_word_spans(line):
            context_end = self._find_last_token_end(line, start)
            tokens += self._encode_text(line[encoded_end:context_end])
            targets.append((len(tokens) - 1, line[start:end]))
            encoded_end = context_end
        return tokens, targets

    def select_ranking(self, last_token: int, ranking: Ranking, initial_ranking: Ranking) -> Ranking:
        """Return `ranking`, or `initial_ranking` if `last_token` is BEGIN or usually ends a passage.

        A model that was trained on one sentence per line has never seen a word after a full stop.
        """
        is_punctuation = END < last_token < self._vocabulary.first_word_id
        if is_punctuation:
            [(_, end_logprob)] = ranking(END, END + 1, 1)
            if end_logprob > _MIN_PASSAGE_END_LOGPROB:
                return initial_ranking
        return initial_ranking if last_token == BEGIN else ranking

    def suggest(self, prefix: TypedPrefix, ranking: Ranking, k: int) -> list[Suggestion]:
        """Return the `k` best completions of `prefix` under `ranking`, each in its usual capitalization."""
        forms = self._vocabulary.surface_forms
        apply_case = capitalize_word if prefix.is_capitalized else str
        completions = self._find_completions(prefix.text, ranking, k).values()
        return [Suggestion(apply_case(forms[token]), math.exp(logprob)) for token, logprob in completions]

    def compute_hit(self, word: str, ranking: Ranking) -> SuggestionHit:
        """Return the first keystroke of `word` at which `suggest` returns it."""
        normalized_word = normalize_word(word)
        index = bisect_left(self._normalized_tokens, normalized_word, self._vocabulary.first_word_id)
        if self._normalized_tokens[index : index + 1] == [normalized_word]:
            for typed_count in range(len(word)):
                completions = self._find_completions(word[:typed_count], ranking, SUGGESTION_COUNT)
                if normalized_word in completions:
                    rank = None if typed_count else list(completions).index(normalized_word)
                    return SuggestionHit(rank, typed_count)
        return SuggestionHit(None, None)

    def _encode_text(self, text: str) -> list[int]:
        """Encode typed `text`, which is not pre-tokenized: an unknown "Yes," becomes a word and a comma."""
        segments = self._vocabulary.split_line(text)
        tokens = self._vocabulary.lookup_ids(segments)
        if UNKNOWN not in tokens:
            return tokens
        split_tokens: list[int] = []
        for segment, token in zip(segments, tokens, strict=True):
            if token == UNKNOWN:
                split_tokens += map(self._find_closest_token, split_words_and_punctuation(segment))
            else:
                split_tokens.append(token)
        return split_tokens

    def _find_closest_token(self, segment: str) -> int:
        """Look up `segment` ignoring case. A sentence terminator outside the vocabulary becomes BEGIN."""
        token = self._vocabulary.lookup_ignoring_case(segment)
        return BEGIN if token == UNKNOWN and segment in _SENTENCE_TERMINATORS else token

    def _find_last_token_end(self, text: str, end: int) -> int:
        """Return where the complete tokens in `text[:end]` end. A raw token is complete after whitespace."""
        return _TRAILING_NON_WHITESPACE.match(text, 0, end).start() if self._has_raw_tokens else end

    def _find_completions(self, typed_text: str, ranking: Ranking, k: int) -> dict[str, tuple[int, float]]:
        """Map the `k` best normalized completions to the token and log-probability of their best form."""
        start, stop = self._vocabulary.first_word_id, len(self._normalized_tokens)
        if typed_text:
            prefix = normalize_word(typed_text)
            start = bisect_left(self._normalized_tokens, prefix, start)
            stop = bisect_left(self._normalized_tokens, prefix + _MAX_CHARACTER, start)
        completions: dict[str, tuple[int, float]] = {}
        requested_count = 0  # doubles until `k` tokens remain after forms such as "The" and "the" are merged
        while len(completions) < k and requested_count < stop - start:
            requested_count = min(2 * requested_count or k, stop - start)
            for token, logprob in ranking(start, stop, requested_count):
                if len(completions) < k:
                    completions.setdefault(self._normalized_tokens[token], (token, logprob))
        return completions


def make_row_ranking(logprobs: NDArray[np.floating[Any]]) -> Ranking:
    """Return the ranking defined by `logprobs`, which has one entry per token."""

    def find_top_tokens(start: int, stop: int, k: int) -> Iterable[tuple[int, float]]:
        scores = logprobs[start:stop]
        candidates = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
        top_indices = candidates[np.argsort(-scores[candidates], kind="stable")[:k]]
        return zip((top_indices + start).tolist(), scores[top_indices].tolist(), strict=True)

    return find_top_tokens
