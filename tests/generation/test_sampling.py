import math
from dataclasses import replace

import pytest
import torch
from transformers import TopPLogitsWarper

from nextword_bench.config.strategy import Strategy
from nextword_bench.generation import sampling
from stubs import StubMarkovModel, generate_continuations, make_stub_request

# A non-default value for each strategy keyword. A new keyword must be added here.
STRATEGY_VALUES = {
    "num_beams": 2,
    "num_return_sequences": 2,
    "length_penalty": 2.0,
    "early_stopping": True,
    "repetition_penalty": 2.0,
    "no_repeat_ngram_size": 1,
    "min_new_tokens": 1,
    "forced_bos_token_id": 1,
    "do_sample": True,
    "temperature": 2.0,
    "top_k": 1,
    "top_p": 0.1,
    "min_p": 0.9,
}


def compute_filter_mask(probabilities, **strategy):
    scores = torch.tensor([probabilities]).log()
    return sampling.apply_sampling_filters(scores, Strategy.from_keywords(strategy))[0].isfinite().tolist()


@pytest.mark.parametrize(
    ("probabilities", "strategy", "expected"),
    [
        ([0.6, 0.3, 0.1], {"top_p": 0.7}, [1, 1, 0]),
        ([0.6, 0.3, 0.1], {"top_p": 0.0}, [1, 0, 0]),
        ([0.4, 0.3, 0.2, 0.1], {"top_k": 2, "top_p": 0.5}, [1, 0, 0, 0]),
        ([0.4, 0.25, 0.25, 0.1], {"top_k": 2}, [1, 1, 1, 0]),
        ([0.4, 0.3, 0.2, 0.1], {"top_k": 9}, [1, 1, 1, 1]),
        ([0.4, 0.3, 0.2, 0.1], {"min_p": 0.6}, [1, 1, 0, 0]),
        ([0.4, 0.3, 0.2, 0.1], {"min_p": 0.6, "temperature": 2}, [1, 1, 1, 0]),
    ],
)
def test_filters_keep_expected_tokens(probabilities, strategy, expected):
    assert compute_filter_mask(probabilities, **strategy) == expected


def test_top_p_splits_tie_at_exact_threshold():
    assert sum(compute_filter_mask([0.25] * 4, top_p=0.5)) == 2


@pytest.mark.parametrize("level_count", [3, 30, 10**6], ids=["many ties", "some ties", "no ties"])
def test_top_p_matches_transformers(level_count):
    generator = torch.Generator().manual_seed(level_count)
    for p in (0.0, 0.1, 0.5, 0.9, 0.999):
        for min_tokens_to_keep in (1, 3, 200):
            levels = torch.randint(level_count, (3, 200), generator=generator)
            scores = (levels * 8 / level_count).log_softmax(dim=-1)
            scores[0, ::2] = -torch.inf
            expected = TopPLogitsWarper(p, min_tokens_to_keep=min_tokens_to_keep)(None, scores)
            assert torch.equal(sampling.apply_top_p(scores, p, min_tokens_to_keep), expected)


def test_repetition_penalty_lowers_every_seen_token_once():
    scores = sampling.apply_repetition_penalty(
        torch.tensor([[4.0, -4.0, 4.0]]), torch.tensor([[0, 0, 1]]), 2.0
    )
    assert scores.tolist() == [[2, -8, 4]]


def test_repetition_penalty_ignores_padding():
    # Token 0 is the padding, and wins by a small margin after token 1.
    model = StubMarkovModel([[0, 0, 0], [2.0, 0, 1.5], [0, 1, 0]], end_tokens=(0,))
    assert generate_continuations(model, [[1], [1, 1, 1]], 5, repetition_penalty=1.5) == [[0], [0]]


def test_ngram_ban_masks_only_completions_of_seen_ngrams():
    scores = sampling.ban_repeated_ngrams(torch.zeros(1, 4), torch.tensor([[0, 1, 0, 2, 3, 0]]), 2)
    assert scores.tolist() == [[0, -math.inf, -math.inf, 0]]


@pytest.mark.parametrize("end_tokens", [(), (2,)])
def test_has_history_rules_agrees_with_apply_history_rules(end_tokens):
    scores = torch.ones(1, 3)
    for keyword in Strategy.model_fields:
        request = make_stub_request(StubMarkovModel(scores, end_tokens), [[0]], 2)
        request = replace(request, strategy=Strategy(**{keyword: STRATEGY_VALUES[keyword]}))
        has_changed = not torch.equal(sampling.apply_history_rules(scores, request.tokens, request), scores)
        assert sampling.has_history_rules(request.strategy, end_tokens) == has_changed, keyword


def test_top_k_of_one_is_greedy():
    model = StubMarkovModel(torch.randn(9, 9, generator=torch.Generator().manual_seed(0)))
    expected = generate_continuations(model, [[1], [2]], 9)
    assert generate_continuations(model, [[1], [2]], 9, top_k=1) == expected


def test_samples_follow_filtered_distribution():
    torch.manual_seed(0)
    model = StubMarkovModel(torch.tensor([[0.4, 0.3, 0.2, 0.1]] * 4).log())
    samples = torch.tensor(generate_continuations(model, [[0]] * 20_000, 1, top_k=3))
    frequencies = samples[:, 0].bincount(minlength=4) / 20_000
    assert frequencies.tolist() == pytest.approx([4 / 9, 3 / 9, 2 / 9, 0], abs=0.015)


@pytest.mark.parametrize("uses_fast_path", [True, False])
def test_noise_matches_multinomial(monkeypatch, uses_fast_path):
    if not uses_fast_path:
        monkeypatch.setattr(sampling, "uses_inverse_transform", lambda: False)
    scores = torch.zeros(3, 50257)
    torch.manual_seed(5)
    draws = [sampling.draw_noise(scores, Strategy(do_sample=True)) for _ in range(2)]
    torch.manual_seed(5)
    assert all(torch.equal(noise, scores.clone().exponential_()) for noise in draws)
