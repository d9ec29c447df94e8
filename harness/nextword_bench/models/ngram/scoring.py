"""Computing the likelihood of lines directly from an n-gram trie."""

from collections.abc import Sequence
from functools import cached_property

from nextword_bench.models.ngram.kernels import score_lines
from nextword_bench.models.ngram.token_hash_table import TokenHashTable
from nextword_bench.models.ngram.trie import NgramTrie
from nextword_bench.models.tokenization import Likelihoods, TrainedTokenizer, is_lossless
from nextword_bench.models.vocabulary import Vocabulary


class NgramScorer:
    """A scorer that encodes lines and looks up their tokens in a trie."""

    def __init__(self, trie: NgramTrie, tokenizer: TrainedTokenizer) -> None:
        self._trie, self._tokenizer = trie, tokenizer

    def compute_likelihoods(self, lines: Sequence[str]) -> Likelihoods:
        stream = self._encoder.encode_lines(lines)
        logprobs, token_counts, unknown_counts = score_lines(self._trie, stream, len(lines))
        return Likelihoods(
            logprobs, token_counts, unknown_counts, is_lossless(self._tokenizer, lines, stream)
        )

    @cached_property
    def _encoder(self) -> TrainedTokenizer | TokenHashTable:
        """The fastest available encoder. It is built on first use, since suggestions do not need it."""
        if isinstance(self._tokenizer, Vocabulary) and self._tokenizer.kind == "whitespace":
            return TokenHashTable(self._tokenizer)
        return self._tokenizer
