"""The built-in LSTM, compared with the built-in 5-gram model."""

from pathlib import Path

import pytest

import nextword_bench as nb
from nextword_bench.data import default_corpus
from nextword_bench.models import lstm
from nextword_bench.models.loader import load_trained_model
from nextword_bench.models.storage import ModelDirectory
from nextword_bench.suggestion.factory import make_suggester

BUILT_IN_DIRECTORY = Path(lstm.__file__).parent / "builtin"


@pytest.fixture(scope="module")
def lstm_model():
    return load_trained_model("lstm")


@pytest.fixture(scope="module")
def ngram_model():
    return load_trained_model("ngram5")


@pytest.fixture(scope="module")
def predictor():
    return nb.load("lstm")


def test_files_match_digests_and_fit_in_12_mb():
    ModelDirectory.open(BUILT_IN_DIRECTORY).verify_digests()
    assert sum(path.stat().st_size for path in BUILT_IN_DIRECTORY.iterdir()) <= 12e6


@pytest.mark.slow
def test_vocabulary_and_training_text_match_ngram5(lstm_model, ngram_model):
    assert lstm_model.tokenizer.surface_forms == ngram_model.tokenizer.surface_forms
    assert lstm_model.info.train_words == ngram_model.info.train_words
    test_passages = lstm_model.read_test_passages()
    assert test_passages == default_corpus.read_split("test")
    assert lstm_model.compute_training_overlap(default_corpus.read_split("train")[::50]) == 1
    assert lstm_model.compute_training_overlap(test_passages) < 0.05  # a few stock phrases are in both splits


@pytest.mark.slow
def test_outperforms_ngram5_on_test_split(lstm_model, ngram_model):
    lines = default_corpus.read_split("test")[::3]

    def count_top3_hits(suggester):
        return sum(hit.rank is not None for line_hits in suggester.compute_hits(lines) for hit in line_hits)

    lstm_suggester, ngram_suggester = (
        make_suggester("cached", lstm_model),
        make_suggester("cached", ngram_model),
    )
    lstm_likelihoods = lstm_suggester.compute_likelihoods(lines)
    ngram_likelihoods = ngram_suggester.compute_likelihoods(lines)
    assert lstm_likelihoods.token_counts.tolist() == ngram_likelihoods.token_counts.tolist()
    assert lstm_likelihoods.logprob.sum() > ngram_likelihoods.logprob.sum()
    assert count_top3_hits(lstm_suggester) > count_top3_hits(ngram_suggester)


@pytest.mark.parametrize(
    ("text", "expected_word"),
    [
        ("the United States of ", "America"),
        ("Thank you for your h", "help"),
        ("We have done much. ", "We"),
        ("Tonight, ", "I"),
    ],
)
def test_suggestions_complete_and_capitalize_words(predictor, text, expected_word):
    assert expected_word in [suggestion.word for suggestion in predictor.suggest(text)]
