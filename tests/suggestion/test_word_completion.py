"""Tests of the prefix completion that all word models share, on small n-gram models."""

import random

import numpy as np
import pytest

from keystroke_simulation import simulate_keystrokes
from nextword_bench.data.segmentation import find_word_spans, normalize_word
from nextword_bench.models.vocabulary import BEGIN
from nextword_bench.suggestion.factory import make_suggester
from nextword_bench.suggestion.protocol import SuggestionHit
from nextword_bench.suggestion.word_completion import PrefixCompleter, make_row_ranking
from ngram_reference import fit_ngram_model

pytestmark = pytest.mark.slow  # training compiles numba kernels

CORPUS = [
    "We love America. We know that I don't sing.",
    "We thank you for your help, and I love the café.",
    "Thank you for your help, and for your hope. We rest.",
    "The rain fell on the iPhone, and the <unk> fell on America.",
]


def train_suggester(lines, **options):
    return make_suggester("cached", fit_ngram_model(lines, **options))


def suggest_words(suggester, text, k=3):
    return [suggestion.word for suggestion in suggester.suggest(text, k)]


def make_random_lines(seed):
    rng = random.Random(seed)
    unseen_segments = ["new", "DON’T", "well-known", "(yes)", "U.S.", "3.5", "so!", "\t", "'"]
    segments = [*" ".join(CORPUS).split(), *unseen_segments]
    return [" ".join(rng.choices(segments, k=rng.randint(1, 40))) for _ in range(12)]


@pytest.fixture(scope="module")
def suggester():
    return train_suggester(CORPUS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "We"),
        ("It is over. ", "We"),
        ("It is over, ", "and"),
        ("they say that ", "I"),
        ("we love ", "America"),
        ("we love am", "America"),
        ("Thank you for your h", "help"),
        ("Thank you for your ho", "hope"),
        ("THANK YOU FOR YOUR ", "help"),
        ("on ", "the"),
        ("on Th", "The"),
        ("It is over. iph", "iPhone"),
        ("I don’", "don't"),
        ("the cafe\N{COMBINING ACUTE ACCENT}", "café"),
        ("for your\n", "We"),
        ("x " * 50_000 + "for your ", "help"),
    ],
    ids=lambda value: value[-24:],
)
def test_top_suggestion_matches_context_and_case(suggester, text, expected):
    assert suggest_words(suggester, text)[0] == expected


def test_suggestions_are_distinct_words(suggester):
    expected = {normalize_word(line[start:end]) for line in CORPUS for start, end in find_word_spans(line)}
    assert sorted(map(normalize_word, suggest_words(suggester, "and the ", 1000))) == sorted(expected)


def test_unknown_prefix_has_no_suggestions(suggester):
    assert suggest_words(suggester, "the zy") == []


def test_model_without_words_has_no_suggestions():
    assert suggest_words(train_suggester(["... !"]), "") == []


def test_typed_prefix_does_not_change_probability(suggester):
    assert suggester.suggest("for your ho", 1)[0] == suggester.suggest("for your ", 2)[1]


@pytest.mark.parametrize("terminator", [".", ""])
@pytest.mark.parametrize("tokenizer", ["words", "whitespace"])
def test_full_stop_starts_sentence_without_training_example(terminator, tokenizer):
    lines = [f"we {verb} the cat and the dog{terminator}" for verb in ["saw", "fed", "met", "left"]]
    suggester = train_suggester(lines, tokenizer=tokenizer)
    assert suggest_words(suggester, "we fed the dog. ") == suggest_words(suggester, "")
    assert suggest_words(suggester, "we fed the dog. ")[0] == "We"


def test_pretokenized_model_accepts_untokenized_text():
    suggester = train_suggester(["yes , sir", "no sir", "no madam", "no madam"], tokenizer="whitespace")
    assert suggest_words(suggester, "Yes, ")[0] == "sir"


def test_case_variants_are_merged():
    suggester = train_suggester(["a the", "a the", "a The", "a THE", "a cat"], tokenizer="whitespace")
    assert suggest_words(suggester, "a ", 2) == ["the", "cat"]


def test_unknown_word_is_a_miss_even_if_unknown_token_ranks_first():
    suggester = train_suggester([f"see rare{index}" for index in range(9)], min_count=2)
    assert suggester.compute_hits(["see rare1"]) == [[SuggestionHit(0, 0), SuggestionHit(None, None)]]


@pytest.mark.parametrize("tokenizer", ["words", "whitespace"])
@pytest.mark.parametrize("order", [1, 2, 4])
def test_hits_match_keystroke_simulation(tokenizer, order):
    suggester, lines = train_suggester(CORPUS, tokenizer=tokenizer, order=order), make_random_lines(order)
    assert suggester.compute_hits(lines) == [simulate_keystrokes(suggester, line) for line in lines]


@pytest.mark.parametrize("tokenizer", ["words", "whitespace"])
def test_truncated_context_is_suffix_of_full_context(tokenizer):
    completer = PrefixCompleter(fit_ngram_model(CORPUS, tokenizer=tokenizer).tokenizer)
    for line in [*make_random_lines(0), "we " + "long" * 40 + " " * 90 + "love "]:
        tokens, prefix = completer.encode_context(line)
        assert tokens[0] == BEGIN
        for max_tokens in (1, 2, 5):
            assert completer.encode_context(line, max_tokens) == (tokens[-max_tokens:], prefix)


def test_row_ranking_respects_range_and_breaks_ties_by_id():
    ranking = make_row_ranking(np.array([0.0, -2.0, -1.0, -2.0, -2.0, 0.0]))
    assert list(ranking(1, 5, 3)) == [(2, -1), (1, -2), (3, -2)]
