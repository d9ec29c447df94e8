"""Beam search on any model, with the same rules as `generate`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nextword_bench.generation.request import GenerationRequest, StepCallback
from nextword_bench.generation.sampling import apply_history_rules, apply_sampling_filters
from nextword_bench.models.protocol import Model

# The score of a beam that is not part of the search. It is finite, so that it still outranks a banned token.
_INACTIVE_SCORE = -1e9


def run_beam_search(model: Model, request: GenerationRequest, on_step: StepCallback) -> Tensor:
    """Return the `num_return_sequences` best sequences of each prompt, best first."""
    beam_count = request.strategy.num_beams
    rows = torch.arange(len(request.tokens) * beam_count, device=request.tokens.device)
    hypotheses = _BeamHypotheses(request)

    state = model.create_state(request.mask, extra_capacity=request.new_tokens - 1)
    state_rows = rows // beam_count  # the beams of a prompt share one prefill
    logits = state.forward_tokens(request.tokens)[state_rows, -1]
    request = request.repeat_rows(beam_count)
    history = request.tokens
    beam_totals = torch.where(rows == state_rows * beam_count, 0.0, _INACTIVE_SCORE)

    for length in range(1, request.new_tokens + 1):
        scores = compute_beam_scores(request.process_logits(history, logits), history, request)
        totals = (scores + beam_totals[:, None]).view(len(rows) // beam_count, -1)
        totals, candidates = _select_candidates(totals, request)  # [prompts, candidates]
        parents = rows[::beam_count, None] + candidates // scores.shape[1]
        tokens = candidates % scores.shape[1]
        sequences = torch.cat([history[parents], tokens[..., None]], dim=-1)

        is_last_step = length == request.new_tokens
        if is_last_step or request.end_tokens:
            has_ended = request.is_end_token(tokens) | is_last_step
            hypotheses.add_finished(
                sequences[:, :beam_count], totals[:, :beam_count], has_ended[:, :beam_count], length
            )
            totals = totals + has_ended * _INACTIVE_SCORE
        active_totals, active_beams = totals.topk(beam_count)
        beam_totals = active_totals.flatten()
        history = sequences.take_along_dim(active_beams[..., None], dim=1).flatten(0, 1)
        on_step()
        if is_last_step or (request.end_tokens and hypotheses.mark_done_prompts(active_totals[:, 0], length)):
            break

        parents = state_rows[parents.gather(1, active_beams).flatten()]
        is_remaining = hypotheses.remove_done_prompts()
        if is_remaining is not None:
            remaining = rows.view(-1, beam_count)[is_remaining].flatten()
            parents, beam_totals, history = parents[remaining], beam_totals[remaining], history[remaining]
            request = request.select_rows(remaining)
        state.select_rows(parents)
        state_rows = rows = rows[: len(parents)]
        logits = state.forward_tokens(history[:, -1:])[:, -1]
    return hypotheses.build_output()


def compute_beam_scores(logits: Tensor, history: Tensor, request: GenerationRequest) -> Tensor:
    """Return what each token would add to its beam's total. The rules apply to log-probabilities."""
    scores = apply_history_rules(logits.float().log_softmax(dim=-1), history, request)
    return apply_sampling_filters(scores, request.strategy, _count_candidates_per_beam(request))


def _count_candidates_per_beam(request: GenerationRequest) -> int:
    """Return how many candidates keep all beams active even if every beam can end at this step."""
    return max(2, 1 + len(request.end_tokens))


def _select_candidates(totals: Tensor, request: GenerationRequest) -> tuple[Tensor, Tensor]:
    """Return the values and indices of the best or the sampled entries in each row of `totals`, sorted."""
    count = min(_count_candidates_per_beam(request) * request.strategy.num_beams, totals.shape[1])
    if not request.strategy.do_sample:
        return totals.topk(count)
    sampled_indices = torch.multinomial(totals.softmax(dim=-1), count)
    sorted_totals, order = totals.gather(1, sampled_indices).sort(dim=-1, descending=True)
    return sorted_totals, sampled_indices.gather(1, order)


class _BeamHypotheses:
    """The `num_beams` best finished sequences of each prompt, best first."""

    def __init__(self, request: GenerationRequest) -> None:
        self._request = request
        shape = len(request.tokens), request.strategy.num_beams
        self._sequences = self._pad_to_max_length(request.tokens[:, None]).expand(*shape, -1)
        self._scores = torch.full(shape, _INACTIVE_SCORE, device=request.tokens.device)
        self._lengths = request.tokens.new_zeros(shape)  # 0 marks an empty entry
        self._is_searching = request.tokens.new_ones(shape[0], dtype=torch.bool)
        self._prompt_indices = torch.arange(shape[0], device=request.tokens.device)
        self._removed_prompts: list[tuple[Tensor, Tensor, Tensor]] = []  # indices, sequences and lengths

    def add_finished(self, sequences: Tensor, totals: Tensor, has_ended: Tensor, length: int) -> None:
        """Merge the `sequences` that ended with `length` new tokens into the hypotheses."""
        is_added = has_ended & self._is_searching[:, None]
        scores = torch.where(is_added, totals / length**self._request.strategy.length_penalty, -torch.inf)
        self._scores, best_indices = torch.cat([self._scores, scores], dim=1).topk(self._scores.shape[1])
        all_sequences = torch.cat([self._sequences, self._pad_to_max_length(sequences)], dim=1)
        self._sequences = all_sequences.take_along_dim(best_indices[..., None], dim=1)
        self._lengths = torch.cat([self._lengths, is_added * length], dim=1).gather(1, best_indices)

    def mark_done_prompts(self, best_active_total: Tensor, length: int) -> bool:
        """Mark each prompt that meets the `early_stopping` condition, and return whether all are done."""
        strategy = self._request.strategy
        if strategy.early_stopping == "never" and strategy.length_penalty > 0:
            length = self._request.new_tokens
        self._is_searching &= best_active_total / length**strategy.length_penalty > self._scores[:, -1]
        if strategy.early_stopping is True:
            self._is_searching &= self._lengths[:, -1] == 0
        return not self._is_searching.any()

    def remove_done_prompts(self) -> Tensor | None:
        """Remove the prompts that are done. Return a mask of the remaining ones, or None if all remain.

        All remain when sampling, because they still draw noise, and on an accelerator, where rows are cheap.
        """
        remaining, request = self._is_searching, self._request
        if not request.end_tokens or request.strategy.do_sample or not remaining.is_cpu or remaining.all():
            return None
        done = ~remaining
        self._removed_prompts.append((self._prompt_indices[done], self._sequences[done], self._lengths[done]))
        self._prompt_indices = self._prompt_indices[remaining]
        self._sequences = self._sequences[remaining]
        self._lengths = self._lengths[remaining]
        self._scores = self._scores[remaining]
        self._is_searching = remaining[remaining]
        return remaining

    def build_output(self) -> Tensor:
        """Return the `num_return_sequences` best sequences of each prompt, in the order of the prompts."""
        count = self._request.strategy.num_return_sequences
        groups = [*self._removed_prompts, (self._prompt_indices, self._sequences, self._lengths)]
        prompt_indices, sequences, lengths = (torch.cat(tensors) for tensors in zip(*groups, strict=True))
        output_width = self._request.prompt_width + int(lengths[:, :count].max())
        return sequences[prompt_indices.argsort(), :count, :output_width].flatten(0, 1)

    def _pad_to_max_length(self, sequences: Tensor) -> Tensor:
        padding_length = self._request.prompt_width + self._request.new_tokens - sequences.shape[-1]
        return pad(sequences, (0, padding_length), value=self._request.pad_token)
