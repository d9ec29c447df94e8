"""A KV cache on the CPU kernels whose single row holds a tree of sequences, for the word search."""

import numpy as np
import torch
from torch import Tensor

from nextword_bench.runtime.cpu_layout import Array
from nextword_bench.runtime.cpu_model import PackedModel, PackedState
from nextword_bench.runtime.cpu_tiles import PANEL_WIDTH

_INITIAL_CAPACITY = 2048  # in slots: the longest context of a search, and its branches


class PackedTreeState(PackedState):
    """A state in which a token's slot in the cache is independent of its position in its sequence.

    The kernels count a sliding window in slots, so the model must have full attention in every layer.
    """

    def __init__(self, model: PackedModel) -> None:
        super().__init__(model, torch.ones(1, 1, dtype=torch.long), _INITIAL_CAPACITY - 1)

    @property
    def slot_count(self) -> int:
        return self._lengths[0]

    def forward_tree(self, token_ids: Array, positions: Array, is_visible: Array, logit_count: int) -> Tensor:
        """Append `token_ids` at `positions`, and return the logits of the last `logit_count`.

        Row i of `is_visible`, [tokens, all slots], marks the slots of token i and of its ancestors.
        """
        start = self.slot_count
        stop = start + len(token_ids)
        if is_visible.shape != (len(token_ids), stop):
            raise ValueError(f"is_visible has the shape {is_visible.shape}, and not {(len(token_ids), stop)}")

        if stop > self._capacity:
            self._capacity, self._workspace = 2 * stop, None
            self._cache.extend_capacity(self._capacity)
        self._cache.allocate_pages([start], [stop])
        self._lengths = [stop]
        rows, slots = np.zeros_like(token_ids), np.arange(start, stop)
        network = self._model.weights.target
        logits = self._run_passes(network, token_ids, rows, slots, positions, is_visible, logit_count)
        return torch.from_numpy(logits[:, : self._model.info.vocabulary_size])

    def retain_slots(self, slots: Array) -> None:
        """Move the keys and values at `slots` to the start of the cache, in that order, and drop the rest."""
        (destinations,) = (slots != np.arange(len(slots))).nonzero()
        pages, keys, values = self._cache.page_table[0], self._cache.get_key_view(), self._cache.pool
        source_blocks, source_offsets = np.divmod(slots[destinations], PANEL_WIDTH)
        blocks, offsets = np.divmod(destinations, PANEL_WIDTH)
        keys[pages[blocks], :, 0, :, offsets] = keys[pages[source_blocks], :, 0, :, source_offsets]
        values[pages[blocks], :, 1, offsets] = values[pages[source_blocks], :, 1, source_offsets]
        self._lengths = [len(slots)]
