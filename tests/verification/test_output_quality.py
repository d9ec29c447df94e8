"""Tests of the log-probability and the repetition of generated text."""

import numpy as np
import pytest
import torch

from nextword_bench.measurement.decoder_io import GenerateInput
from nextword_bench.verification.output_quality import compute_repeated_fraction, measure_quality
from nextword_bench.verification.trial import Trial
from stubs import StubMarkovModel, make_stub_request


def test_logprob_is_per_sample_when_samples_share_a_batch():
    model = StubMarkovModel(torch.tensor([[0.5, 0.5], [0.9, 0.1]]).log())
    outputs = [([0], [0, 1]), ([0, 1], [1]), ([1], [0])]
    trials = [
        Trial(GenerateInput([prompt], 0), make_stub_request(model, [prompt], 2), [row], "", sample)
        for sample, (prompt, row) in enumerate(outputs)
    ]
    logprobs = [measurement.value for measurement in measure_quality(model, trials, {}).values]
    assert logprobs == pytest.approx(np.log([0.5, 0.1, 0.9]))


def test_repetition_is_the_fraction_of_repeated_4_grams():
    assert compute_repeated_fraction([[1, 2, 1, 2, 1, 2, 1], [1, 2, 1, 2]]) == pytest.approx(2 / 5)
    assert compute_repeated_fraction([[1, 2, 3]]) is None
