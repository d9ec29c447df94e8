"""Tests of the goodness-of-fit test for samplers, on simulated draws."""

import pytest
import torch

from nextword_bench.config.strategy import Strategy
from nextword_bench.generation.sampling import apply_sampling_filters, apply_top_k
from nextword_bench.verification.distribution_test import DistributionTest


def simulate_draws(strategy, draw_count, seed, apply_fault=torch.clone, is_precise=True):
    """Return a test with draws from `apply_fault(scores)`. The logits follow a power law, as in text."""
    torch.manual_seed(seed)
    logits = -torch.arange(1, 301).log() * (1 + 2 * torch.rand(draw_count, 1))
    scores = apply_sampling_filters(logits, Strategy.parse(strategy))
    tokens = apply_fault(scores).softmax(-1).multinomial(1)[:, 0]
    distribution_test = DistributionTest(seed, is_precise)
    distribution_test.add_step(scores, tokens, torch.arange(draw_count)[:, None], prompt_length=1)
    return distribution_test


def drop_last_kept_token(scores):
    """Simulate a top-p filter that omits the token at which the cumulative probability reaches p."""
    last_index = (scores.isfinite().sum(-1, keepdim=True) - 1).clamp(min=1)
    return scores.scatter(1, last_index, -torch.inf)


@pytest.mark.parametrize("strategy", ["top_p=0.9", "temperature=1.3", "top_k=1", "min_p=0.1,temperature=0.7"])
def test_correct_sampler_passes(strategy):
    for seed, draw_count in enumerate([1, 5, 50, 500] * 8):
        assert simulate_draws(strategy, draw_count, seed).compute_result() == (0, "")


@pytest.mark.parametrize(
    ("apply_fault", "strategy", "cause"),
    [
        (lambda scores: scores / 0.7, "top_p=0.9", "30% too low"),
        (lambda scores: scores / 1.4, "temperature=1.0", "40% too high"),
        (drop_last_kept_token, "top_p=0.8", "one token too few"),
        (lambda scores: apply_top_k(scores, 50), "temperature=1.5", "top_k=50"),
    ],
)
def test_common_fault_is_detected_and_named(apply_fault, strategy, cause):
    for seed in range(3):
        distance, note = simulate_draws(strategy, 1000, seed, apply_fault).compute_result()
        assert distance > 0
        assert note.endswith(cause)


def test_rank_test_detects_a_large_error_in_16_bits():
    distribution_test = simulate_draws("top_p=0.9", 500, 0, lambda scores: scores / 0.3, is_precise=False)
    assert distribution_test.compute_result()[0] > 0.1


def test_reported_detectable_temperature_error_is_detected():
    assert simulate_draws("top_p=0.9", 20, 0).get_detectable_temperature_error() is None
    assert simulate_draws("top_p=0.9", 300, 0).get_detectable_temperature_error() == 0.5
    for seed in range(20):
        assert simulate_draws("top_p=0.9", 300, seed, lambda scores: scores / 0.5).compute_result()[0] > 0
