import itertools

import pytest
import torch

from nextword_bench.generation.rescoring import compute_sequence_logprobs
from stubs import StubMarkovModel, generate_continuations, make_stub_request

A, B, END = 0, 1, 2


@pytest.mark.parametrize(
    ("first_probabilities", "early_stopping", "expected"),
    [
        ([0.3, 0.2, 0.5], True, {(END,): -0.6931, (A, END): -0.7136}),
        ([0.3, 0.2, 0.5], False, {(END,): -0.6931, (A, END): -0.7136}),
        ([0.3, 0.2, 0.5], "never", {(B,) * 8: -0.2278, (A, *[B] * 7): -0.4384}),
        ([0.3, 0.25, 0.45], True, {(A, END): -0.7136, (END,): -0.7985}),
        ([0.3, 0.25, 0.45], False, {(B,) * 8: -0.1999, (A, *[B] * 7): -0.4384}),
        ([0.3, 0.25, 0.45], "never", {(B,) * 8: -0.1999, (A, *[B] * 7): -0.4384}),
    ],
)
def test_early_stopping_modes_return_expected_beams(first_probabilities, early_stopping, expected):
    probabilities = torch.tensor([[0.08, 0.12, 0.8], [0.02, 0.97, 0.01], first_probabilities])
    model = StubMarkovModel(probabilities.log(), end_tokens=(END,))
    rows = generate_continuations(
        model, [[END]], 8, num_beams=2, num_return_sequences=2, early_stopping=early_stopping
    )
    totals = compute_sequence_logprobs(model, make_stub_request(model, [[END]] * 2, 8), rows)
    mean_logprobs = [total / len(row) for total, row in zip(totals, rows, strict=True)]
    assert list(map(tuple, rows)) == list(expected)
    assert mean_logprobs == pytest.approx(list(expected.values()), abs=1e-4)


def test_length_penalty_ignores_prompt_length():
    """An immediate end has the best total, and the worst mean unless a long prompt is counted."""
    probabilities = torch.tensor([[0.5, 0.1, 0.4], [0.1, 0.5, 0.4], [1, 1, 1]])
    model = StubMarkovModel(probabilities.log(), end_tokens=(END,))
    strategy = {"num_beams": 2, "early_stopping": "never"}
    assert generate_continuations(model, [[A], [A] * 50], 4, **strategy) == [[A] * 4] * 2
    assert generate_continuations(model, [[A], [A] * 50], 4, length_penalty=0, **strategy) == [[END]] * 2


@pytest.mark.parametrize("seed", range(10))
def test_wide_beam_matches_exhaustive_search(seed):
    logits = torch.randn(4, 4, generator=torch.Generator().manual_seed(seed)).log_softmax(-1)

    def compute_score(tokens):
        return sum(float(logits[previous, token]) for previous, token in itertools.pairwise((0, *tokens)))

    expected = sorted(map(compute_score, itertools.product(range(4), repeat=4)), reverse=True)[:3]
    rows = generate_continuations(StubMarkovModel(logits), [[0]], 4, num_beams=64, num_return_sequences=3)
    assert list(map(compute_score, rows)) == pytest.approx(expected, abs=1e-5)
