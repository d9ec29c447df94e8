"""Word suggestion on the CPU kernels of `fast`."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import override

import torch
from torch import Tensor

from nextword_bench.runtime.cpu_layout import round_up
from nextword_bench.runtime.cpu_model import PackedModel
from nextword_bench.runtime.cpu_tiles import TILE_ROWS
from nextword_bench.runtime.cpu_tree import PackedTreeState
from nextword_bench.suggestion.best_first import ScoredWord, WordStart, run_searches, search_best_words
from nextword_bench.suggestion.subword import SubwordSuggester
from nextword_bench.suggestion.token_trie import Node, UncachedNodeEvaluator
from nextword_bench.suggestion.tree_attention import assign_slots, compact_slots

# A draft repeats the arithmetic of its tokens. Beyond these, that costs more than the pass that it saves.
_MAX_DRAFT_TOKENS = 4


def make_packed_suggester(model: PackedModel) -> SubwordSuggester:
    """Create the suggester of `model`. With sliding windows, each branch is encoded from its start."""
    if any(layer.window < math.inf for layer in model.info.cache_layers):
        return SubwordSuggester(model, UncachedNodeEvaluator(model))
    return _DraftingSuggester(model)


class _DraftingSuggester(SubwordSuggester):
    """A suggester that evaluates a new context and its likeliest children in one pass, instead of two.

    The draft model predicts those children. It affects only which nodes are cached, and so never the result.
    """

    def __init__(self, model: PackedModel) -> None:
        self._tree = PackedTreeAttention(model)
        super().__init__(model, self._tree)

    @override
    def _search_words(self, start: WordStart, typed_text: str, k: int, margin: float) -> list[ScoredWord]:
        # The root, `k` paths and at least one more fill whole tiles of the matrix products.
        batch_size = round_up(k + 2, TILE_ROWS) - 1
        create_search = partial(search_best_words, start, typed_text, k, margin, batch_size)
        root = start.node
        if root.logprobs is None and (logits := self._tree.draft_logits(root)) is not None:
            root.logprobs = logits.log_softmax(-1).numpy()
            children = next(create_search(), [])
            root.logprobs = None
            start.trie.evaluate_nodes([root, *children])
        return run_searches(start.trie, [create_search()])[0]


class PackedTreeAttention:
    """A node evaluator with tree attention on the CPU kernels."""

    def __init__(self, model: PackedModel) -> None:
        self._state = PackedTreeState(model)

    def compute_logits(self, nodes: Sequence[Node]) -> Tensor:
        start_slot = self._state.slot_count
        token_ids, positions, is_visible, output_indices = assign_slots(nodes, start_slot)
        # The kernels compute logits for the last tokens of a pass, so each run of outputs ends one.
        stops = [index + 1 for index, following in pairwise([*output_indices, -1]) if following != index + 1]
        logits = []
        for start, stop in pairwise([0, *stops]):
            logit_count = sum(start <= index < stop for index in output_indices)
            mask = is_visible[start:stop, : start_slot + stop].copy()  # the kernels need it contiguous
            logits.append(
                self._state.forward_tree(token_ids[start:stop], positions[start:stop], mask, logit_count)
            )
        return logits[0] if len(logits) == 1 else torch.cat(logits)

    def retain_path(self, path: Sequence[Node]) -> None:
        self._state.retain_slots(compact_slots(path))

    def draft_logits(self, node: Node) -> Tensor | None:
        """Return the draft model's logits after `node`, if it is a short extension of the cache."""
        path = node.get_uncached_path()
        if len(path) > _MAX_DRAFT_TOKENS or path[0].position != self._state.slot_count:
            return None
        logits = self._state.draft_tokens(torch.tensor([[step.token for step in path]]))
        self._state.rollback_tokens(len(path))
        return logits[0, -1]
