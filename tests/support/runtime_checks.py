"""Compares a decoder object with `generate` on random requests."""

import numpy as np
import torch

from decoder_checks import make_random_request
from nextword_bench.decoders.factory import make_decoder


def run_decoder(decoder, request, seed=0):
    """Return the output of `decoder` as lists, and the number of tokens that it reported per row."""
    token_counts = []
    torch.manual_seed(seed)
    with torch.inference_mode():
        output = decoder(request, lambda token_count=1: token_counts.append(token_count))
    return output.tolist(), sum(token_counts)


def assert_matches_generate(model, decoder, seeds, **sizes):
    """Assert that `decoder` gives the tokens of `generate` on one random request for each of `seeds`."""
    for seed in seeds:
        request = make_random_request(model, seed, **sizes)
        expected, expected_count = run_decoder(make_decoder("hf", model), request, seed)
        actual, actual_count = run_decoder(decoder, request, seed)
        expected_rows = request.extract_continuations(torch.tensor(expected))
        assert request.extract_continuations(torch.tensor(actual)) == expected_rows, seed
        if model.device == "cpu":  # an accelerator may run extra steps between its polls for end tokens
            assert (np.shape(actual), actual_count) == (np.shape(expected), expected_count), seed
