"""The token loop over a `StaticModel`, whose step, sampling and position update are one CUDA graph."""

from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from nextword_bench.config.strategy import Strategy
from nextword_bench.generation.request import GenerationRequest, StepCallback
from nextword_bench.generation.sampling import (
    apply_history_rules,
    apply_sampling_filters,
    draw_noise,
    has_history_rules,
    select_tokens,
)
from nextword_bench.generation.sequence_batch import pad_finished_rows
from nextword_bench.generation.token_loop import decode, prefill_batch
from nextword_bench.models.protocol import Model
from nextword_bench.runtime.static_model import StaticState


def decode_with_graphs(
    model: Model, request: GenerationRequest, on_step: StepCallback, poll_interval: int = 1
) -> Tensor:
    """Decode under any strategy. The host checks for end tokens every `poll_interval` steps."""
    # Beam search and a caller's processor run on the host, between replays of the step alone.
    if request.strategy.num_beams > 1 or request.logits_processor:
        return decode(model, request, on_step, poll_interval)
    state = cast(StaticState, model.create_state(request.mask, extra_capacity=request.new_tokens - 1))
    history = prefill_batch(state, request).history
    on_step()
    constrained = _GraphSampler.from_request(request, bans_end_tokens=True)
    unconstrained = _GraphSampler.from_request(request, bans_end_tokens=False)
    for token_count in range(1, request.new_tokens):
        is_poll_due = request.end_tokens and (token_count - 1) % poll_interval == 0
        if is_poll_due and request.is_end_token(history[:, request.prompt_width :]).any(dim=1).all():
            break
        sampler = constrained if token_count < request.strategy.min_new_tokens else unconstrained
        history = state.decode_next_token(history, sampler)
        on_step()
    return pad_finished_rows(history, request) if request.end_tokens else history.clone()


@dataclass(frozen=True)
class _GraphSampler:
    """The sampling rules over a history of constant width. It holds no value that changes between steps."""

    strategy: Strategy
    banned_tokens: tuple[int, ...]
    template: GenerationRequest = field(compare=False)

    @classmethod
    def from_request(cls, request: GenerationRequest, bans_end_tokens: bool) -> _GraphSampler:
        strategy = request.strategy.model_copy(update={"min_new_tokens": int(bans_end_tokens)})
        return cls(strategy, request.end_tokens if bans_end_tokens else (), request)

    def __call__(self, logits: Tensor, history: Tensor, slot: Tensor, padding: Tensor, /) -> Tensor:
        scores, strategy = logits.float(), self.strategy
        if has_history_rules(strategy, self.banned_tokens):
            distances = torch.arange(history.shape[1] - 1, -1, -1, device=history.device)
            mask = (distances <= slot - padding).long()
            request = replace(
                self.template, tokens=history, mask=mask, strategy=strategy, end_tokens=self.banned_tokens
            )
            # Unused columns of `history` hold the vocabulary size, so the rules get an extra score for it.
            scores = apply_history_rules(pad(scores, (0, 1)), history, request)[:, :-1]
        scores = apply_sampling_filters(scores, strategy)
        return select_tokens(scores, draw_noise(scores, strategy))
