"""A prefix tree of token sequences, in which the model evaluates each shared prefix once."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nextword_bench.models.protocol import Model
from nextword_bench.suggestion.likelihood import get_tokens_per_pass


@dataclass(eq=False, slots=True)
class Node:
    """One token in the trie. Together with its ancestors, it represents a sequence."""

    parent: Node | None
    token: int
    position: int
    state: Any = None  # set by the evaluator: what it needs to continue from this node
    logprobs: NDArray[np.float32] | None = None  # of the next token
    end_logprob: float = 0.0  # the log-probability that the next token ends the current word

    def get_uncached_path(self, scheduled_nodes: Container[Node] = ()) -> list[Node]:
        """Return the path to this node from below the nearest ancestor that has a state or is scheduled."""
        path = [self]
        parent = self.parent
        while parent is not None and parent.state is None and parent not in scheduled_nodes:
            path.append(parent)
            parent = parent.parent
        return path[::-1]


class NodeEvaluator(Protocol):
    def compute_logits(self, nodes: Sequence[Node]) -> Tensor:
        """Return the [nodes, vocabulary] logits after `nodes`, in which ancestors precede descendants."""

    def retain_path(self, path: Sequence[Node]) -> None:
        """Release the state of all nodes except those of `path`, which form one sequence."""


class TokenTrie:
    """A trie whose nodes cache next-token log-probabilities. `ends_word` masks the word-ending tokens."""

    def __init__(self, evaluator: NodeEvaluator, ends_word: NDArray[np.bool_]) -> None:
        self._evaluator = evaluator
        self._ends_word = torch.from_numpy(ends_word).float()
        # Nodes refer only to their parents. Without reference cycles, a dropped node is freed at once.
        self._nodes: dict[tuple[Node | None, int], Node] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def insert_child(self, parent: Node | None, token: int) -> Node:
        """Return the child of `parent` for `token`, and create it if it does not exist."""
        node = self._nodes.get((parent, token))
        if node is None:
            node = self._nodes[parent, token] = Node(parent, token, parent.position + 1 if parent else 0)
        return node

    def insert_sequence(self, tokens: Sequence[int]) -> list[Node]:
        """Return the path of `tokens` from the root, and create the nodes that do not exist."""
        path = []
        node = None
        for token in tokens:
            node = self.insert_child(node, token)
            path.append(node)
        return path

    @torch.inference_mode()
    def evaluate_nodes(self, nodes: Iterable[Node]) -> None:
        """Compute the log-probabilities of the `nodes` that lack them."""
        pending_nodes = [node for node in dict.fromkeys(nodes) if node.logprobs is None]
        pending_nodes.sort(key=attrgetter("position"))
        batch_size = get_tokens_per_pass(len(self._ends_word))
        for start in range(0, len(pending_nodes), batch_size):
            batch = pending_nodes[start : start + batch_size]
            logprobs = self._evaluator.compute_logits(batch).float().log_softmax(-1).cpu()
            end_logprobs = (logprobs.exp() @ self._ends_word).log().clamp(max=0)
            for node, row, end_logprob in zip(batch, logprobs.numpy(), end_logprobs.tolist(), strict=True):
                node.logprobs, node.end_logprob = row, end_logprob

    @torch.inference_mode()
    def retain_path(self, path: Sequence[Node]) -> None:
        """Drop all nodes outside `path`, and the log-probabilities of all but its last node."""
        self._nodes = {(node.parent, node.token): node for node in path}
        for node in path[:-1]:
            node.logprobs = None
        self._evaluator.retain_path(path)


class UncachedNodeEvaluator:
    """A node evaluator for any model, which encodes each node's whole sequence again."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def compute_logits(self, nodes: Sequence[Node]) -> Tensor:
        sequences = [[ancestor.token for ancestor in node.get_uncached_path()] for node in nodes]
        batch_size = max(1, get_tokens_per_pass(1) // max(map(len, sequences)))
        batches = (sequences[start : start + batch_size] for start in range(0, len(sequences), batch_size))
        return torch.cat([self._compute_last_logits(batch) for batch in batches])

    def retain_path(self, path: Sequence[Node]) -> None:
        """Do nothing, because this evaluator has no state."""

    def _compute_last_logits(self, sequences: list[list[int]]) -> Tensor:
        width = max(map(len, sequences))
        padded_rows = [[-1] * (width - len(sequence)) + sequence for sequence in sequences]
        tokens = torch.tensor(padded_rows, device=self._model.device)
        state = self._model.create_state((tokens >= 0).long(), extra_capacity=0)
        return state.forward_tokens(tokens.clamp(min=0))[:, -1]
