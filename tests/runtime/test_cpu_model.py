"""Tests of the CPU kernels of `fast` against `generate`, on random models."""

import gc
import os
import random
import shutil
import subprocess
import sys
import weakref
from functools import cache

import pytest
import torch

import nextword_bench as nb
from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.errors import UsageError
from nextword_bench.generation.request import GenerationRequest
from nextword_bench.models.huggingface import kv_cache
from nextword_bench.models.loader import load_model
from nextword_bench.runtime import cpu_model, threads
from nextword_bench.runtime.architectures import ARCHITECTURES
from project_paths import SUPPORT_DIRECTORY
from runtime_checks import assert_matches_generate
from runtime_models import save_varied_model
from tiny_models import POSITIONS

pytestmark = pytest.mark.slow

GENERIC_CPU_SCRIPT = """
import sys
from numba import config

config.CPU_FEATURES = "+avx512f" if sys.argv[1] == "32" else ""
from nextword_bench.runtime.cpu_tiles import PANEL_WIDTH
config.CPU_FEATURES = ""
assert PANEL_WIDTH == int(sys.argv[1])

from nextword_bench.decoders.factory import make_decoder
from nextword_bench.models.loader import load_model
from runtime_checks import assert_matches_generate

for index, directory in enumerate(sys.argv[2:]):
    model = load_model(directory, "cpu", "float32")
    decoder = make_decoder("fast", model)
    assert_matches_generate(model, decoder, range(3 * index, 3 * index + 3), max_length=50)
"""
# These checkpoints are stored in bfloat16, so that both formats of the weights are tested.
BFLOAT16_ARCHITECTURES = ("llama", "mistral", "qwen3")


@pytest.fixture(scope="module")
def get_varied_model(tmp_path_factory):
    @cache
    def save_model(architecture):
        dtype = torch.bfloat16 if architecture in BFLOAT16_ARCHITECTURES else torch.float32
        return save_varied_model(architecture, tmp_path_factory.mktemp(architecture), dtype)

    return save_model


@pytest.fixture(scope="module")
def model(get_varied_model):
    return load_model(get_varied_model("qwen3"), "cpu", "float32")


@pytest.fixture
def set_thread_count():
    previous_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_count)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tokens_match_generate_under_random_strategies(get_varied_model, architecture):
    model = load_model(get_varied_model(architecture), "cpu", "float32")
    decoder, first_seed = make_decoder("fast", model), 20 * list(ARCHITECTURES).index(architecture)
    assert_matches_generate(model, decoder, range(first_seed, first_seed + 20))
    stats = decoder.speculation_stats
    assert 0.5 < stats.accepted_count / stats.proposed_count <= 1


def test_tokens_match_generate_across_pages_chunks_and_pool_growth(model, monkeypatch):
    monkeypatch.setattr(kv_cache, "_RESERVE_POSITIONS", 2)
    monkeypatch.setattr(cpu_model, "_MAX_CHUNK_TOKENS", 18)
    assert_matches_generate(model, make_decoder("fast", model), range(100, 116), max_length=60)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *((architecture, {}) for architecture in ARCHITECTURES),
        ("gpt2", {"n_embd": 200, "n_head": 5, "n_layer": 1, "tie_word_embeddings": True}),
        ("gpt2", {"layer_norm_epsilon": 0.1, "scale_attn_weights": False, "reorder_and_upcast_attn": True}),
        ("llama", {"num_attention_heads": 9, "num_key_value_heads": 1, "intermediate_size": 401}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}}),
        ("mistral", {"sliding_window": 37, "head_dim": 34}),
    ],
)
def test_exact_and_draft_logits_match_the_module(tmp_path, architecture, settings):
    dtype = torch.bfloat16 if settings else torch.float32
    model = load_model(save_varied_model(architecture, tmp_path, dtype, **settings), "cpu", "float32")
    prompts = [random.Random(length).choices(range(280), k=length) for length in (70, 9, 33)]
    request = GenerationRequest.from_prompts(model, prompts, 1, Strategy(), stop_at_eos=False)
    with torch.inference_mode():
        expected = model.create_state(request.mask, 0).forward_tokens(request.tokens, logits_to_keep=9)
        state = make_decoder("fast", model).model.create_state(request.mask, 0)
        torch.testing.assert_close(state.forward_tokens(request.tokens, 9), expected, atol=2e-4, rtol=0)
        state.rollback_tokens(3)
        draft_error = state.draft_tokens(request.tokens[:, -3:]) - expected[:, -3:]
    assert 1e-4 < draft_error.square().mean().sqrt() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("architecture", "dtype", "bytes_per_weight"),
    [("llama", "float32", 2), ("qwen2", "float32", 4), ("qwen2", "bfloat16", 2), ("qwen2", "float16", 4)],
)
def test_only_bfloat16_values_are_stored_in_16_bits(get_varied_model, architecture, dtype, bytes_per_weight):
    model = load_model(get_varied_model(architecture), "cpu", dtype)
    tokens = torch.arange(20)[None]
    decoder = make_decoder("fast", model)
    assert ("computed in float32" in decoder.get_note()) == (dtype != "float32")
    packed_model = decoder.model
    assert set(4 * packed_model.weights.target.matrices["row_words"] // cpu_model.PANEL_WIDTH) == {
        bytes_per_weight
    }
    with torch.inference_mode():
        logits = packed_model.create_state(torch.ones_like(tokens), 0).forward_tokens(tokens, 20)
        torch.testing.assert_close(logits, model.module.float()(tokens).logits, atol=2e-4, rtol=0)


