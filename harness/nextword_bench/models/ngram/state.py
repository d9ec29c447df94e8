"""The decode state of an n-gram model."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from nextword_bench.models.ngram.kernels import ABSENT, fill_logprob_rows
from nextword_bench.models.ngram.trie import NgramTrie


class NgramState:
    """The last `order - 1` tokens of each row."""

    def __init__(self, trie: NgramTrie, mask: Tensor) -> None:
        self._trie = trie
        self._vocabulary_size = trie.ngram_counts[0]
        self._history = np.full((len(mask), trie.order - 1), ABSENT, np.int32)
        self._is_padding = (mask == 0).numpy()  # covers the prompt positions that are not processed yet

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        token_ids = tokens.numpy()
        if token_ids.min() < 0 or token_ids.max() >= self._vocabulary_size:
            raise IndexError(f"a token is outside the vocabulary of {self._vocabulary_size}")
        row_count, token_count = token_ids.shape
        context_length = self._history.shape[1]
        sequences = np.concatenate([self._history, token_ids], axis=1, dtype=np.int32)
        is_padding, self._is_padding = self._is_padding[:, :token_count], self._is_padding[:, token_count:]
        sequences[:, context_length : context_length + is_padding.shape[1]][is_padding] = ABSENT
        self._history = sequences[:, token_count:]

        windows = sliding_window_view(sequences[:, 1:], context_length, axis=1)[:, -logits_to_keep:]
        histories = windows.reshape(row_count * logits_to_keep, context_length).copy()
        logits = torch.empty(row_count * logits_to_keep, self._vocabulary_size, dtype=torch.float32)
        fill_logprob_rows(self._trie, histories, logits.numpy())
        return logits.view(row_count, logits_to_keep, -1)

    def select_rows(self, rows: Tensor) -> None:
        self._history, self._is_padding = self._history[rows.numpy()], self._is_padding[rows.numpy()]
