"""Tests of reading translation pairs."""

import csv
import io
import random
import unicodedata

import pytest

from nextword_bench import UsageError
from nextword_bench.data.pairs import read_pairs

PAIRS = [('"Yes," he said.', "« Oui », dit-il."), ('A 5" nail; rusty', '"Clou"'), ("Hello, you", "Hé")]


def write_and_read_pairs(tmp_path, data, name="pairs.tsv"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [(pair.source, pair.reference) for pair in read_pairs(tmp_path / name)]


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def format_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


ROWS = [("source", "reference"), *PAIRS]


@pytest.mark.parametrize(
    "data",
    [
        format_tsv(ROWS),
        format_tsv(ROWS + ROWS[:1]),
        format_csv(ROWS).encode("utf-8-sig"),
        format_csv(ROWS, delimiter=";"),
        format_csv(ROWS, delimiter="\t"),
        format_csv(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
        format_csv(
            [
                ["My source, checked"],
                [],
                (" Reference", "id", "SOURCE "),
                *((reference, 1, source) for source, reference in PAIRS),
            ]
        ),
        format_csv([ROWS[0], (), ("", ""), *PAIRS, (" ", "")]),
        unicodedata.normalize("NFD", format_tsv(ROWS)),
    ],
    ids=["plain", "appended", "excel", "semicolons", "quoted", "all-quoted", "titled", "blank-rows", "nfd"],
)
def test_read_pairs_accepts_dialect(tmp_path, data):
    assert write_and_read_pairs(tmp_path, data) == PAIRS


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Stop.', "Arrête."), ('Now."', "Maintenant.")],
        [('"Stop."', '"Arrête."')],
        [('"No, Tom."', "Non, Tom.")],
    ],
    ids=["across-rows", "whole-cells", "with-a-comma"],
)
def test_unquoted_tsv_keeps_literal_quotes(tmp_path, pairs):
    assert write_and_read_pairs(tmp_path, format_tsv([ROWS[0], *pairs])) == pairs


def test_csv_writer_output_round_trips(tmp_path):
    generator = random.Random(0)
    for _ in range(200):
        pairs = [
            tuple("".join(generator.choices('ab",;\n', k=3)).strip() or "a" for _ in "sr") for _ in range(3)
        ]
        assert (
            write_and_read_pairs(tmp_path, format_csv([ROWS[0], *pairs], delimiter=generator.choice(",;\t")))
            == pairs
        )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Hello\tSalut\n", "no column headed source beside one headed reference"),
        ("source\treference\n", "contains no pair"),
        ("source\treference\na\tb\nc\n", "line 3 has no reference"),
        ("source,reference\nHello, you,Salut\n", "line 2: 3 cells under 2 headings"),
    ],
)
def test_invalid_pairs_raise_usage_error(tmp_path, data, message):
    with pytest.raises(UsageError, match=message):
        write_and_read_pairs(tmp_path, data)
