import torch

from nextword_bench.generation.sequence_batch import pad_finished_rows
from stubs import StubMarkovModel, make_stub_request


def test_finished_rows_are_padded_and_unused_columns_dropped():
    request = make_stub_request(StubMarkovModel([[0.0] * 9], end_tokens=(7, 8)), [[8], [1]], 4)
    sequences = torch.tensor([[8, 2, 3, 8, 4], [1, 8, 5, 6, 7]])
    assert pad_finished_rows(sequences, request).tolist() == [[8, 2, 3, 8], [1, 8, 7, 7]]
