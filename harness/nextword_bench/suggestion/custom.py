"""The evaluation of the word search's trie by a custom model."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nextword_bench.models.custom.model import CustomModel
from nextword_bench.models.custom.state_layout import count_state_bytes
from nextword_bench.suggestion.likelihood import get_tokens_per_pass
from nextword_bench.suggestion.token_trie import Node

# Every node has a copy of its state, and a KV cache is large. A state beyond this limit is computed again.
_MAX_STATE_BYTES = 1 << 28
_RETAINED_STATE_COUNT = 4  # typing may change the last tokens of a context, but not the earlier ones


class _Continuation(NamedTuple):
    """The tokens from the nearest ancestor with a state down to `node`."""

    node: Node
    tokens: list[int]
    state: Any  # None if `tokens` start at the root


class CustomNodeEvaluator:
    """A node evaluator for a custom model. A node's state is the module's, for one row, if it has one."""

    def __init__(self, model: CustomModel) -> None:
        self._model = model
        self._layout = model.state_layout
        self._bytes_by_node: dict[Node, int] = {}  # of the nodes that have a state, the oldest first
        self._state_bytes = 0

    def compute_logits(self, nodes: Sequence[Node]) -> Tensor:
        logits_by_node: dict[Node, Tensor] = {}
        pending_nodes = list(nodes)
        while pending_nodes:
            for group in self._group_ready_nodes(pending_nodes):
                tokens_per_pass = get_tokens_per_pass(self._model.info.vocabulary_size)
                state_bytes = count_state_bytes(group[0].state)
                row_count = min(
                    tokens_per_pass // len(group[0].tokens), _MAX_STATE_BYTES // (state_bytes or 1)
                )
                for batch in batched(group, max(1, row_count), strict=False):
                    logits_by_node.update(
                        zip((row.node for row in batch), self._run_pass(batch), strict=True)
                    )
            pending_nodes = [node for node in pending_nodes if node not in logits_by_node]
        return torch.stack([logits_by_node[node] for node in nodes])

    def retain_path(self, path: Sequence[Node]) -> None:
        retained_nodes = [node for node in path if node.state is not None][-_RETAINED_STATE_COUNT:]
        for node in self._bytes_by_node.keys() - retained_nodes:
            self._release_state(node)

    def _group_ready_nodes(self, nodes: Sequence[Node]) -> list[list[_Continuation]]:
        """Group the nodes that can share a pass. Omit those that will continue from another of `nodes`."""
        groups: defaultdict[Hashable, list[_Continuation]] = defaultdict(list)
        scheduled_nodes = set(nodes) if self._layout else set()
        for node in nodes:
            path = node.get_uncached_path(scheduled_nodes)
            parent = path[0].parent
            if parent in scheduled_nodes:
                continue
            batch_key = self._layout and self._layout.get_batch_key(node.position, node)
            continuation = _Continuation(node, [step.token for step in path], parent and parent.state)
            groups[len(path), parent is None, batch_key].append(continuation)
        return list(groups.values())

    def _run_pass(self, batch: Sequence[_Continuation]) -> Tensor:
        layout, state = self._layout, None
        if layout and batch[0].state is not None:
            state = layout.concatenate_states([row.state for row in batch])
        tokens = torch.tensor([row.tokens for row in batch], device=self._model.device)
        logits, state = self._model.adapter.forward_tokens(tokens, state, 1)
        if layout:
            for index, row in enumerate(batch):
                self._store_state(row.node, state if len(batch) == 1 else layout.select_rows(state, [index]))
        return logits[:, -1]

    def _store_state(self, node: Node, state: Any) -> None:
        self._release_state(node)
        node.state = state
        self._bytes_by_node[node] = count_state_bytes(state)
        self._state_bytes += self._bytes_by_node[node]
        while self._state_bytes > _MAX_STATE_BYTES:
            self._release_state(next(iter(self._bytes_by_node)))

    def _release_state(self, node: Node) -> None:
        node.state = None
        self._state_bytes -= self._bytes_by_node.pop(node, 0)
