"""The four cases of guard_check.py as pytest-benchmark tests, to compare false-alarm rates."""

import pytest
import torch

from decoders import greedy
from nextword_bench.config.strategy import Strategy
from nextword_bench.data.default_corpus import read_split
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.generation.request import GenerationRequest, ignore_step
from nextword_bench.models.loader import load_model


@pytest.fixture(scope="module")
def model():
    return load_model("distilgpt2", "cpu", "float32")


@pytest.mark.parametrize(
    ("decoder_name", "strategy"),
    [
        (f"{greedy.__file__}:decode", "greedy"),
        ("hf", "greedy"),
        ("cached", "top_k=50"),
        ("cached", "top_p=0.9"),
    ],
)
def test_decode_latency(benchmark, model, decoder_name, strategy):
    prompt = model.tokenizer.encode(" ".join(read_split("test")[:9]))[:32]
    request = GenerationRequest.from_prompts(model, [prompt], 16, Strategy.parse(strategy), stop_at_eos=False)
    with torch.inference_mode():
        assert benchmark(make_decoder(decoder_name, model), request, ignore_step).shape == (1, 48)
