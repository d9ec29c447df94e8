"""Microbenchmarks of the functions that run at every step or keystroke: pytest bench/micro.py"""

import itertools

import pytest
import torch

import nextword_bench as nb
from nextword_bench.config.strategy import Strategy
from nextword_bench.data.default_corpus import read_split
from nextword_bench.data.segmentation import find_word_spans
from nextword_bench.generation.request import GenerationRequest
from nextword_bench.generation.sampling import (
    apply_history_rules,
    apply_sampling_filters,
    draw_noise,
    select_tokens,
)

pytestmark = pytest.mark.benchmark(max_time=0.3)
BATCH_SIZE, VOCABULARY_SIZE = 8, 50_257


@pytest.fixture(scope="module")
def lines():
    return read_split("test")[:100]


@pytest.mark.parametrize(
    "name",
    ["greedy", "top_k=50", "top_p=0.9", "min_p=0.1", "repetition_penalty=1.3", "no_repeat_ngram_size=3"],
)
def test_select_tokens(benchmark, name):
    torch.manual_seed(0)
    logits, history = (
        4 * torch.randn(BATCH_SIZE, VOCABULARY_SIZE),
        torch.randint(VOCABULARY_SIZE, (BATCH_SIZE, 64)),
    )
    strategy = Strategy.parse(name)
    request = GenerationRequest(history, torch.ones_like(history), 1, strategy, (), 0)

    def select_next_tokens():
        scores = apply_sampling_filters(apply_history_rules(logits.clone(), history, request), strategy)
        return select_tokens(scores, draw_noise(scores, strategy))

    assert benchmark(select_next_tokens).shape == (BATCH_SIZE,)


@pytest.mark.parametrize("name", ["ngram3", "ngram5", "lstm"])
def test_suggest(benchmark, lines, name):
    model = nb.load(name)
    texts = itertools.cycle([line[:start] for line in lines for start, _ in find_word_spans(line)])
    model.suggest(next(texts))
    assert len(benchmark(lambda: model.suggest(next(texts)))) == 3


def test_ngram_perplexity_of_100_lines(benchmark, lines):
    model = nb.load("ngram5")
    expected = model.perplexity(lines)
    assert benchmark(model.perplexity, lines) == expected
