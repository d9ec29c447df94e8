"""Building the tokenizer of a trained model, and the per-line likelihoods of its token streams."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nextword_bench.data.segmentation import check_segmented
from nextword_bench.errors import UsageError
from nextword_bench.models.subwords import SubwordTokenizer
from nextword_bench.models.vocabulary import (
    BEGIN,
    VOCABULARY_KINDS,
    TokenStream,
    Vocabulary,
    build_vocabulary,
)

TrainedTokenizer = Vocabulary | SubwordTokenizer


@dataclass(frozen=True)
class Likelihoods:
    """Arrays with one element per line. Each line is scored independently, including its end token."""

    logprob: NDArray[np.float64]  # in nats
    token_counts: NDArray[np.int64]  # in the model's own tokenization
    unknown_counts: NDArray[np.int64]  # out-of-vocabulary tokens
    is_lossless: bool  # the tokens decode to the exact text, so bits per byte is defined


def build_tokenizer(
    name: str, passages: Sequence[str], min_count: int | None = None, max_size: int | None = None
) -> tuple[TrainedTokenizer, TokenStream]:
    """Return the tokenizer for the `--tokenizer` value `name`, and `passages` encoded with it.

    `min_count` and `max_size` limit a vocabulary that is built from `passages`: see `build_vocabulary`.
    """
    if name in ("words", "whitespace"):
        check_segmented(passages, "the corpus", ", or use --tokenizer chars")
    if name in VOCABULARY_KINDS:
        return build_vocabulary(name, passages, min_count, max_size)
    if min_count is not None or max_size is not None:
        raise UsageError(f"the vocabulary of {name} is fixed; omit --min-count and --vocabulary-size")
    tokenizer = SubwordTokenizer.from_pretrained(name)
    return tokenizer, tokenizer.encode_lines(passages)


def is_lossless(tokenizer: TrainedTokenizer, lines: Sequence[str], stream: TokenStream) -> bool:
    """Return whether `stream`, the result of `tokenizer.encode_lines(lines)`, decodes to exactly `lines`."""
    return not tokenizer.has_word_tokens and all(
        tokenizer.decode(line_tokens[:-1].tolist()) == line
        for line, line_tokens in zip(lines, split_stream_by_line(stream), strict=True)
    )


def split_stream_by_line(stream: TokenStream) -> list[TokenStream]:
    return np.split(stream, np.flatnonzero(stream == BEGIN))[1:]
