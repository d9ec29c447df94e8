"""A compiled shortcut to the sampled token, which sorts nothing and computes few logarithms.

A sample is the token with the largest ratio of probability to Exp(1) noise, of those that the filters keep.
So it suffices to find the best ratio, test that one token against the filters, and repeat if it fails.
"""

import math
from typing import Any

import numpy as np

from nextword_bench.runtime.cpu_kernels import F32, compile_kernel, compile_with_flags, compute_exp
from nextword_bench.runtime.cpu_layout import Array
from nextword_bench.system.numba_cache import cached_njit

UNDECIDED = -1
_MARGIN = 2e-5  # exceeds the rounding errors of this computation and of torch's


@cached_njit(dependencies=["cpu_kernels"], is_self_contained=True, nogil=True, error_model="numpy")
def find_sample(
    scores: Array,
    max_score: float,
    uniforms: Array,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> int:
    """Return the token that `generate` samples from `scores`, or `UNDECIDED` if ties or rounding decide it.

    Its noise is `-log(1 - uniforms)`. `top_p` applies to all of `scores`, and not to their `top_k` highest.
    """
    weights = np.empty(len(scores), np.float32)  # proportional to the probabilities, and at most 1
    total = _compute_weights(scores, F32(max_score), F32(1 / temperature), weights)
    if not total >= 1:  # a score is NaN or +inf, or all are -inf
        return UNDECIDED
    excluded_score = F32(-np.inf)
    while True:
        token = _find_best_ratio(scores, weights, uniforms, excluded_score)
        if token == UNDECIDED:
            return UNDECIDED
        higher_count, higher_weight, tied_weight = _sum_higher_scores(scores, weights, scores[token])
        # The share of the probability that precedes the token depends on the order of tied scores.
        min_share, max_share = higher_weight / total, (higher_weight + tied_weight - weights[token]) / total
        fails_top_p = top_p < 1 and min_share > top_p + _MARGIN
        if 0 < top_k <= higher_count or fails_top_p or weights[token] < min_p * (1 - _MARGIN):
            excluded_score = scores[token]  # every lower score fails too
            continue
        passes_top_p = top_p >= 1 or max_share < top_p - _MARGIN
        return token if passes_top_p and weights[token] > min_p * (1 + _MARGIN) else UNDECIDED


@compile_kernel
def _compute_weights(scores: Array, max_score: float, scale: float, weights: Array) -> Any:
    total = F32(0)
    for i in range(len(scores)):
        weights[i] = compute_exp((scores[i] - max_score) * scale)
        total += weights[i]
    return total


@compile_with_flags()
def _find_best_ratio(scores: Array, weights: Array, uniforms: Array, excluded_score: float) -> int:
    """Return the token with the largest ratio of weight to noise, among those above `excluded_score`."""
    best_token, best_ratio, contending_ratio, has_tie = UNDECIDED, 0.0, 0.0, False
    for i in range(len(scores)):
        # The noise is at least the uniform value, which rules out almost every token without a logarithm.
        if weights[i] > contending_ratio * uniforms[i] and scores[i] > excluded_score:
            ratio = weights[i] / -math.log1p(-uniforms[i])
            if ratio > contending_ratio:
                has_tie = ratio < best_ratio * (1 + _MARGIN)
                if ratio > best_ratio:
                    best_token, best_ratio, contending_ratio = i, ratio, ratio * (1 - _MARGIN)
    return UNDECIDED if has_tie else best_token


@compile_kernel
def _sum_higher_scores(scores: Array, weights: Array, score: float) -> tuple[float, float, float]:
    """Return the number and the total weight of the tokens above `score`, and the weight of those at it."""
    higher_count = higher_weight = tied_weight = F32(0)
    for i in range(len(scores)):
        weight = weights[i]
        higher_count += F32(1) if scores[i] > score else F32(0)
        higher_weight += weight if scores[i] > score else F32(0)
        tied_weight += weight if scores[i] == score else F32(0)
    return higher_count, higher_weight, tied_weight
