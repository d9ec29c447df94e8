"""Sentence fingerprints, 4 bytes each, which measure the overlap between training and test text.

Sentences are hashed without whitespace, ASCII punctuation and ASCII case, so a text still matches after it
was lower-cased, tokenized, shuffled, or split into one sentence per line.
Model directories store the fingerprints: a change here requires a new format version.
"""

import string
from collections.abc import Iterator, Sequence
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from nextword_bench.data.corpus import batch_passages

_SENTENCE_ENDS = ".!?\n"
_NORMALIZATION_TABLE = bytes.maketrans(
    (string.ascii_uppercase + _SENTENCE_ENDS).encode(),
    (string.ascii_lowercase + "\n" * len(_SENTENCE_ENDS)).encode(),
)
_IGNORED_BYTES = "".join(set(string.punctuation + string.whitespace) - set(_SENTENCE_ENDS)).encode()


def compute_fingerprints(passages: Sequence[str]) -> NDArray[np.uint32]:
    """Return the sorted, unique fingerprints of the sentences in `passages`."""
    hashes = np.sort(np.fromiter(map(crc32, _split_sentences(passages)), np.uint32))
    return np.concatenate([hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]]])


def compute_seen_fraction(lines: Sequence[str], fingerprints: NDArray[np.uint32]) -> float:
    """Return the fraction of `lines`, by length, that is in sentences with one of the `fingerprints`."""
    sentences = list(_split_sentences(lines))
    if not sentences:
        return 0.0
    is_seen = np.isin(np.fromiter(map(crc32, sentences), np.uint32), fingerprints)
    return float(np.average(is_seen, weights=list(map(len, sentences))))


def _split_sentences(passages: Sequence[str]) -> Iterator[bytes]:
    for batch in batch_passages(passages):
        yield from (
            "\n".join(batch).encode(errors="replace").translate(_NORMALIZATION_TABLE, _IGNORED_BYTES).split()
        )
