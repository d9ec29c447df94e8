"""Published checkpoints: their known outputs, and agreement with `generate`."""

import pytest

import nextword_bench as nb

pytestmark = pytest.mark.slow


def test_gpt2_medium_gives_known_continuations(fetch_hub_model):
    predictor = nb.load(fetch_hub_model("gpt2-medium"))
    (greedy,) = predictor.generate(["i love"], max_new_tokens=20)
    assert greedy.text == " the idea of a \"new\" version of the game, but I'm not sure if it's"
    for beam_count in (2, 3):
        (best,) = predictor.generate(["i love"], 10, num_beams=beam_count)
        assert best.text == " it. I love it. I love it."


@pytest.mark.parametrize("name", ["gpt2", "distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_ragged_batch_matches_generate(fetch_hub_model, name):
    prompts = ["Hi", "The state of our union is"]
    decoders = ["cached", "naive", "fast"] if "gpt2" in name else ["cached", "naive"]
    reference = nb.load(fetch_hub_model(name), "hf")
    predictors = [nb.load(name, decoder) for decoder in decoders]
    for strategy in ({}, {"num_beams": 2}, {"top_p": 0.9, "repetition_penalty": 1.3}):
        expected = reference.generate(prompts, 5, seed=1, **strategy)
        for predictor in predictors:
            assert predictor.generate(prompts, 5, seed=1, **strategy) == expected


def test_t5_small_translates_sentence(fetch_hub_model):
    predictor = nb.load(fetch_hub_model("t5-small"))
    (best,) = predictor.generate("translate English to French: The house is small.", num_beams=4)
    assert best.text == "La maison est petite."
