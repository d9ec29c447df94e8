"""Tests of `nb.load(...).generate` under each decoder, on a small random model."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch

import nextword_bench as nb
from decoder_checks import LONG_PROMPT
from nextword_bench.models.loader import load_model
from tiny_models import POSITIONS


@pytest.fixture(scope="module")
def get_predictor(get_tiny_model):
    return cache(lambda decoder: nb.load(get_tiny_model(), decoder))


@pytest.mark.parametrize("decoder", ["cached", "naive", "hf", "hf-nocache"])
@pytest.mark.parametrize("prompts", [["Hi", LONG_PROMPT], [LONG_PROMPT, "Hi"], ["", "Hello"]])
def test_batched_rows_match_single_prompt_calls(get_predictor, decoder, prompts):
    expected = [get_predictor("hf").generate(prompt, 20)[0] for prompt in prompts]
    assert get_predictor(decoder).generate(prompts, 20) == expected


def test_prompt_lookup_returns_greedy_tokens(get_predictor):
    expected = get_predictor("cached").generate(LONG_PROMPT, 30)
    assert get_predictor("hf-lookup").generate(LONG_PROMPT, 30) == expected


def test_beam_logprobs_match_generate_sequence_scores(get_tiny_model, get_predictor):
    strategy = {"num_beams": 4, "num_return_sequences": 4}
    model = load_model(get_tiny_model(), "cpu", "float32")
    expected = model.module.generate(
        torch.tensor([model.tokenizer.encode(LONG_PROMPT)]),
        max_new_tokens=20,
        return_dict_in_generate=True,
        output_scores=True,
        **strategy,
    )
    completions = get_predictor("cached").generate(LONG_PROMPT, 20, ignore_eos=True, **strategy)
    logprobs = [completion.logprob for completion in completions]
    assert logprobs == pytest.approx(expected.sequences_scores.tolist(), abs=1e-4)


@pytest.mark.parametrize("decoder", ["cached", "hf"])
def test_top_p_implies_no_default_top_k(get_predictor, decoder):
    completions = get_predictor(decoder).generate(
        "Hi", 1, top_p=0.9, temperature=50, num_return_sequences=2000, seed=0
    )
    assert len({completion.tokens[0] for completion in completions}) > 200


@pytest.mark.parametrize("decoder", ["cached", "naive", "hf", "hf-nocache"])
def test_checkpoint_generation_config_is_ignored(get_tiny_model, get_predictor, tmp_path, decoder):
    model_directory = shutil.copytree(get_tiny_model(), tmp_path / "model")
    config = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0, "eos_token_id": 0}
    Path(model_directory, "generation_config.json").write_text(json.dumps(config))
    expected = get_predictor("cached").generate(LONG_PROMPT, 30)
    assert nb.load(model_directory, decoder).generate(LONG_PROMPT, 30) == expected


@pytest.mark.parametrize("decoder", ["cached", "hf", "hf-lookup"])
def test_length_limit_is_exactly_max_positions(get_predictor, decoder):
    prompt = "z" * (POSITIONS - 4)
    assert len(get_predictor(decoder).generate(prompt, 4, ignore_eos=True)[0].tokens) == 4
    with pytest.raises(nb.UsageError, match=r"prompt \(124\) \+ new tokens \(10\) .* --new-tokens to 4"):
        get_predictor(decoder).generate(prompt, 10)


def test_seed_is_reproducible_and_preserves_global_generator(get_predictor):
    predictor = get_predictor("cached")
    initial_state = torch.get_rng_state()
    first, repeated, reseeded = (predictor.generate("Hi", 10, top_k=50, seed=seed) for seed in (1, 1, 2))
    assert first == repeated != reseeded
    assert torch.equal(initial_state, torch.get_rng_state())
