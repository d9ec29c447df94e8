"""An n-gram model from a model directory or an ARPA file. Loading one imports neither numba nor torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

lazy from torch import Tensor

from nextword_bench.models.digests import compute_file_digest
from nextword_bench.models.ngram.arpa import read_arpa
from nextword_bench.models.ngram.trie import NgramTrie, restore_trie
from nextword_bench.models.protocol import DecodeState, ModelInfo
from nextword_bench.models.storage import ModelDirectory
from nextword_bench.models.tokenization import TrainedTokenizer
lazy from nextword_bench.models.ngram.state import NgramState


class NgramModel:
    """A `TrainedModel` backed by a trie. Without a `directory`, its training corpus is unknown."""

    device = "cpu"

    def __init__(
        self,
        trie: NgramTrie,
        tokenizer: TrainedTokenizer,
        info: ModelInfo,
        directory: ModelDirectory | None = None,
    ) -> None:
        self.trie, self.tokenizer = trie, tokenizer
        self.info = replace(info, order=trie.order)
        self._directory = directory

    def create_state(self, mask: Tensor, extra_capacity: int) -> DecodeState:
        return NgramState(self.trie, mask)

    def read_test_passages(self) -> list[str]:
        return self._directory.read_test_passages() if self._directory else []

    def compute_training_overlap(self, lines: Sequence[str]) -> float | None:
        return self._directory.compute_training_overlap(lines) if self._directory else None


def load_ngram_model(directory: ModelDirectory) -> NgramModel:
    trie, tokenizer = restore_trie(directory.read_arrays()), directory.read_tokenizer()
    info = directory.build_info(trie.size_bytes + tokenizer.size_bytes, len(tokenizer))
    return NgramModel(trie, tokenizer, info, directory)


def load_arpa_model(path: Path) -> NgramModel:
    trie, vocabulary = read_arpa(path)
    revision = compute_file_digest(path)[:12]
    info = ModelInfo(trie.size_bytes + vocabulary.size_bytes, len(vocabulary), revision)
    return NgramModel(trie, vocabulary, info)
