"""The built-in decoders against `generate`, on encoder-decoder models."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import nextword_bench as nb
from decoder_checks import make_random_strategy, run_seeded_decoder
from nextword_bench.config.strategy import Strategy
from nextword_bench.generation.request import GenerationRequest
from nextword_bench.models.loader import load_model
from nextword_bench.models.uncached import UncachedModel
from run_helpers import get_custom_decoder
from tiny_translators import TRANSLATORS, save_tiny_translator

SOURCES = ["the cat", "the dog sat on the mat and then the cat sat on the dog", "end"]


@pytest.fixture(scope="module")
def get_model_path(tmp_path_factory):
    """Return a function that gives the directory of the tiny encoder-decoder `name`."""

    @cache
    def save_model(name):
        directory = tmp_path_factory.mktemp(name)
        save_tiny_translator(name, directory)
        return str(directory)

    return save_model


def make_random_request(model, rng):
    token_ids = range(2, model.info.vocabulary_size)
    sources = [rng.choices(token_ids, k=rng.randint(1, 12)) for _ in range(rng.randint(1, 4))]
    keywords = make_random_strategy(rng).to_keywords()
    if rng.random() < 0.2:
        keywords["forced_bos_token_id"] = rng.choice(token_ids)
    strategy = Strategy.from_keywords(keywords)
    return GenerationRequest.from_prompts(model, sources, rng.randint(1, 14), strategy, stop_at_eos=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSLATORS)
def test_random_strategies_match_generate_tokens_and_steps(get_model_path, name):
    model = load_model(get_model_path(name), "cpu", "float32")
    for seed in range(16 if name == "t5" else 6):
        rng = random.Random(f"{name}{seed}")
        request = make_random_request(model, rng)
        # End tokens are chosen among the generated tokens, since others would never occur.
        continuations, _ = run_seeded_decoder("hf", model, request, seed)
        generated_tokens = sorted({token for row in continuations for token in row[1:]})
        end_tokens = rng.sample(generated_tokens, min(len(generated_tokens), rng.randint(0, 3)))
        request = replace(request, end_tokens=tuple(end_tokens))
        expected = run_seeded_decoder("hf", model, request, seed)
        assert run_seeded_decoder("cached", model, request, seed) == expected, request
        assert run_seeded_decoder("naive", model, request, seed) == expected, request


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "flan", "bart"])
@torch.inference_mode()
def test_state_supports_any_row_selection_and_input_length(get_model_path, name):
    model, rng = load_model(get_model_path(name), "cpu", "float32"), random.Random(0)
    for _ in range(8):
        request = make_random_request(model, rng)
        cached = request.condition_model(model).create_state(request.mask, 30)
        uncached = request.condition_model(UncachedModel(model)).create_state(request.mask, 30)
        tokens = request.tokens
        for _ in range(6):
            logits_to_keep = rng.randint(1, tokens.shape[1])
            expected = uncached.forward_tokens(tokens, logits_to_keep)
            torch.testing.assert_close(
                cached.forward_tokens(tokens, logits_to_keep), expected, atol=2e-3, rtol=0
            )
            rows = torch.tensor(rng.choices(range(len(tokens)), k=rng.randint(1, 6)))
            if rng.random() < 0.5:
                rows = rows.unique().repeat_interleave(2)
            cached.select_rows(rows)
            uncached.select_rows(rows)
            tokens = torch.randint(2, 200, (len(rows), rng.randint(1, 4)), generator=torch.manual_seed(0))


def test_checkpoint_bos_token_is_forced_unless_overridden(get_model_path):
    predictor = nb.load(get_model_path("bart"))

    def generate_first_tokens(**strategy):
        return {completion.tokens[0] for completion in predictor.generate(SOURCES, 4, **strategy)}

    assert generate_first_tokens(num_beams=2) == {7}
    assert generate_first_tokens(forced_bos_token_id=11) == {11}
    with pytest.raises(nb.UsageError, match="9999"):
        generate_first_tokens(forced_bos_token_id=9999)


@pytest.mark.parametrize(
    "decoder", ["cached", get_custom_decoder("forward_keywords")], ids=["cached", "custom"]
)
def test_ragged_batch_matches_unbatched_transformers(get_model_path, decoder):
    path = get_model_path(
        "bart"
    )  # its positions are absolute, so padding on the wrong side would be detected
    module, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    completions = nb.load(path, decoder).generate(SOURCES, 8, num_beams=3)
    for source, completion in zip(SOURCES, completions, strict=True):
        input_ids = tokenizer(source, return_tensors="pt").input_ids
        output = module.generate(input_ids, max_new_tokens=8, num_beams=3, forced_eos_token_id=None)
        assert completion.tokens == output[0, 1:].tolist()
        logprobs = module(input_ids, decoder_input_ids=output[:, :-1]).logits[0].log_softmax(-1)
        token_logprobs = logprobs.gather(1, output[0, 1:, None])[1:]  # the forced token has probability 1
        expected_logprob = token_logprobs.sum().item() / len(completion.tokens)
        assert completion.logprob == pytest.approx(expected_logprob, abs=1e-4)


def test_position_limit_applies_to_source_and_output_separately(get_model_path):
    predictor = nb.load(get_model_path("bart"))
    assert len(predictor.generate("cat " * 128, 20, ignore_eos=True)[0].tokens) == 20
    with pytest.raises(nb.UsageError, match="source of 129 tokens"):
        predictor.generate("cat " * 129, 2)
