"""Tests of the accuracy metrics and the verification of the `suggest` task."""

import math
from types import SimpleNamespace

import pytest

from nextword_bench.entry import LineScore, MeasuredModel
from nextword_bench.tasks.evaluation_text import SuggestInput
from nextword_bench.tasks.suggestion_accuracy import (
    count_keys_saved,
    derive_accuracy_metrics,
    score_lines,
    sum_into_blocks,
    verify_suggestions,
)
from ngram_reference import fit_ngram_model


@pytest.mark.slow
def test_masking_unknown_words_changes_no_count():
    model = fit_ngram_model(["the <unk> sat on the mat", "a <unk> sat"], tokenizer="words")
    suggester = MeasuredModel(model).make_suggester("cached")
    masked, unmasked = score_lines(suggester, ["the <unk> sat on a <unk>", "the zebra sat on a quilt"])
    assert masked == unmasked
    assert (masked["words"], masked["tokens_unknown"]) == (6, 2)


def test_accepted_word_costs_one_key_and_adds_space():
    # "thank " takes one key, "you" is never suggested, and "all" takes two keys and has no space after it.
    assert count_keys_saved("thank you all.", [0, None, 1]) == 5 + 1


@pytest.mark.parametrize(("token_count", "perplexity"), [(2, 1024), (10, 4)])
def test_bits_per_byte_is_independent_of_tokenizer(token_count, perplexity):
    score = LineScore([(None, None)] * 2, -20 * math.log(2), token_count, unknown_count=0, is_lossless=True)
    stub_suggester = SimpleNamespace(score_lines=lambda lines: [score])
    measurements = sum_into_blocks(score_lines(stub_suggester, ["café noir"]))
    metrics = dict(derive_accuracy_metrics(measurements.values))
    assert metrics["perplexity"].value == pytest.approx(perplexity)
    assert metrics["bits_per_byte"].value == pytest.approx(2)


@pytest.mark.parametrize(
    ("suggestion", "agreement_level"), [(("a", 0.5), "same"), (("b", 0.5), "near-tie"), (("b", 0.4), None)]
)
def test_suggestions_are_compared_with_reference(suggestion, agreement_level):
    stub_reference = SimpleNamespace(suggest=lambda text, count: [("a", 0.5)])
    case = SimpleNamespace(min_agreement=1, has_private_text=False)
    items = [SuggestInput("x y", [2], None)]
    result = verify_suggestions(stub_reference, items, [[[suggestion]]], lambda text: 1e-3, case)
    assert result.agreement_level == agreement_level
