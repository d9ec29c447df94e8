"""A model wrapper that reports each forward pass, for runtimes that bypass torch's module hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from nextword_bench.models.protocol import DecodeState, DraftingDecodeState, Model
lazy from nextword_bench.runtime.static_model import StaticState, TokenSampler


class CountingModel:
    """A model that passes the input tokens of each forward pass to `on_forward`."""

    def __init__(self, model: Model, on_forward: Callable[[Tensor], None]) -> None:
        self._model = model
        self._on_forward = on_forward
        self.tokenizer = model.tokenizer
        self.info = model.info
        self.device = model.device

    def create_state(self, mask: Tensor, extra_capacity: int) -> _CountingState:
        return _CountingState(self._model.create_state(mask, extra_capacity), self._on_forward)


@dataclass(frozen=True)
class _CountingState:
    state: DecodeState
    on_forward: Callable[[Tensor], None]

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        self.on_forward(tokens)
        return self.state.forward_tokens(tokens, logits_to_keep)

    def select_rows(self, rows: Tensor) -> None:
        self.state.select_rows(rows)

    def draft_tokens(self, tokens: Tensor) -> Tensor:
        self.on_forward(tokens)
        return cast(DraftingDecodeState, self.state).draft_tokens(tokens)

    def decode_next_token(self, history: Tensor, sampler: TokenSampler) -> Tensor:
        self.on_forward(history[:, -1:])
        return cast("StaticState", self.state).decode_next_token(history, sampler)

    def rollback_tokens(self, token_count: int) -> None:
        cast(DraftingDecodeState, self.state).rollback_tokens(token_count)
