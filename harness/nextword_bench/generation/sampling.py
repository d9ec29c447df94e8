"""Logits processors and token selection, as pure functions of scores, history and noise.

Scores are float32 tensors of shape [rows, vocabulary]. Each function rounds and breaks ties as `generate`
does, and they are applied in its order, so the same seed gives the same tokens. On the CPU they use numpy,
which sorts, selects and compares several times as fast as torch.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from nextword_bench.config.strategy import Strategy
from nextword_bench.generation.request import GenerationRequest


def apply_repetition_penalty(scores: Tensor, seen_tokens: Tensor, penalty: float) -> Tensor:
    """Divide the positive scores of `seen_tokens` by `penalty`, and multiply the negative ones by it."""
    seen_scores = scores.gather(1, seen_tokens)
    penalized_scores = torch.where(seen_scores < 0, seen_scores * penalty, seen_scores / penalty)
    return scores.scatter(1, seen_tokens, penalized_scores)


def ban_repeated_ngrams(scores: Tensor, history: Tensor, ngram_size: int) -> Tensor:
    """Mask each token that would complete an n-gram that its row of `history` already contains."""
    if history.shape[1] < ngram_size:
        return scores
    ngrams = history.unfold(1, ngram_size, 1)
    current_prefix = history[:, None, history.shape[1] - ngram_size + 1 :]
    upper_bounds = torch.where((ngrams[..., :-1] == current_prefix).all(dim=-1), -math.inf, math.inf)
    return scores.scatter_reduce(1, ngrams[..., -1], upper_bounds, "amin")


def apply_top_k(scores: Tensor, k: int) -> Tensor:
    """Keep the `k` highest scores, and any score that ties with the lowest of them."""
    return _mask_below(scores, _find_kth_largest(scores, k))


def apply_top_p(scores: Tensor, p: float, min_tokens_to_keep: int = 1) -> Tensor:
    """Keep the smallest set of the most likely tokens whose probabilities sum to at least `p`."""
    # On the CPU, sorting the values is 15 times as fast as sorting with indices. The indices are needed
    # only if the cutoff falls between equal scores.
    if scores.is_cpu:
        sorted_scores, order = torch.from_numpy(np.sort(scores.numpy())), None
    else:
        sorted_scores, order = scores.sort()
    cumulative = sorted_scores.softmax(dim=-1).cumsum(dim=-1)[:, :-min_tokens_to_keep]
    if order is None:
        removable_mass = cumulative.new_full((len(cumulative), 1), 1 - p)
        cutoff = torch.searchsorted(cumulative.contiguous(), removable_mass, right=True)
        threshold = sorted_scores.gather(1, cutoff)
        splits_tie = (cutoff > 0) & (sorted_scores.gather(1, (cutoff - 1).clamp(min=0)) == threshold)
        if not splits_tie.any():
            return _mask_below(scores, threshold)
        order = scores.sort().indices
    is_removed = pad(cumulative <= 1 - p, (0, scores.shape[1] - cumulative.shape[1]))
    return scores.masked_fill(is_removed.scatter(1, order, is_removed), -math.inf)


def apply_min_p(scores: Tensor, p: float, min_tokens_to_keep: int = 1) -> Tensor:
    """Keep the tokens that are at least `p` times as likely as the most likely token."""
    probabilities = scores.softmax(dim=-1)
    threshold = p * probabilities.amax(dim=-1, keepdim=True)
    if min_tokens_to_keep > 1:
        threshold = threshold.minimum(_find_kth_largest(probabilities, min_tokens_to_keep))
    return scores.masked_fill(probabilities < threshold, -math.inf)


def has_history_rules(strategy: Strategy, end_tokens: Sequence[int]) -> bool:
    """Return whether `apply_history_rules` can change any score. The two must list the same rules."""
    bans_end_tokens = strategy.min_new_tokens > 0 and len(end_tokens) > 0
    return strategy.repetition_penalty != 1 or strategy.no_repeat_ngram_size > 0 or bans_end_tokens


def apply_history_rules(scores: Tensor, history: Tensor, request: GenerationRequest) -> Tensor:
    """Apply the rules that depend on `history`, which holds the padded prompt and the new tokens so far."""
    strategy = request.strategy
    generated_count = history.shape[1] - request.prompt_width
    if strategy.repetition_penalty != 1:
        is_token = pad(request.mask, (0, generated_count), value=1).bool()
        seen_tokens = torch.where(is_token, history, history[:, -1:])  # padding is not penalized
        scores = apply_repetition_penalty(scores, seen_tokens, strategy.repetition_penalty)
    if strategy.no_repeat_ngram_size:
        scores = ban_repeated_ngrams(scores, history, strategy.no_repeat_ngram_size)
    if generated_count < strategy.min_new_tokens and request.end_tokens:
        scores = scores.clone()
        for token in request.end_tokens:
            scores[:, token] = -math.inf
    return scores


def apply_sampling_filters(scores: Tensor, strategy: Strategy, min_tokens_to_keep: int = 1) -> Tensor:
    """Apply the temperature, top-k, top-p and min-p settings of `strategy`, in that order."""
    if strategy.temperature != 1:
        scores = scores / strategy.temperature
    if strategy.top_k:
        scores = apply_top_k(scores, max(strategy.top_k, min_tokens_to_keep))
    if strategy.top_p < 1:
        scores = apply_top_p(scores, strategy.top_p, min_tokens_to_keep)
    if strategy.min_p:
        scores = apply_min_p(scores, strategy.min_p, min_tokens_to_keep)
    return scores


def draw_noise(scores: Tensor, strategy: Strategy) -> Tensor | None:
    """Draw the Exp(1) noise that `torch.multinomial` would draw for `scores`. Return None unless sampling."""
    if not strategy.do_sample:
        return None
    if scores.is_cpu and uses_inverse_transform():
        return _draw_by_inverse_transform(scores.shape)
    return scores.new_empty(scores.shape).exponential_()


def select_tokens(scores: Tensor, noise: Tensor | None) -> Tensor:
    """Return one token per row: the argmax or, given Exp(1) `noise`, a sample from the softmax."""
    keys = scores if noise is None else scores.softmax(dim=-1).div_(noise)
    return torch.from_numpy(keys.numpy().argmax(axis=-1)) if keys.is_cpu else keys.argmax(dim=-1)


def draw_uniforms(shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
    return torch.rand(shape, dtype=torch.double, generator=generator)


def convert_to_noise(uniforms: Tensor) -> Tensor:
    return uniforms.neg().log1p_().float().neg_()


def _draw_by_inverse_transform(shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
    """Draw the same values as `exponential_` on the CPU, whose logarithm is not vectorized."""
    return convert_to_noise(draw_uniforms(shape, generator))


@cache
def uses_inverse_transform() -> bool:
    """Return whether `exponential_` matches `_draw_by_inverse_transform`. torch does not guarantee it."""
    actual_generator, expected_generator = (torch.Generator().manual_seed(0) for _ in range(2))
    actual = _draw_by_inverse_transform([999], actual_generator)
    expected = torch.empty(999).exponential_(generator=expected_generator)
    has_equal_state = torch.equal(actual_generator.get_state(), expected_generator.get_state())
    return has_equal_state and torch.equal(actual, expected)


def _mask_below(scores: Tensor, threshold: Tensor) -> Tensor:
    if scores.is_cpu:
        return torch.from_numpy(np.where(scores.numpy() < threshold.numpy(), -np.inf, scores.numpy()))
    return scores.masked_fill(scores < threshold, -math.inf)


def _find_kth_largest(scores: Tensor, k: int) -> Tensor:
    k = min(k, scores.shape[-1])
    if scores.is_cpu:
        return torch.from_numpy(np.partition(scores.numpy(), -k)[:, -k, None])
    return scores.topk(k).values[:, -1:]
