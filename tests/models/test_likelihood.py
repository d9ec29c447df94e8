"""Tests of sliding windows, and of the log-probabilities that are computed over them."""

import lzma
import math
import random

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models

from nextword_bench.models.loader import load_model
from nextword_bench.models.protocol import ModelInfo
from nextword_bench.models.sliding_windows import iter_sliding_windows
from nextword_bench.models.subwords import SubwordTokenizer
from nextword_bench.models.vocabulary import Vocabulary
from nextword_bench.suggestion import likelihood
from nextword_bench.suggestion.likelihood import compute_local_model_likelihoods, compute_token_logprobs
from nextword_bench.suggestion.subword import SubwordSuggester


def list_target_positions(windows):
    return [
        position for window in windows for position in range(window.stop - window.target_count, window.stop)
    ]


@pytest.mark.parametrize("stride", [1, 3, 7])
def test_every_token_is_a_target_once(stride):
    assert list_target_positions(iter_sliding_windows(21, 8, stride)) == list(range(1, 21))


def test_windows_are_full_and_start_with_context():
    rng = random.Random(0)
    for _ in range(500):
        length, size = rng.randint(0, 60), rng.randint(2, 20)
        stride = rng.randint(1, size - 1)
        windows = list(iter_sliding_windows(length, size, stride))
        assert list_target_positions(windows) == list(range(1, length))
        assert all(
            window.target_count < window.stop - window.start == min(size, length) for window in windows
        )
        assert all(window.target_count <= stride for window in windows[1:])


@pytest.mark.parametrize("stride", [0, 8])
def test_invalid_stride_is_rejected(stride):
    with pytest.raises(ValueError, match="stride from 1 to 7"):
        list(iter_sliding_windows(21, 8, stride))


@pytest.fixture(scope="module")
def model(get_tiny_model):
    return load_model(get_tiny_model(), "cpu", "float32")


@torch.inference_mode()
def compute_last_logprob(model, tokens):
    return model.module(torch.tensor([tokens[:-1]])).logits[0, -1].log_softmax(-1)[tokens[-1]].item()


@pytest.mark.parametrize("tokens_per_pass", [7, 4096])
def test_batched_logprobs_match_single_texts(model, monkeypatch, tokens_per_pass):
    monkeypatch.setattr(likelihood, "_MAX_TOKENS_PER_PASS", tokens_per_pass)
    texts = [random.Random(length).choices(range(280), k=length) for length in (3, 40)]
    for text, batched_logprobs in zip(texts, compute_token_logprobs(model, texts), strict=True):
        expected = [
            0,
            *(compute_last_logprob(model, text[: position + 1]) for position in range(1, len(text))),
        ]
        assert batched_logprobs == pytest.approx(expected, abs=1e-4)
        assert compute_token_logprobs(model, [text])[0] == pytest.approx(expected, abs=1e-4)


def test_long_text_uses_half_overlapping_windows(model):
    text = random.Random(0).choices(range(280), k=220)
    [scores] = compute_token_logprobs(model, [text])
    assert (scores[1:] < 0).all()
    for start, position in [(0, 127), (64, 128), (64, 191), (92, 192), (92, 219)]:
        assert scores[position] == pytest.approx(
            compute_last_logprob(model, text[start : position + 1]), abs=1e-4
        )


def test_line_is_scored_from_begin_token_to_end_token(model):
    lines = ["the café", "a <|endoftext|>"]
    likelihoods = SubwordSuggester(model).compute_likelihoods(lines)
    tokens = [0, *model.tokenizer.encode(lines[0]), 0]
    expected = sum(compute_last_logprob(model, tokens[: position + 1]) for position in range(1, len(tokens)))
    assert likelihoods.logprob[0] == pytest.approx(expected, abs=1e-3)
    assert likelihoods.token_counts[0] == len(tokens) - 1
    assert likelihoods.token_counts[1] > 10  # text that looks like a special token is ordinary text
    assert likelihoods.is_lossless


class StubModel:
    """A model, and its state, that gives each token of one line the same probability."""

    device = "cpu"

    def __init__(self, tokenizer, line, probability):
        self.info = ModelInfo(0, len(tokenizer), "")
        next_tokens = torch.tensor(tokenizer.encode_lines([line])[1:]).long()
        rows = torch.full((len(next_tokens), len(tokenizer)), (1 - probability) / (len(tokenizer) - 1))
        self._logits = rows.scatter(1, next_tokens[:, None], probability).log()

    def create_state(self, mask, extra_capacity):
        return self

    def forward_tokens(self, tokens, logits_to_keep=1):
        return self._logits[None]


@pytest.mark.parametrize(("is_single_token", "token_count", "perplexity"), [(True, 2, 1024), (False, 10, 4)])
def test_bits_per_byte_is_independent_of_tokenizer(is_single_token, token_count, perplexity):
    line = "café noir"
    line_tokenizer = SubwordTokenizer(Tokenizer(models.WordLevel({line: 0})).to_str())
    tokenizer = (
        line_tokenizer if is_single_token else Vocabulary.from_surface_forms("chars", sorted(set(line)))
    )
    likelihoods = compute_local_model_likelihoods(
        StubModel(tokenizer, line, 2 ** (-20 / token_count)), tokenizer, [line]
    )
    assert math.exp(-likelihoods.logprob[0] / likelihoods.token_counts[0]) == pytest.approx(
        perplexity, rel=1e-5
    )
    assert -likelihoods.logprob[0] / math.log(2) / len(line.encode()) == pytest.approx(2, rel=1e-5)
    assert likelihoods.is_lossless


@pytest.mark.slow
def test_gpt2_wikitext_perplexity(fetch_hub_model, shared_data_directory):
    gpt2 = load_model(fetch_hub_model("gpt2"), "cpu", "float32")
    text = lzma.decompress((shared_data_directory / "wikitext-2" / "test.raw.xz").read_bytes()).decode()
    texts = np.reshape(gpt2.tokenizer.encode(text[:60_000])[:8192], (8, 1024)).tolist()
    assert math.exp(-np.sum(compute_token_logprobs(gpt2, texts)) / (8 * 1023)) == pytest.approx(
        32.4055, abs=1e-3
    )
