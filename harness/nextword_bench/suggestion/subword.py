"""Whole-word suggestion from a model whose tokens are subwords or characters."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import batched, islice
from typing import cast

import numpy as np

from nextword_bench.data.segmentation import find_word_spans, split_partial_word, starts_sentence
from nextword_bench.models.protocol import Model
from nextword_bench.models.tokenization import Likelihoods, TrainedTokenizer
from nextword_bench.models.vocabulary import UNKNOWN, capitalize_word
from nextword_bench.suggestion.best_first import (
    ScoredWord,
    WordStart,
    run_searches,
    search_best_words,
    search_suggestion_hit,
)
from nextword_bench.suggestion.likelihood import (
    compute_local_model_likelihoods,
    compute_token_logprobs,
    get_tokens_per_pass,
)
from nextword_bench.suggestion.protocol import Suggestion, SuggestionHit
from nextword_bench.suggestion.subword_index import SubwordIndex, decode_token_bytes
from nextword_bench.suggestion.token_trie import Node, NodeEvaluator, TokenTrie, UncachedNodeEvaluator
lazy from nextword_bench.models.huggingface.causal import HuggingFaceModel  # transformers imports slowly
lazy from nextword_bench.suggestion.tree_attention import TreeAttention, supports_tree_attention

MAX_POSITIONS = 1024  # for a context and its word, even if the model has more
MAX_WORD_TOKENS = 32
_BLOCK_CHARACTERS = 8192  # of a very long line, only the last one or two blocks of this size are tokenized
_MAX_WORDS_PER_BATCH = 256  # more would fill the passes better, but attention spans the whole batch
_MAX_EXTRA_NODES = 1024  # retained between keystrokes, in addition to the context


class SubwordSuggester:
    """A `Suggester` that searches for whole words. A word's probability includes that of its ending there."""

    def __init__(self, model: Model, evaluator: NodeEvaluator | None = None) -> None:
        self._model = model
        self._adapter = make_model_adapter(model)
        self._evaluator = evaluator or self._adapter.make_evaluator()
        position_count = min(model.info.max_positions or MAX_POSITIONS, MAX_POSITIONS)
        self._max_word_tokens = min(MAX_WORD_TOKENS, position_count // 4)
        self._max_context_tokens = position_count - self._max_word_tokens - 1  # after the begin token
        self._last_context_tokens: list[int] = []

    def suggest(self, text: str, k: int, margin: float = math.inf) -> list[Suggestion]:
        """Return the `k` most likely next words, best first.

        Words more than `margin` nats below the best are omitted, because they take longest to find.
        """
        if k < 1:
            return []
        context, typed_text = split_partial_word(text[text.rfind("\n") + 1 :])
        tokens, leading_bytes = self._encode_context(context, len(context))
        path = self._trie.insert_sequence(tokens)
        if tokens != self._last_context_tokens or len(self._trie) > len(path) + _MAX_EXTRA_NODES:
            self._trie.retain_path(path)
        try:
            words = self._search_words(self._make_word_start(path[-1], leading_bytes), typed_text, k, margin)
        except BaseException:  # such as Ctrl-C in a notebook, which leaves the cache partly updated
            self.clear_cache()
            raise
        self._last_context_tokens = tokens
        is_capitalized = typed_text[0].isupper() if typed_text else starts_sentence(context)
        apply_case = capitalize_word if is_capitalized else str
        return [Suggestion(apply_case(word.text), math.exp(-word.cost)) for word in words]

    def clear_cache(self) -> None:
        self._trie.retain_path([])

    def compute_hits(self, lines: Sequence[str]) -> list[list[SuggestionHit]]:
        spans_by_line = list(map(find_word_spans, lines))
        words = ((line, *span) for line, spans in zip(lines, spans_by_line, strict=True) for span in spans)
        batch_size = min(_MAX_WORDS_PER_BATCH, get_tokens_per_pass(self._model.info.vocabulary_size))
        batches = batched(words, batch_size, strict=False)
        hits = (hit for batch in batches for hit in self._compute_batch_hits(batch))
        return [list(islice(hits, len(spans))) for spans in spans_by_line]

    def compute_likelihoods(self, lines: Sequence[str]) -> Likelihoods:
        return self._adapter.compute_likelihoods(lines)

    @cached_property
    def _index(self) -> SubwordIndex:
        """The index is built on first use, because `compute_likelihoods` does not need it."""
        token_bytes = decode_token_bytes(self._model.tokenizer, self._adapter.list_token_names())
        return SubwordIndex(token_bytes, self._model.info.vocabulary_size)

    @cached_property
    def _trie(self) -> TokenTrie:
        return TokenTrie(self._evaluator, self._index.ends_word)

    def _search_words(self, start: WordStart, typed_text: str, k: int, margin: float) -> list[ScoredWord]:
        return run_searches(self._trie, [search_best_words(start, typed_text, k, margin)])[0]

    def _compute_batch_hits(self, words: Sequence[tuple[str, int, int]]) -> list[SuggestionHit]:
        """Return a hit for each of `words`, which are given as a line, a start offset and an end offset."""
        searches = []
        # The nodes of the text itself are evaluated first, because each search would request its word's.
        text_nodes: list[Node] = []
        previous_length = MAX_POSITIONS
        try:
            for line, start, end in words:
                tokens, leading_bytes = self._encode_context(line, start)
                path = self._trie.insert_sequence(tokens)
                text_nodes += path[min(previous_length, len(path) - 1) :]
                previous_length = len(path)
                word_start = self._make_word_start(path[-1], leading_bytes)
                searches.append(search_suggestion_hit(word_start, line[start:end]))
            self._trie.evaluate_nodes(text_nodes)
            return run_searches(self._trie, searches)
        finally:
            self.clear_cache()

    def _make_word_start(self, node: Node, leading_bytes: bytes) -> WordStart:
        return WordStart(self._trie, self._index, node, leading_bytes, self._max_word_tokens)

    def _encode_context(self, line: str, end: int) -> tuple[list[int], bytes]:
        """Return the tokens before a word at offset `end`, and the bytes that belong to its first token.

        The token boundary is found by appending the one-letter word "a". A long context is truncated in
        large steps, so that the cache stays valid between them.
        """
        start = max(0, end // _BLOCK_CHARACTERS - 1) * _BLOCK_CHARACTERS
        begin_token, *tokens = self._adapter.encode(line[start:end] + "a")
        token_bytes = self._index.token_bytes
        last_bytes = token_bytes[tokens.pop()] if tokens else b""
        has_separate_space = last_bytes == b"a" and tokens and token_bytes[tokens[-1]] == b" "
        if has_separate_space and self._index.has_space_prefixed_words:
            last_bytes = token_bytes[tokens.pop()] + last_bytes  # " a" is not a token, but other words are
        leading_bytes = last_bytes[:-1] if last_bytes.endswith(b"a") else b""

        step = max(1, self._max_context_tokens // 2)
        dropped_count = max(0, math.ceil((len(tokens) - self._max_context_tokens) / step)) * step
        return [begin_token, *tokens[dropped_count:]], leading_bytes


def make_model_adapter(model: Model) -> _LocalModelAdapter | _HuggingFaceAdapter:
    """Return the adapter that encodes and scores lines for `model`."""
    if isinstance(model.tokenizer, TrainedTokenizer):
        return _LocalModelAdapter(model, model.tokenizer)
    return _HuggingFaceAdapter(cast(HuggingFaceModel, model))


class _LocalModelAdapter:
    """The adapter for a model with the tokenizer of an n-gram or LSTM model."""

    unknown_token = UNKNOWN

    def __init__(self, model: Model, tokenizer: TrainedTokenizer) -> None:
        self._model = model
        self._tokenizer = tokenizer

    def list_token_names(self) -> Sequence[str]:
        return self._tokenizer.tokens

    def encode(self, line: str) -> list[int]:
        return self._tokenizer.encode(_replace_surrogates(line))

    def make_evaluator(self) -> NodeEvaluator:
        return UncachedNodeEvaluator(self._model)

    def compute_likelihoods(self, lines: Sequence[str]) -> Likelihoods:
        return compute_local_model_likelihoods(self._model, self._tokenizer, lines)


class _HuggingFaceAdapter:
    """The adapter for a Hugging Face tokenizer. It scores each line between the begin and end tokens."""

    def __init__(self, model: HuggingFaceModel) -> None:
        self._model = model
        self._backend = model.tokenizer.backend
        self._begin_token = model.tokenizer.encode("")[0]
        self.unknown_token: int | None = self._backend.unk_token_id

    def list_token_names(self) -> Sequence[str | None]:
        name_by_token = {token: name for name, token in self._backend.get_vocab().items()}
        return list(map(name_by_token.get, range(max(name_by_token) + 1)))

    def encode(self, line: str) -> list[int]:
        """Return the begin token and the tokens of `line`. A special token's name counts as plain text."""
        tokens = self._backend.encode(
            _replace_surrogates(line), add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return [self._begin_token, *tokens]

    def make_evaluator(self) -> NodeEvaluator:
        if supports_tree_attention(self._model):
            return TreeAttention(self._model)
        return UncachedNodeEvaluator(self._model)

    def compute_likelihoods(self, lines: Sequence[str]) -> Likelihoods:
        tokenizer = self._model.tokenizer
        end_token = tokenizer.end_tokens[0] if tokenizer.end_tokens else self._begin_token
        sequences = [[*self.encode(line), end_token] for line in lines]
        tokens_by_line = [sequence[1:-1] for sequence in sequences]
        return Likelihoods(
            logprob=np.array([logprobs.sum() for logprobs in compute_token_logprobs(self._model, sequences)]),
            token_counts=np.array([len(sequence) - 1 for sequence in sequences], np.int64),
            unknown_counts=np.array(
                [tokens.count(self.unknown_token) for tokens in tokens_by_line], np.int64
            ),
            is_lossless=all(
                tokenizer.decode(tokens) == line for tokens, line in zip(tokens_by_line, lines, strict=True)
            ),
        )


def _replace_surrogates(line: str) -> str:
    """Replace lone surrogates, which tokenizers reject. A command line that is not UTF-8 produces them."""
    return line.encode(errors="replace").decode()
