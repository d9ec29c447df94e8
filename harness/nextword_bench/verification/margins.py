"""Computes the margins, in logits, between a decoder's tokens and the reference's after the same prefix."""

import math
from collections.abc import Sequence

from torch import Tensor

from nextword_bench.config.strategy import Strategy
from nextword_bench.generation.beam_search import compute_beam_scores
from nextword_bench.generation.request import GenerationRequest
from nextword_bench.generation.rescoring import rescore_continuations
from nextword_bench.generation.sampling import apply_sampling_filters
from nextword_bench.models.protocol import Model


def compute_greedy_margins(scores: Tensor, tokens: Tensor) -> Tensor:
    """Return each row's best score minus the score of its token."""
    return scores.amax(dim=-1) - _gather_scores(scores, tokens)


def compute_sampling_margins(
    scores: Tensor, tokens: Tensor, noise: Tensor, strategy: Strategy, tolerance: float
) -> Tensor:
    """Return, for each row, how much higher its token's score must be to be sampled under `noise`.

    Rounding can move a token across a filter's cutoff, so only tokens at least `tolerance` above it count.
    """
    is_kept = apply_sampling_filters(scores, _shift_cutoffs(strategy, -tolerance)).isfinite()
    best_filtered_score = scores.masked_fill(is_kept, -math.inf).amax(dim=-1, keepdim=True)
    keys = scores - noise.log() * strategy.temperature
    best_key = keys.masked_fill(scores <= best_filtered_score + tolerance, -math.inf).amax(dim=-1)
    margins = (best_key - _gather_scores(keys, tokens)).clamp(min=0)
    return margins.maximum(compute_filter_margins(scores, tokens, strategy, tolerance))


def compute_filter_margins(scores: Tensor, tokens: Tensor, strategy: Strategy, tolerance: float) -> Tensor:
    """Return how far each row's token is below the filters' cutoff, or 0 if it can be sampled."""
    is_kept = apply_sampling_filters(scores, _shift_cutoffs(strategy, tolerance)).isfinite()
    return (scores.masked_fill(~is_kept, math.inf).amin(dim=-1) - _gather_scores(scores, tokens)).clamp(min=0)


def compute_beam_margins(
    model: Model,
    request: GenerationRequest,
    actual_rows: Sequence[list[int]],
    expected_rows: Sequence[list[int]],
) -> list[float]:
    """Return the difference between the scores of each row's two results, as a sequence log-probability."""
    penalty = request.strategy.length_penalty

    def compute_scores(rows: Sequence[list[int]]) -> Tensor:
        steps = rescore_continuations(model, request, rows)
        sums = sum(
            step.gather_token_scores(compute_beam_scores(step.logits, step.history, request))
            for step in steps
        )
        return sums / request.tokens.new_tensor([len(row) for row in rows]) ** penalty

    lengths = request.tokens.new_tensor([len(row) for row in expected_rows]).float()
    return ((compute_scores(actual_rows) - compute_scores(expected_rows)).abs() * lengths**penalty).tolist()


def _gather_scores(scores: Tensor, tokens: Tensor) -> Tensor:
    return scores.gather(1, tokens[:, None])[:, 0]


def _shift_cutoffs(strategy: Strategy, logit_error: float) -> Strategy:
    """Return `strategy` with the top-p and min-p cutoffs moved as far as `logit_error` could move them."""
    odds = math.exp(max(-30, min(30, logit_error / strategy.temperature)))
    top_p = strategy.top_p * odds / (strategy.top_p * (odds - 1) + 1)
    return strategy.model_copy(update={"top_p": top_p, "min_p": min(1, strategy.min_p / odds)})
