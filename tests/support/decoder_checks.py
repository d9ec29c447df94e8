"""Random generation requests, and the comparison of the plain decoders with `generate` on them."""

import random
from dataclasses import replace

import torch

from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.generation.request import GenerationRequest

LONG_PROMPT = "the cat sat on the mat and then the dog sat on the cat, and that is the end of it all, or so"


def make_random_strategy(rng):
    """Return a valid strategy whose keywords are drawn with `rng`."""

    def draw_keywords(**choices):
        return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}

    keywords = draw_keywords(
        repetition_penalty=[0.8, 1.5], no_repeat_ngram_size=[1, 2, 3], min_new_tokens=[2, 5]
    )
    if rng.random() < 0.5:
        keywords |= draw_keywords(
            temperature=[0.5, 1.7], top_k=[1, 5, 900], top_p=[0.3, 0.9], min_p=[0.05, 0.4]
        )
        keywords |= {"do_sample": True} | draw_keywords(num_return_sequences=[2, 3])
    if rng.random() < 0.5:
        keywords |= {"num_beams": rng.choice([3, 5])} | draw_keywords(
            length_penalty=[-1.0, 0.0, 2.0], early_stopping=[True, "never"], num_return_sequences=[2, 3]
        )
    return Strategy.from_keywords(keywords)


def run_seeded_decoder(name, model, request, seed):
    """Return the continuations that the decoder `name` generates, and its step count."""
    steps = []
    torch.manual_seed(seed)
    with torch.inference_mode():
        output = make_decoder(name, model)(request, lambda: steps.append(1))
    return request.extract_continuations(output), len(steps)


def make_random_request(model, seed, max_length=12):
    """Return a random request whose prompts and continuations have at most `max_length` tokens each."""
    rng = random.Random(seed)
    vocabulary = range(1, model.info.vocabulary_size)
    lengths = [rng.randint(1, max_length) for _ in range(rng.randint(1, 3))]
    prompts = [rng.choices(vocabulary, k=length) for length in lengths]
    request = GenerationRequest.from_prompts(
        model, prompts, rng.randint(1, max_length), make_random_strategy(rng), stop_at_eos=False
    )
    # End tokens are drawn from the model's own output, or it would never generate one.
    continuations, _ = run_seeded_decoder("hf", model, request, seed)
    generated_tokens = sorted({token for row in continuations for token in row})
    end_tokens = rng.sample(generated_tokens, min(len(generated_tokens), rng.randint(0, 3)))
    return replace(request, end_tokens=tuple(end_tokens), pad_token=0)


def check_against_generate(model, seed):
    """Assert that `cached` and `naive` match `generate` in tokens and step count on a random request."""
    request = make_random_request(model, seed)
    expected = run_seeded_decoder("hf", model, request, seed)
    assert run_seeded_decoder("cached", model, request, seed) == expected, request
    assert run_seeded_decoder("naive", model, request, seed) == expected, request
