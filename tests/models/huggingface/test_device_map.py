"""Tests of models whose weights accelerate splits between memory and disk."""

import pytest
import torch

import nextword_bench as nb
from nextword_bench.models.loader import load_model
from tiny_translators import save_tiny_translator

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="the limits assume no accelerator")

PROMPTS = ["the cat", "the dog sat on the mat and then"]


@pytest.mark.parametrize(
    ("architecture", "limit_mb"), [("gpt2", 0.1), ("llama", 0.09), ("t5", 0.09), ("gpt2", 0.01)]
)
@pytest.mark.slow
def test_disk_offload_gives_same_tokens(get_tiny_model, tmp_path, architecture, limit_mb):
    if architecture == "t5":
        save_tiny_translator("t5", tmp_path)
    directory = str(tmp_path) if architecture == "t5" else get_tiny_model(architecture)
    device = f"auto:{limit_mb}MB"
    model = load_model(directory, device, "float32")
    resident_bytes = sum(parameter.nbytes for parameter in model.module.parameters() if not parameter.is_meta)
    assert resident_bytes <= limit_mb * 1e6 < model.info.size_bytes
    assert ("on cpu" in model.placement, "on disk" in model.placement) == (resident_bytes > 0, True)
    expected = nb.load(directory, "hf").generate(PROMPTS, 4, num_beams=2)
    for decoder in ("hf", "naive", "cached"):
        assert nb.load(directory, decoder, device).generate(PROMPTS, 4, num_beams=2) == expected


@pytest.mark.slow
def test_fast_decoder_rejects_offloaded_weights(get_tiny_model):
    with pytest.raises(nb.UsageError, match="cached"):
        nb.load(get_tiny_model(), "fast", "auto:0.1MB")