def test_module_is_freed_and_is_reloaded_only_from_the_same_files(get_varied_model, tmp_path):
    directory = shutil.copytree(get_varied_model("llama"), tmp_path / "model")
    model = load_model(str(directory), "cpu", "float32")
    weight = weakref.ref(model.module.lm_head.weight)
    decoder = make_decoder("fast", model)
    gc.collect()
    assert weight() is None
    assert_matches_generate(model, decoder, range(1))
    model.release_module()
    save_varied_model("qwen2", directory)
    with pytest.raises(UsageError, match="have changed since it was loaded"):
        model.module.eval()


@pytest.mark.parametrize(("token_id", "length"), [(-1, 1), (10**6, 1), (0, POSITIONS + 1)])
def test_invalid_input_raises_before_the_kernels_read_it(get_varied_model, token_id, length):
    packed_model = make_decoder("fast", load_model(get_varied_model("gpt2"), "cpu", "float32")).model
    with pytest.raises(IndexError):
        packed_model.create_state(torch.ones(1, length), 0).forward_tokens(torch.full((1, length), token_id))


def test_logits_are_independent_of_batch_and_thread_count(model, set_thread_count):
    packed_model, tokens = make_decoder("fast", model).model, torch.arange(120).view(3, 40)
    set_thread_count(1)
    state = packed_model.create_state(torch.ones(1, 1), extra_capacity=39)
    expected = torch.cat([state.forward_tokens(column) for column in tokens[2:].split(1, dim=1)], dim=1)
    for thread_count in (2, 5):
        set_thread_count(thread_count)
        state = packed_model.create_state(torch.ones(3, 40), extra_capacity=0)
        assert torch.equal(state.forward_tokens(tokens, logits_to_keep=40)[2:], expected)


def test_tokens_match_generate_without_openmp(model, monkeypatch, set_thread_count):
    monkeypatch.setattr(threads, "_find_openmp_address", lambda: None)
    set_thread_count(2)
    assert_matches_generate(model, make_decoder("fast", model), range(10))


def test_generation_reaches_the_last_position(get_tiny_model):
    prompt = "z" * (POSITIONS - 4)
    actual, expected = (
        nb.load(get_tiny_model(), name).generate(prompt, 4, ignore_eos=True) for name in ("fast", "hf")
    )
    assert actual == expected


def test_tokens_match_generate_with_the_other_tile_shape(get_varied_model):
    """The kernels are compiled for no vector extension, with the panel width that this CPU does not use."""
    panel_width = {16: "32", 32: "16"}[cpu_model.PANEL_WIDTH]
    subprocess.run(
        [sys.executable, "-c", GENERIC_CPU_SCRIPT, panel_width, *map(get_varied_model, ARCHITECTURES)],
        cwd=SUPPORT_DIRECTORY,
        env=os.environ | {"NUMBA_CPU_NAME": "generic"},
        check=True,
    )
