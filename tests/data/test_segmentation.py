"""Tests of word segmentation, and of the vocabularies that are built on it."""

import random

import pytest

from nextword_bench.data import corpus
from nextword_bench.data.segmentation import (
    find_word_spans,
    normalize_word,
    split_partial_word,
    split_words_and_punctuation,
    starts_sentence,
)
from nextword_bench.models import vocabulary as vocabularies
from nextword_bench.models.vocabulary import BEGIN, END, UNKNOWN, VOCABULARY_KINDS, build_vocabulary


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Don't stop, well-known 3rd!", ["Don't", "stop", "well", "known", "3rd"]),
        ("'tis the dogs' rock’n’roll", ["tis", "the", "dogs", "rock’n’roll"]),
        ("cafe\u0301 Ελλάδα हिन्दी 日本語", ["cafe\u0301", "Ελλάδα", "हिन्दी", "日本語"]),
        ("a <unk> b <s></s> c_d", ["a", "b", "c", "d"]),
        ("... 🙂", []),
    ],
)
def test_find_word_spans(line, expected):
    assert [line[start:end] for start, end in find_word_spans(line)] == expected


def test_split_separates_punctuation_and_drops_invisible_characters():
    assert split_words_and_punctuation("Well,\u200b <unk>?!\x07") == ["Well", ",", "<unk>", "?", "!"]


@pytest.mark.parametrize(
    ("first", "second"),
    [("DON’T", "don't"), ("don`t", "don't"), ("CAFE\u0301", "café"), ("Straße", "STRASSE")],
)
def test_normalize_word_ignores_case_apostrophe_and_composition(first, second):
    assert normalize_word(first) == normalize_word(second)


def test_normalize_word_preserves_accents():
    assert normalize_word("côte") != normalize_word("cote")


@pytest.mark.parametrize(
    ("context", "prefix"), [("", ""), ("for your ", ""), ("for your ", "h"), ("I ", "don'"), ("well-", "kn")]
)
def test_split_partial_word(context, prefix):
    assert split_partial_word(context + prefix) == (context, prefix)


@pytest.mark.parametrize("context", ["", "Done. ", "Why? ", 'He said "no." ', "Yes! (", "In 1990. ", "a\n"])
def test_sentence_starts_after_terminal_punctuation(context):
    assert starts_sentence(context)


@pytest.mark.parametrize("context", ["and ", "Well, ", "the U.S. ", "about 3."])
def test_sentence_continues_after_comma_initials_or_decimal_point(context):
    assert not starts_sentence(context)


@pytest.mark.parametrize("kind", VOCABULARY_KINDS)
def test_encode_lines_matches_encode(kind, monkeypatch):
    monkeypatch.setattr(corpus, "_BATCH_CHARACTERS", 50)
    monkeypatch.setattr(vocabularies, "_BLOCK_TOKENS", 16)
    generator = random.Random(0)
    fragments = [*"aAbé'’.,- \t\xa0\u0301\u200b\u2028語", " ", "<s>", "<unk>"]
    lines = ["".join(generator.choices(fragments, k=generator.randint(0, 15))) for _ in range(300)]
    vocabulary, stream = build_vocabulary(kind, lines[:150])
    expected = [[*vocabulary.encode(line), END] for line in lines]
    assert stream.tolist() == [token for line in expected[:150] for token in line]
    assert vocabulary.encode_lines(lines).tolist() == [token for line in expected for token in line]
    assert [vocabulary.encode_lines([line]).tolist() for line in lines] == expected


@pytest.mark.parametrize(("kind", "ordinary_count"), [("words", 2), ("whitespace", 3)])
def test_literal_markers_are_ordinary_tokens_except_unk(kind, ordinary_count):
    _, stream = build_vocabulary(kind, ["<s> <unk> </s>"])
    assert len(set(stream[1:-1].tolist()) - {UNKNOWN, BEGIN, END}) == ordinary_count
    assert (stream[2] == UNKNOWN) == (kind == "words")


def test_surface_form_ignores_sentence_initial_capital():
    vocabulary, _ = build_vocabulary("words", ["The end. The end. The end of the day in Paris"])
    assert {"the", "Paris"} <= set(vocabulary.surface_forms)


@pytest.mark.parametrize(("limit", "expected"), [({"min_count": 2}, ["a", "b"]), ({"max_size": 1}, ["b"])])
def test_rare_words_map_to_unknown_token(limit, expected):
    vocabulary, stream = build_vocabulary("words", ["a b B b c a"], **limit)
    assert vocabulary.tokens[vocabulary.first_word_id :] == expected
    assert stream[5] == UNKNOWN


def test_singletons_are_dropped_only_from_large_vocabulary():
    words = [f"w{i}" for i in range(vocabularies.SMALL_VOCABULARY_SIZE + 1)]
    assert len(build_vocabulary("words", [*words, "w0"])[0]) == 3 + 1
    assert len(build_vocabulary("words", words[:50])[0]) == 3 + 50


def test_decode_restores_spaces_and_capitals():
    text = "Yes, we can (and I will). We did."
    vocabulary, _ = build_vocabulary("words", [text])
    tokens = vocabulary.encode(text.lower())
    assert vocabulary.decode(tokens) == text
    assert vocabulary.decode(tokens[-3:], prefix=tokens[:-3]) == " We did."
