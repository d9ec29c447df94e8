"""Tests of the seeding and the output parsing of `PreparedCall`."""

import random

import numpy as np
import torch

from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.entry import MeasuredModel
from nextword_bench.generation.request import ignore_step
from nextword_bench.measurement.decoder_io import GenerateInput
from nextword_bench.measurement.prepared_call import PreparedCall
from stubs import StubMarkovModel


def make_case(**flags):
    return expand_suite(read_suite(None, {"model": "stub"} | flags), ["cpu"], 1)[0]


def test_call_seeds_python_numpy_and_torch():
    def draw_numbers(seed):
        model = MeasuredModel(StubMarkovModel(torch.eye(2)))
        with PreparedCall(make_case(), model, None, GenerateInput([[1]], seed)).enter_context():
            return {random.random(), np.random.rand(), torch.rand(1).item()}

    assert draw_numbers(1) == draw_numbers(1)
    assert not draw_numbers(1) & draw_numbers(2)


def test_tokens_after_the_end_token_are_not_counted():
    sequences = torch.tensor([[1] + [1, 1, 0] + [0] * 7, [1] + [1] * 9 + [0]])
    case = make_case(batch=2, new_tokens=50, stop_at_eos=True)
    model = MeasuredModel(StubMarkovModel(torch.eye(2), end_tokens=(0,)))
    call = PreparedCall(case, model, lambda request, on_step: sequences, GenerateInput([[1], [1]], 0))
    output = call.parse_output(call(ignore_step))
    assert (output.error, sum(map(len, output.rows))) == ("", 13)
