"""Reads source sentences and their reference translations."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

from nextword_bench.config.input_limits import MAX_TABLE_BYTES
from nextword_bench.data.csv_columns import read_columns
from nextword_bench.data.files import read_text
from nextword_bench.errors import UsageError

# English to French. A language model wrote both sides, and no translator has checked them.
BUILT_IN_PAIRS_PATH = Path(__file__).with_name("model-written-en-fr.tsv")


@dataclass(frozen=True)
class TranslationPair:
    source: str
    reference: str
    line_number: int


def read_pairs(path: Path, encoding: str | None = None) -> list[TranslationPair]:
    """Read the pairs in `path`, in NFC as models emit it: BLEU would count a decomposed word as wrong."""
    text = unicodedata.normalize("NFC", read_text(path, encoding, max_bytes=MAX_TABLE_BYTES))
    pairs = []
    for line_number, cells in read_columns(path, text, [("source",), ("reference",)]):
        source, reference = map(str.strip, cells)
        if bool(source) != bool(reference):
            missing_column = "reference" if source else "source"
            raise UsageError(
                f"{path}, line {line_number} has no {missing_column}; fill it in, or delete the row"
            )
        if source:
            pairs.append(TranslationPair(source, reference, line_number))
    if not pairs:
        raise UsageError(f"{path} contains no pair; write a source and its reference under those headings")
    return pairs
