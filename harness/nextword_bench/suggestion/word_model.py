"""Word suggestion from a neural model whose tokens are whole words. It caches the state of the text."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nextword_bench.models.protocol import Model
from nextword_bench.models.tokenization import Likelihoods
from nextword_bench.models.vocabulary import BEGIN, Vocabulary
from nextword_bench.suggestion.likelihood import compute_local_model_likelihoods, get_tokens_per_pass
from nextword_bench.suggestion.protocol import Suggestion, SuggestionHit
from nextword_bench.suggestion.subword import MAX_POSITIONS
from nextword_bench.suggestion.word_completion import PrefixCompleter, Ranking, make_row_ranking


class _Context(NamedTuple):
    """A token sequence, the model's state after it, and the ranking of the next token."""

    tokens: list[int]
    state: Any
    ranking: Ranking


class WordModelSuggester:
    """A `Suggester` for a model whose tokens are whole words. It reads the last `context_length` tokens."""

    def __init__(self, model: Model, vocabulary: Vocabulary, context_length: int | None) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._completer = PrefixCompleter(vocabulary)
        self._context_length = context_length
        self._tokens_per_pass = get_tokens_per_pass(len(vocabulary))
        self._last_context: _Context | None = None

    def suggest(self, text: str, k: int) -> list[Suggestion]:
        tokens, prefix = self._completer.encode_context(text, self._context_length)
        cached, self._last_context = self._last_context, None  # an exception may leave its state advanced
        context = self._last_context = self._compute_context(tokens, cached)
        ranking = self._completer.select_ranking(tokens[-1], context.ranking, self._initial_ranking)
        return self._completer.suggest(prefix, ranking, k)

    def clear_cache(self) -> None:
        self._last_context = None

    def compute_hits(self, lines: Sequence[str]) -> list[list[SuggestionHit]]:
        return [list(self._iter_line_hits(line)) for line in lines]

    def compute_likelihoods(self, lines: Sequence[str]) -> Likelihoods:
        return compute_local_model_likelihoods(self._model, self._vocabulary, lines)

    def _forward_chunk(self, chunk: Tensor, state: Any, logits_to_keep: int) -> tuple[Tensor, Any]:
        """Return the last logits of `chunk`, [1, n], and the new state. A None `state` starts a line."""
        if state is None:
            state = self._model.create_state(torch.ones_like(chunk), self._context_length or MAX_POSITIONS)
        return state.forward_tokens(chunk, logits_to_keep)[0], state

    @cached_property
    def _initial_ranking(self) -> Ranking:
        return self._compute_context([BEGIN], None).ranking

    @torch.inference_mode()
    def _compute_context(self, tokens: list[int], cached: _Context | None) -> _Context:
        """Run the model on `tokens`, continuing from `cached` if its tokens are a prefix of them."""
        new_tokens, state = tokens, None
        if cached and tokens[: len(cached.tokens)] == cached.tokens:
            if len(tokens) == len(cached.tokens):
                return cached
            new_tokens, state = tokens[len(cached.tokens) :], cached.state
        for chunk in self._split_chunks(new_tokens):
            logits, state = self._forward_chunk(chunk, state, 1)
        return _Context(tokens, state, _make_rankings(logits)[0])

    @torch.inference_mode()
    def _iter_line_hits(self, line: str) -> Iterator[SuggestionHit]:
        tokens, targets = self._completer.encode_targets(line)
        max_positions = self._model.info.max_positions or len(tokens)
        chunks, state = iter(self._split_chunks(tokens[:max_positions])), None
        chunk_start = 0
        rankings: list[Ranking] = []  # one after each token of the current chunk
        for last_index, word in targets:
            if last_index < max_positions:
                while last_index >= chunk_start + len(rankings):
                    chunk_start += len(rankings)
                    chunk = next(chunks)
                    logits, state = self._forward_chunk(chunk, state, chunk.shape[1])
                    rankings = _make_rankings(logits)
                ranking = rankings[last_index - chunk_start]
            else:
                window = tokens[last_index + 1 - max_positions : last_index + 1]
                ranking = self._compute_context(window, None).ranking
            ranking = self._completer.select_ranking(tokens[last_index], ranking, self._initial_ranking)
            yield self._completer.compute_hit(word, ranking)

    def _split_chunks(self, tokens: list[int]) -> Sequence[Tensor]:
        """Split `tokens` into [1, n] chunks, so that the memory use is bounded for any line length."""
        return torch.split(torch.tensor([tokens], device=self._model.device), self._tokens_per_pass, dim=1)


def _make_rankings(logits: Tensor) -> list[Ranking]:
    return list(map(make_row_ranking, logits.float().log_softmax(-1).cpu().numpy()))
