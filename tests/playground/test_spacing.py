"""Tests of the space before a suggested word."""

import pytest

from nextword_bench.playground.spacing import get_number_pattern, get_separator
from playground_stubs import StubModelService


@pytest.mark.parametrize(
    "text",
    [
        *("a,", "a.", "a…", "(a)", "[a]", "50%", "50€", "20°", "C++", "C#", "a 🙂", "a ❤️", "a 👍🏽"),
        *('"a"', '"a."', "“a”", "„a“", "« a »", "'a'", "‘a b’", "'a.'", "'it's a'", '"a—"', "*a*"),
        *("the dogs'", "a &", "a -", "a —", "a =", "3.", "$1,"),
    ],
)
def test_space_follows_closing_punctuation(text):
    assert get_separator(text) == " "


@pytest.mark.parametrize(
    "text",
    [
        *("", "a", "a ", "a.\n", "a, ", "(", "a [", "$", "a $", "a #", "a@", "¿", "好。"),
        *('"', 'a "', '"a" "', '("', "a “", "a „", "a '", "a \"'", 'a—"', 'a:"', "a *"),
        *("don'", "'I don'", "John'", "'a' John'", "s'", "well-", "a—", "and/", "AT&"),
    ],
)
def test_no_space_follows_opening_punctuation_or_partial_word(text):
    assert get_separator(text) == ""


@pytest.mark.parametrize(
    ("text", "word", "expected"),
    [
        ("3.", "5", True),
        ("$1,", "000", True),
        ("10:", "30", True),
        ("in 1990.", "The", False),
        ("May 5,", "1990", False),
        ("end.", "5", False),
        (".", "5", False),
        ("", "5", False),
    ],
)
def test_digits_continue_number(text, word, expected):
    pattern = get_number_pattern(text)
    assert bool(pattern and pattern.fullmatch(word)) == expected


def test_probability_is_for_inserted_spacing():
    assert StubModelService().suggest_words("3.")["words"] == [
        {"word": "5", "probability": 0.3, "separator": ""},
        {"word": "The", "probability": 0.2, "separator": " "},
    ]


def test_word_before_closing_quote_is_not_replaced():
    assert StubModelService().suggest_words("'hello'")["prefix"] == ""
