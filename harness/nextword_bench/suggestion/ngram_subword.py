"""Whole-word suggestion from an n-gram model of subwords or characters. Unlike `ngram`, it needs torch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nextword_bench.models.ngram.kernels import ABSENT, fill_logprob_rows
from nextword_bench.models.ngram.scoring import NgramScorer
from nextword_bench.models.ngram.trie import NgramTrie
from nextword_bench.models.protocol import Model
from nextword_bench.models.tokenization import Likelihoods, TrainedTokenizer
from nextword_bench.suggestion.subword import SubwordSuggester
from nextword_bench.suggestion.token_trie import Node


class NgramSubwordSuggester(SubwordSuggester):
    """A `SubwordSuggester` that reads its probabilities directly from the n-gram `trie`."""

    def __init__(self, model: Model, trie: NgramTrie, tokenizer: TrainedTokenizer) -> None:
        super().__init__(model, _NgramNodeEvaluator(trie))
        self._scorer = NgramScorer(trie, tokenizer)

    def compute_likelihoods(self, lines: Sequence[str]) -> Likelihoods:
        return self._scorer.compute_likelihoods(lines)


class _NgramNodeEvaluator:
    """A node evaluator whose cost per node does not depend on the length of the sequence."""

    def __init__(self, trie: NgramTrie) -> None:
        self._trie = trie

    def compute_logits(self, nodes: Sequence[Node]) -> Tensor:
        histories = np.array(list(map(self._get_history, nodes)), np.int32)
        logits = torch.empty(len(nodes), self._trie.ngram_counts[0], dtype=torch.float32)
        fill_logprob_rows(self._trie, histories, logits.numpy())
        return logits

    def retain_path(self, path: Sequence[Node]) -> None:
        """Do nothing, because this evaluator has no state."""

    def _get_history(self, node: Node | None) -> list[int]:
        """Return the last `order - 1` tokens up to `node`, padded on the left with `ABSENT`."""
        tokens = []
        for _ in range(self._trie.order - 1):
            tokens.append(node.token if node else ABSENT)
            node = node.parent if node else None
        return tokens[::-1]
