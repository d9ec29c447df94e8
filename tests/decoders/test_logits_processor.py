"""Tests of `GenerationRequest.logits_processor` in the built-in decoders and in custom ones."""

from dataclasses import replace

import pytest
import torch

from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.generation.request import GenerationRequest, ignore_step
from nextword_bench.models.loader import load_model
from run_helpers import get_custom_decoder


@pytest.mark.parametrize("strategy", ["greedy", "top_k=3", "num_beams=2"])
@pytest.mark.parametrize(
    "decoder",
    [
        "cached",
        "naive",
        pytest.param("fast", marks=pytest.mark.slow),
        "hf",
        get_custom_decoder("forward_keywords"),
    ],
)
def test_logits_processor_forces_tokens(get_tiny_model, decoder, strategy):
    def force_sequence_length(input_ids, scores):
        forced_scores = torch.full_like(scores, -1e4)
        forced_scores[:, input_ids.shape[1]] = 0
        return forced_scores

    model = load_model(get_tiny_model(), "cpu", "float32")
    request = GenerationRequest.from_prompts(model, [[7, 8, 9], [5]], 4, Strategy.parse(strategy), False)
    request = replace(request, logits_processor=force_sequence_length)
    with torch.inference_mode():
        output = make_decoder(decoder, model)(request, ignore_step)
    assert request.extract_continuations(output) == [[3, 4, 5, 6]] * 2
