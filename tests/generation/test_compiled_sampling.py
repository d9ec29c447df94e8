"""Tests of the compiled sampling shortcut against the sampling filters."""

import random

import pytest
import torch

from nextword_bench.config.strategy import Strategy
from nextword_bench.generation.compiled_sampling import CompiledSamplingBatch
from nextword_bench.generation.request import GenerationRequest
from nextword_bench.generation.sampling import draw_uniforms
from nextword_bench.generation.sequence_batch import SequenceBatch
from nextword_bench.runtime.cpu_sampling import UNDECIDED, find_sample

pytestmark = pytest.mark.slow

SETTINGS = {
    "temperature": [1, 0.01, 0.7, 3],
    "top_k": [0, 0, 1, 3, 50],
    "top_p": [1, 1, 0.01, 0.5, 0.9],
    "min_p": [0, 0, 0.05, 1],
}


def test_shortcut_samples_the_same_tokens_with_ties_and_masks():
    for seed in range(1500):
        generator = random.Random(seed)
        strategy = Strategy(do_sample=True, **{name: generator.choice(row) for name, row in SETTINGS.items()})
        torch.manual_seed(seed)
        scores = torch.randn(2, generator.choice([2, 9, 700])) * generator.choice([0.1, 3, 40]) - 100
        if seed % 2:
            scores.round_()
        scores[:, 1 :: generator.choice([2, 1000])] = -torch.inf
        prompt = torch.zeros(2, 1, dtype=torch.long)
        request = GenerationRequest(prompt, prompt + 1, 1, strategy, (), pad_token=0)
        results = []
        for batch_class in (SequenceBatch, CompiledSamplingBatch):
            torch.manual_seed(seed)
            tokens = batch_class(request).select_next_tokens(scores, prompt)
            results.append((tokens.tolist(), torch.rand(1).item()))
        assert results[0] == results[1], seed


def test_shortcut_decides_distinct_scores_and_defers_a_tie_at_the_cutoff():
    torch.manual_seed(0)
    scores, uniforms = (torch.randn(50, 5000) * 3).numpy(), draw_uniforms([50, 5000]).numpy()
    for row, row_uniforms in zip(scores, uniforms, strict=True):
        assert find_sample(row, float(row.max()), row_uniforms, 1.0, 0, 0.9, 0.0) != UNDECIDED
    assert find_sample(scores[0] * 0, 0.0, uniforms[0], 1.0, 0, 0.9, 0.0) == UNDECIDED
