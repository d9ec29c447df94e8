"""Computes the log-probability of a growing text."""

from functools import lru_cache
from typing import NamedTuple

import torch

from nextword_bench.models.protocol import DecodeState, Model
from nextword_bench.suggestion.likelihood import compute_token_logprobs, get_tokens_per_pass
from nextword_bench.suggestion.subword import MAX_POSITIONS, make_model_adapter

_MAX_CACHED_LINES = 4096


class TextScore(NamedTuple):
    logprob: float  # in nats
    token_count: int  # under the model's tokenizer
    unknown_count: int  # tokens outside its vocabulary


class _ScoredPrefix(NamedTuple):
    tokens: list[int]
    logprob: float
    state: DecodeState  # after all tokens but the last


class IncrementalScorer:
    """Scores every line separately, as `perplexity` does, but without the end token: more text may follow.

    It caches the model's state after the latest line, so that an appended word costs only its own tokens.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._adapter = make_model_adapter(model)
        self._max_positions = model.info.max_positions or MAX_POSITIONS
        self._score_line_cached = lru_cache(_MAX_CACHED_LINES)(self._score_line)
        self._cached_prefix: _ScoredPrefix | None = None

    def __call__(self, text: str) -> TextScore:
        scores = [self._score_line_cached(line.strip()) for line in text.split("\n")]
        return TextScore(*map(sum, zip(*scores, strict=True)))

    def _score_line(self, line: str) -> TextScore:
        tokens = self._adapter.encode(line)  # starts with the begin token, which is not scored
        if 1 < len(tokens) <= self._max_positions:
            logprob = self._score_incrementally(tokens)
        else:
            logprob = float(compute_token_logprobs(self._model, [tokens])[0].sum())
        unknown_count = sum(token == self._adapter.unknown_token for token in tokens[1:])
        return TextScore(logprob, len(tokens) - 1, unknown_count)

    @torch.inference_mode()
    def _score_incrementally(self, tokens: list[int]) -> float:
        input_ids = torch.tensor([tokens], device=self._model.device)
        chunk_size = get_tokens_per_pass(self._model.info.vocabulary_size)
        prefix = self._cached_prefix
        self._cached_prefix = None  # an exception would leave its state partly advanced
        if prefix is None or tokens[: len(prefix.tokens)] != prefix.tokens:
            mask = torch.ones_like(input_ids[:, :-1][:, :chunk_size])
            state = self._model.create_state(mask, self._max_positions - mask.shape[1])
            prefix = _ScoredPrefix(tokens[:1], 0.0, state)
        logprob = prefix.logprob
        for start in range(len(prefix.tokens), len(tokens), chunk_size):
            targets = input_ids[:, start : start + chunk_size, None]
            count = targets.shape[1]
            chunk = input_ids[:, start - 1 : start - 1 + count]
            logits = prefix.state.forward_tokens(chunk, logits_to_keep=count)
            logprob += float(logits.float().log_softmax(-1).gather(2, targets).sum())
        self._cached_prefix = _ScoredPrefix(tokens, logprob, prefix.state)
        return logprob
