"""Synthetic text of any length, for measuring how n-gram training scales.

Words are sampled independently from a Zipf distribution. Without repeated phrases, the text has more distinct
n-grams than prose of the same length, so it needs more time and memory.
"""

from pathlib import Path
from string import ascii_lowercase

import numpy as np

VOCABULARY_SIZE = 500_000
WORDS_PER_LINE = 20
_BLOCK_LINES = 50_000


def write_zipf_text(path: Path, word_count: int, seed: int = 0) -> None:
    """Write `word_count` words to `path`. For one `seed`, a shorter text is a prefix of a longer one."""
    rng = np.random.default_rng(seed)
    vocabulary = np.array(list(map(_make_word, range(VOCABULARY_SIZE))), object)
    line_count = word_count // WORDS_PER_LINE
    with path.open("w", encoding="utf-8") as file:
        for start in range(0, line_count, _BLOCK_LINES):
            uniform_samples = rng.random((min(_BLOCK_LINES, line_count - start), WORDS_PER_LINE))
            ranks = (VOCABULARY_SIZE**uniform_samples).astype(np.intp)  # P(rank r) is proportional to 1 / r
            file.writelines(" ".join(line) + ".\n" for line in vocabulary[ranks].tolist())


def _make_word(rank: int) -> str:
    """Return a unique word for `rank`. Frequent words are shorter, and the mean length matches English."""
    word = "wo"
    while rank:
        rank, digit = divmod(rank, len(ascii_lowercase))
        word += ascii_lowercase[digit]
    return word
