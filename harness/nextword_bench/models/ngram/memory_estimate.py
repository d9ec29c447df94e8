"""Estimating the peak memory of n-gram training from a prefix of the corpus, before the rest is read."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nextword_bench.data.corpus import list_corpus_files, split_passages
from nextword_bench.data.files import measure_uncompressed_bytes, read_prefix
from nextword_bench.errors import UsageError
from nextword_bench.models.ngram.config import NgramConfig
from nextword_bench.models.ngram.counting import count_ngrams
from nextword_bench.models.tokenization import build_tokenizer
from nextword_bench.models.vocabulary import VOCABULARY_KINDS, TokenStream

_PREFIX_CHARACTERS = 1 << 22
_GROWTH_RATIO = 4  # growth is measured from the first quarter of the prefix to the whole prefix
# Peak resident bytes, measured on WikiText-2 and on the text from bench/ngram_text.py. Building the
# vocabulary, sorting the tokens and smoothing the n-grams run in sequence, so the peak is their maximum.
_BYTES_PER_VOCABULARY_ENTRY, _BYTES_PER_TOKEN, _BYTES_PER_NGRAM = 650, 24, 46
_PRUNING_BYTES_PER_NGRAM, _KEEP_BEST_BYTES_PER_NGRAM = 8, 28  # in addition to _BYTES_PER_NGRAM
# The values of --sample that an error message may suggest, in descending order: 0.9, 0.8, ..., 0.09, ...
_SAMPLE_FRACTIONS = [digit / 10**exponent for exponent in range(1, 7) for digit in range(9, 0, -1)]


@dataclass(frozen=True)
class MemoryEstimate:
    """Extrapolated sizes of the whole corpus.

    By Heaps' law, the number of distinct n-grams grows as a power of the text length.
    """

    text_bytes: float
    token_count: float
    ngram_counts: NDArray[np.float64]  # by order
    growth_exponents: NDArray[np.float64]  # by order
    bytes_per_ngram: int

    def compute_peak_bytes(self, holdout: float, sample: float) -> float:
        """Return the peak memory of training with the fractions `--holdout` and `--sample`."""
        train_fraction = (1 - holdout) * sample
        ngram_counts = self.ngram_counts * train_fraction**self.growth_exponents
        working_bytes = max(
            _BYTES_PER_VOCABULARY_ENTRY * float(ngram_counts[0]),
            _BYTES_PER_TOKEN * self.token_count * train_fraction,
            self.bytes_per_ngram * float(ngram_counts.sum()),
        )
        return self.text_bytes * (holdout + train_fraction) + working_bytes


def check_training_memory(
    sources: Sequence[str | Path],
    encoding: str | None,
    holdout: float,
    sample: float,
    config: NgramConfig,
    available_bytes: int,
) -> None:
    """Raise UsageError if training on `sources` would need more than `available_bytes`.

    A pipe can be read only once, so it is excluded from the estimate.
    """
    files = [path for path in list_corpus_files(sources) if path.is_file()]
    total_bytes = sum(map(measure_uncompressed_bytes, files))
    if total_bytes * config.order * _get_bytes_per_ngram(config) < available_bytes:
        return  # training fits even if every byte is a token that starts new n-grams
    estimate = estimate_memory(files, total_bytes, encoding, config)
    if estimate is None:
        return
    required_bytes = estimate.compute_peak_bytes(holdout, sample)
    if required_bytes <= available_bytes:
        return
    advice = "lower both --holdout and --sample"
    for fraction in _SAMPLE_FRACTIONS:
        if estimate.compute_peak_bytes(holdout, fraction) <= available_bytes:
            advice = f"use --sample {fraction:g}, or lower --order"
            break
    raise UsageError(
        f"order {config.order} on {total_bytes / 1e6:,.0f} MB of text needs about "
        f"{required_bytes / 1e9:,.1f} GB of memory, and {available_bytes / 1e9:,.1f} GB is free; {advice}"
    )


def estimate_memory(
    files: Sequence[Path], total_bytes: int, encoding: str | None, config: NgramConfig
) -> MemoryEstimate | None:
    """Extrapolate from a prefix of `files` to their `total_bytes`. Return None if the prefix has no text."""
    text, prefix_bytes = "", 0
    for path in files:
        if len(text) < _PREFIX_CHARACTERS:
            file_text, file_bytes = read_prefix(path, _PREFIX_CHARACTERS - len(text), encoding)
            text += f"{file_text}\n"
            prefix_bytes += file_bytes
    passages = split_passages(text)
    if not passages:
        return None
    # A word that is rare in the prefix will pass the frequency threshold in the whole corpus.
    min_count = 1 if config.tokenizer in VOCABULARY_KINDS else None
    tokenizer, stream = build_tokenizer(config.tokenizer, passages, min_count, config.vocabulary_size)
    short_stream = stream[: len(stream) // _GROWTH_RATIO + 1].copy()
    short_stream[-1] = stream[-1]  # END
    short_counts = _count_distinct_ngrams(short_stream, len(tokenizer), config.order)
    prefix_counts = _count_distinct_ngrams(stream, len(tokenizer), config.order)
    growth_exponents = np.clip(np.log(prefix_counts / short_counts) / np.log(_GROWTH_RATIO), 0, 1)
    scale = total_bytes / prefix_bytes
    return MemoryEstimate(
        text_bytes=scale * (sys.getsizeof(passages) + sum(map(sys.getsizeof, passages))),
        token_count=scale * len(stream),
        ngram_counts=prefix_counts * scale**growth_exponents,
        growth_exponents=growth_exponents,
        bytes_per_ngram=_get_bytes_per_ngram(config),
    )


def _count_distinct_ngrams(stream: TokenStream, vocabulary_size: int, order: int) -> NDArray[np.intp]:
    """Return the number of distinct n-grams of each order, with a minimum of 1."""
    orders = count_ngrams(stream, vocabulary_size, order)
    return np.array([max(np.count_nonzero(ngrams.counts), 1) for ngrams in orders])


def _get_bytes_per_ngram(config: NgramConfig) -> int:
    if config.keep_best:
        return _BYTES_PER_NGRAM + _KEEP_BEST_BYTES_PER_NGRAM
    if any(config.prune) or config.size_mb is not None:
        return _BYTES_PER_NGRAM + _PRUNING_BYTES_PER_NGRAM
    return _BYTES_PER_NGRAM
