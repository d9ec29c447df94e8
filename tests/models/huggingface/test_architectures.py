"""Tests of checkpoints that differ from GPT-2's in their caches, their files or their tokenizers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import nextword_bench as nb
from decoder_checks import LONG_PROMPT, check_against_generate
from nextword_bench.errors import UnsupportedError
from nextword_bench.models.huggingface.hub import compute_revision
from nextword_bench.models.loader import load_model
from tiny_models import save_tiny_model

# Sliding and full attention alternate, with different head sizes. The last two layers reuse the KV cache.
GEMMA_SETTINGS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "sliding_window": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 280,
    "hidden_size_per_layer_input": 8,
}


@pytest.fixture
def model_directory(get_tiny_model, tmp_path):
    return shutil.copytree(get_tiny_model(), tmp_path / "snapshots" / "last")


def negate_one_weight(source, destination):
    """Copy the safetensors file `source` with one matrix of the second layer negated."""
    weights = {name: tensor.clone() for name, tensor in load_file(source).items()}
    weights["transformer.h.1.attn.c_proj.weight"].neg_()
    save_file(weights, destination, {"format": "pt"})


@pytest.mark.slow
def test_mixed_layer_types_match_generate_in_tokens_and_cache_size(tmp_path):
    save_tiny_model("gemma4_text", tmp_path, **GEMMA_SETTINGS)
    model = load_model(str(tmp_path), "cpu", "float32")
    for seed in range(4):
        check_against_generate(model, seed)
    for length in (3, 20):
        cache = model.module(torch.ones(1, length, dtype=torch.long), use_cache=True)[model.cache_argument]
        cached_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers[:2])
        # The module caches a full window minus one position, which the next step fills.
        assert model.info.compute_cache_bytes(length) == cached_bytes + (length > 6) * 2 * 2 * 8 * 4


@pytest.mark.parametrize("extra_capacity", [0, 8])
def test_longrope_logits_of_one_pass_match_stepwise_logits(tmp_path, extra_capacity):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    save_tiny_model("phi3", tmp_path, rope_parameters=rope, original_max_position_embeddings=8, **sizes)
    model = load_model(str(tmp_path), "cpu", "float32")
    tokens = torch.arange(5, 17)[None]
    with torch.inference_mode():
        expected = torch.cat(
            [model.module(tokens[:, :length]).logits[:, -1:] for length in range(4, 13)], dim=1
        )
        torch.testing.assert_close(
            model.create_state(torch.ones_like(tokens), extra_capacity).forward_tokens(
                tokens, logits_to_keep=9
            ),
            expected,
        )


def test_hybrid_model_reports_no_cache_layers(tmp_path):
    save_tiny_model("lfm2", tmp_path, num_key_value_heads=2, layer_types=["conv", "full_attention"])
    assert load_model(str(tmp_path), "cpu", "float32").info.cache_layers == ()


@pytest.mark.parametrize("architecture", ["bert", "xlnet"])
def test_bidirectional_model_is_rejected(model_directory, architecture):
    (model_directory / "config.json").write_text(json.dumps({"model_type": architecture}))
    with pytest.raises(nb.UsageError, match="not a causal language model"):
        nb.load(model_directory)


@pytest.mark.slow
def test_recurrent_gemma_rejects_caching_and_padding(tmp_path):
    save_tiny_model("recurrent_gemma", tmp_path, num_hidden_layers=3, num_key_value_heads=2, lru_width=32)
    with pytest.raises(UnsupportedError, match="its state"):
        nb.load(tmp_path).generate("Hi", 3)
    with pytest.raises(UnsupportedError, match="cannot ignore padding"):
        nb.load(tmp_path, "naive").generate(["Hi", LONG_PROMPT], 3)
    assert nb.load(tmp_path, "naive").generate(LONG_PROMPT, 3) == nb.load(tmp_path, "hf").generate(
        LONG_PROMPT, 3
    )


def test_generate_modes_that_the_model_cannot_use_are_rejected(get_tiny_model, tmp_path):
    save_tiny_model("openai-gpt", tmp_path)
    for decoder in ("hf-compiled", "hf-lookup"):
        with pytest.raises(UnsupportedError, match="takes none"):
            nb.load(tmp_path, decoder).generate("Hi", 3)
    with pytest.raises(UnsupportedError, match="offloaded weights"):
        nb.load(get_tiny_model(), "hf-compiled", device="auto:0.01MB").generate("Hi", 3)


def test_revision_changes_with_one_middle_layer(model_directory, tmp_path):
    save_tiny_model(
        "gpt2", model_directory, n_embd=128
    )  # so that the layer is far from both ends of the file
    original_revision = compute_revision(model_directory)
    assert original_revision == compute_revision(shutil.copytree(model_directory, tmp_path / "duplicate"))
    negate_one_weight(tmp_path / "duplicate" / "model.safetensors", model_directory / "model.safetensors")
    assert compute_revision(model_directory) != original_revision


@pytest.mark.slow
def test_fast_ignores_weight_files_that_transformers_ignores(model_directory):
    negate_one_weight(model_directory / "model.safetensors", model_directory / "model_variant.safetensors")
    assert nb.load(model_directory, "fast").generate(LONG_PROMPT, 12) == nb.load(
        model_directory, "hf"
    ).generate(LONG_PROMPT, 12)


def test_truncated_weight_index_raises_usage_error(model_directory):
    (model_directory / "model.safetensors").unlink()
    (model_directory / "model.safetensors.index.json").write_text('{"weight_map": {"a"')
    with pytest.raises(nb.UsageError, match="no complete safetensors weights"):
        nb.load(model_directory)


def test_pad_token_without_embedding_is_ignored(get_tiny_model, model_directory):
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(model_directory)
    assert nb.load(model_directory).generate(["Hi", LONG_PROMPT], 5) == nb.load(get_tiny_model()).generate(
        ["Hi", LONG_PROMPT], 5
    )
