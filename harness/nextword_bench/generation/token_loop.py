"""The token loop, which runs greedy decoding and sampling on any model."""

import torch
from torch import Tensor

from nextword_bench.generation.beam_search import run_beam_search
from nextword_bench.generation.request import GenerationRequest, StepCallback
from nextword_bench.generation.sequence_batch import SequenceBatch
from nextword_bench.models.protocol import DecodeState, Model


def decode(model: Model, request: GenerationRequest, on_step: StepCallback, poll_interval: int = 1) -> Tensor:
    """Run beam search or the token loop, depending on the strategy of `request`."""
    if request.strategy.num_beams > 1:
        return run_beam_search(request.condition_model(model), request, on_step)
    return run_token_loop(request.condition_model(model), request, on_step, poll_interval)


def run_token_loop(
    model: Model, request: GenerationRequest, on_step: StepCallback, poll_interval: int = 1
) -> Tensor:
    """Generate one token per step. An accelerator is polled for end tokens every `poll_interval` steps."""
    state = model.create_state(request.mask, extra_capacity=request.new_tokens - 1)
    batch = prefill_batch(state, request)
    on_step()
    while batch.prepare_next_step(state, poll_interval):
        logits = state.forward_tokens(batch.history[:, -1:])[:, -1]
        batch.append_tokens(batch.select_next_tokens(logits, batch.history))
        on_step()
    return batch.build_output()


def prefill_batch(
    state: DecodeState, request: GenerationRequest, batch_class: type[SequenceBatch] = SequenceBatch
) -> SequenceBatch:
    """Run the prompts through `state`, and return the batch with its first new token."""
    logits = state.forward_tokens(request.tokens)[:, -1]
    copy_count = request.strategy.num_return_sequences
    if copy_count > 1:  # the copies of a prompt share one prefill
        rows = torch.arange(len(logits) * copy_count, device=logits.device) // copy_count
        state.select_rows(rows)
        logits, request = logits[rows], request.select_rows(rows)
    batch = batch_class(request)
    batch.append_tokens(batch.select_next_tokens(logits, batch.history))
    return batch
