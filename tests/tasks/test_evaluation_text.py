"""Tests of the selection of text for the `suggest` task."""

import random

import pytest

from nextword_bench import UsageError
from nextword_bench.data.default_corpus import read_split
from nextword_bench.data.segmentation import find_word_spans
from nextword_bench.tasks.evaluation_text import (
    EvaluationText,
    generate_inputs,
    sample_passages,
    select_held_out_text,
)


def test_different_held_out_texts_are_rejected():
    with pytest.raises(UsageError, match="a and b held out different text"):
        select_held_out_text({"a": ["one"], "b": ["two"]})


def test_sample_has_exact_word_count():
    text = EvaluationText("", read_split("test")[:40])
    generator = random.Random(0)
    for _ in range(30):
        word_count = generator.randint(1, 500)
        passages = sample_passages(text, word_count, seed=word_count).passages
        assert sum(len(find_word_spans(passage)) for passage in passages) == word_count


def test_masked_word_counts_as_word():
    assert sample_passages(EvaluationText("", ["a <unk> b c"]), 3, 0).passages == ["a <unk> b"]


def test_inputs_cover_every_word_once():
    items = sorted(generate_inputs(["a " * 12], seed=0), key=lambda item: item.offsets)
    assert [(item.previous_offset, item.offsets) for item in items] == [
        (None, list(range(0, 20, 2))),
        (18, [20, 22]),
    ]
