"""Tests of `cached` and `naive` against `generate`, on small random models."""

import subprocess
import sys
from functools import cache

import pytest
import torch

from decoder_checks import check_against_generate
from nextword_bench.models.huggingface import kv_cache
from nextword_bench.models.loader import load_model
from project_paths import STORED_DIRECTORY
from tiny_models import ARCHITECTURES

load_cached_model = cache(load_model)

CREATE_FOR_CUDA_LSTM = """
import sys
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.models.loader import load_model

model = load_model(sys.argv[1], "cpu", "float32")
model.device = "cuda:0"
assert make_decoder("cached", model).model is model
assert "transformers" not in sys.modules
"""


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 80), marks=pytest.mark.slow)], ids=str)
def test_gpt2_matches_generate_under_random_strategies(get_tiny_model, seeds):
    for seed in seeds:
        check_against_generate(load_cached_model(get_tiny_model(), "cpu", "float32"), seed)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", sorted(ARCHITECTURES.keys() - {"gpt2"}))
def test_other_architectures_match_generate(get_tiny_model, architecture):
    for seed in range(15):
        check_against_generate(load_cached_model(get_tiny_model(architecture), "cpu", "float32"), seed)


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_matches_generate_under_random_strategies(get_tiny_model):
    for seed in range(50):
        check_against_generate(load_cached_model(get_tiny_model(), "cuda", "float32"), seed)


@pytest.mark.slow
def test_kv_cache_keeps_contents_when_it_grows(get_tiny_model, monkeypatch):
    monkeypatch.setattr(kv_cache, "_RESERVE_POSITIONS", 2)
    for seed in range(15):
        check_against_generate(load_cached_model(get_tiny_model(), "cpu", "float32"), seed)


@pytest.mark.slow
def test_cuda_lstm_does_not_import_transformers():
    command = [sys.executable, "-c", CREATE_FOR_CUDA_LSTM, STORED_DIRECTORY / "lstm-1" / "char"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
