"""Tree attention: a trie occupies one row of the KV cache, and each token attends only to its ancestors.

Branches share their context without copying it, and one pass evaluates the branches of many words and lines.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from nextword_bench.models.huggingface.causal import HuggingFaceModel
from nextword_bench.models.huggingface.kv_cache import make_cache
from nextword_bench.suggestion.token_trie import Node


class TreeInputs(NamedTuple):
    """The inputs of a pass that appends nodes to the cache."""

    token_ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    is_visible: NDArray[np.bool_]  # [tokens, slots after the pass]
    output_indices: list[int]  # of the tokens whose logits are requested, in ascending order


def assign_slots(nodes: Sequence[Node], slot_count: int) -> TreeInputs:
    """Give `nodes` and their uncached ancestors the cache slots from `slot_count` on.

    A node's state is the slots of its ancestors and itself.
    """
    input_nodes: list[Node] = []
    output_indices = []
    for requested_node in nodes:
        for node in requested_node.get_uncached_path():
            ancestor_slots = node.parent.state if node.parent else np.empty(0, np.int32)
            node.state = np.append(ancestor_slots, np.int32(slot_count + len(input_nodes)))
            input_nodes.append(node)
        output_indices.append(len(input_nodes) - 1)
    is_visible = np.zeros((len(input_nodes), slot_count + len(input_nodes)), bool)
    for row, node in zip(is_visible, input_nodes, strict=True):
        row[node.state] = True
    return TreeInputs(
        np.array([node.token for node in input_nodes], np.int64),
        np.array([node.position for node in input_nodes], np.int64),
        is_visible,
        output_indices,
    )


def compact_slots(path: Sequence[Node]) -> NDArray[np.int64]:
    """Give the cached nodes of `path` the first slots of the cache, and return the slots that they had."""
    cached_nodes = [node for node in path if node.state is not None]
    old_slots = np.array([node.state[-1] for node in cached_nodes], np.int64)
    new_slots = np.arange(len(cached_nodes), dtype=np.int32)
    for node in cached_nodes:
        node.state = new_slots[: node.position + 1]
    return old_slots


def supports_tree_attention(model: HuggingFaceModel) -> bool:
    """Return whether every layer of `model` uses full attention with the caller's mask and positions."""
    return (
        model.module.is_backend_compatible()
        and model.accepts_cache
        and {"position_ids", "logits_to_keep"} <= model.forward_parameters
        and all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)
    )


class TreeAttention:
    """A node evaluator for a transformers module."""

    def __init__(self, model: HuggingFaceModel) -> None:
        self._model = model
        self._cache = self._make_empty_cache()

    def compute_logits(self, nodes: Sequence[Node]) -> Tensor:
        inputs = assign_slots(nodes, self._cache.get_seq_length())
        module, device = self._model.module, self._model.device
        mask = torch.full(inputs.is_visible.shape, torch.finfo(module.dtype).min, dtype=module.dtype)
        logits: Tensor = module(
            input_ids=torch.from_numpy(inputs.token_ids).to(device)[None],
            position_ids=torch.from_numpy(inputs.positions).to(device)[None],
            attention_mask=mask.masked_fill_(torch.from_numpy(inputs.is_visible), 0).to(device)[None, None],
            logits_to_keep=torch.tensor(inputs.output_indices, device=device),
            use_cache=True,
            **{str(self._model.cache_argument): self._cache},
        ).logits
        return logits[0]

    def retain_path(self, path: Sequence[Node]) -> None:
        old_slots = torch.from_numpy(compact_slots(path)).to(self._model.device)
        old_cache, self._cache = self._cache, self._make_empty_cache()
        if not len(old_slots):
            return
        for layer_index, layer in enumerate(old_cache.layers):
            if isinstance(layer, DynamicLayer) and layer.keys is not None and layer.values is not None:
                self._cache.update(layer.keys[:, :, old_slots], layer.values[:, :, old_slots], layer_index)

    def _make_empty_cache(self) -> DynamicCache:
        return make_cache(self._model.config, sys.maxsize)
