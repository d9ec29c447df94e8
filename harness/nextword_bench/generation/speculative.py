"""Speculative decoding: an approximate model drafts several tokens, and one exact pass verifies them all.

Every token is selected from the exact logits, so the output equals that of the token loop. A draft uses the
same rules and the same noise, so it is usually accepted even when sampling.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nextword_bench.generation.context_lookup import (
    MAX_MATCH_LENGTH,
    ContextMatch,
    find_context_match,
    pack_tokens,
)
from nextword_bench.generation.request import GenerationRequest, StepCallback
from nextword_bench.generation.sampling import uses_inverse_transform
from nextword_bench.generation.sequence_batch import SequenceBatch
from nextword_bench.generation.token_loop import prefill_batch
from nextword_bench.models.protocol import DraftingDecodeState, DraftingModel
lazy from nextword_bench.generation.compiled_sampling import CompiledSamplingBatch

_MAX_GUESS_COUNT = 3  # a draft pass is memory-bound too, so these cost little beside its one token
_DRAFT_LIMIT_STEP = 2  # added to the limit after a fully accepted draft, and subtracted after a rejection


@dataclass
class SpeculationStats:
    """The numbers of proposed and accepted draft tokens."""

    proposed_count: int = 0
    accepted_count: int = 0


def decode_speculatively(
    model: DraftingModel,
    request: GenerationRequest,
    on_step: StepCallback,
    stats: SpeculationStats,
    tokens_per_pass: int,
) -> Tensor:
    """Run greedy decoding or sampling with drafts, and add their token counts to `stats`.

    An exact pass over `tokens_per_pass` tokens costs little more than over one. Drafts fill it up.
    """
    state = model.create_state(request.mask, extra_capacity=request.new_tokens - 1)
    has_shortcut = request.strategy.do_sample and uses_inverse_transform()
    batch = prefill_batch(state, request, CompiledSamplingBatch if has_shortcut else SequenceBatch)
    on_step()
    draft_limit, context = tokens_per_pass, ""
    while batch.prepare_next_step(state):
        row_count, start = batch.history.shape
        target_length = min(draft_limit, tokens_per_pass // row_count - 1)
        if row_count == 1:
            context += pack_tokens(batch.history[0, len(context) :].tolist())
        draft = _propose_draft(state, batch, request, target_length, context)
        draft_length = draft.shape[1] - start
        accepted_count = _verify_draft(state, batch, draft)
        on_step(batch.history.shape[1] - start)

        stats.proposed_count += draft_length
        stats.accepted_count += accepted_count
        if accepted_count == draft_length:
            draft_limit += _DRAFT_LIMIT_STEP
        else:
            draft_limit = max(1, target_length - _DRAFT_LIMIT_STEP)
    return batch.build_output()


def _propose_draft(
    state: DraftingDecodeState,
    batch: SequenceBatch,
    request: GenerationRequest,
    target_length: int,
    context: str,
) -> Tensor:
    """Return `batch.history` followed by about `target_length` draft tokens. `state` is restored afterwards.

    `context` is the packed history of a single row, and is empty for several. It provides guesses, and those
    that the draft model confirms may double the draft's length.
    """
    draft, start = batch.history, batch.history.shape[1]
    max_width = start + min(2 * target_length, batch.remaining_token_count - 1)
    target_width, fed_count = min(start + target_length, max_width), 0
    while draft.shape[1] < target_width:
        match = ContextMatch(0, [])
        if context:
            text = context + pack_tokens(draft[0, start:].tolist())
            match = find_context_match(text, max(target_length, _MAX_GUESS_COUNT))
        if match.length == MAX_MATCH_LENGTH:  # too likely to be right to be worth a draft pass
            draft = torch.cat([draft, draft.new_tensor([match.continuation])], dim=1)[:, :target_width]
            break
        guesses = match.continuation[: min(_MAX_GUESS_COUNT, match.length, max_width - draft.shape[1] - 1)]
        draft = _extend_draft(state, batch, draft, guesses)
        fed_count = draft.shape[1] - start
        if request.end_tokens and request.is_end_token(draft[:, -1]).all():
            break
    state.rollback_tokens(fed_count)
    return draft


def _extend_draft(
    state: DraftingDecodeState, batch: SequenceBatch, draft: Tensor, guesses: list[int]
) -> Tensor:
    """Append the draft model's next token to `draft`, and one more for each of `guesses` that it confirms."""
    inputs = draft.new_tensor([[int(draft[0, -1]), *guesses]]) if guesses else draft[:, -1:]
    logits = state.draft_tokens(inputs)
    for index in range(len(guesses) + 1):
        tokens = batch.select_next_tokens(logits[:, index], draft)
        draft = torch.cat([draft, tokens[:, None]], dim=1)
        if index < len(guesses) and int(tokens) != guesses[index]:
            state.rollback_tokens(len(guesses) - index)
            break
    return draft


def _verify_draft(state: DraftingDecodeState, batch: SequenceBatch, draft: Tensor) -> int:
    """Append exact tokens to `batch` until one differs from `draft`, and return how many were equal."""
    start = batch.history.shape[1]
    position_count = draft.shape[1] - start + 1
    logits = state.forward_tokens(draft[:, start - 1 :], logits_to_keep=position_count)
    accepted_count = 0
    for index in range(position_count):
        batch.append_tokens(batch.select_next_tokens(logits[:, index], batch.history))
        if not torch.equal(batch.history, draft[:, : start + index + 1]):
            break
        accepted_count += 1
        if batch.is_finished():
            break
    state.rollback_tokens(draft.shape[1] - batch.history.shape[1] + 1)
    return accepted_count
