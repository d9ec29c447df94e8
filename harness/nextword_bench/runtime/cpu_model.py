"""The `Model` protocol over packed weights and the compiled forward pass, which computes in float32."""

import math
import weakref
from collections import deque
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nextword_bench.models.protocol import ModelInfo, Tokenizer
from nextword_bench.runtime.cpu_forward import forward
from nextword_bench.runtime.cpu_layout import (
    BFLOAT16,
    Array,
    ForwardBatch,
    PackedNetwork,
    Workspace,
    allocate_aligned,
    round_up,
)
from nextword_bench.runtime.cpu_tiles import PANEL_WIDTH, PLANE_COUNT, TILE_ROWS
from nextword_bench.runtime.network import Network
from nextword_bench.runtime.paged_cache import PagedCache, create_empty_pool
from nextword_bench.runtime.threads import run_on_threads
from nextword_bench.runtime.weight_packing import pack_weights

_MAX_CHUNK_TOKENS = 132  # a multiple of TILE_ROWS; more would evict a stage's input from the CPU's caches
_MAX_IDLE_POOL_FRACTION = 0.5  # of the size of the weights
_ROW_PADDING = 16  # rows that are a multiple of 4 KB apart would evict each other from the L1 cache
# Up to this many tokens, an exact pass waits for memory. Beyond it, a longer draft gains nothing.
_TOKENS_PER_16_BIT_PASS, _TOKENS_PER_32_BIT_PASS = 5, 12
_NO_TREE_MASK = np.zeros((0, 0), np.bool)


class PackedModel:
    """A model that runs on the CPU kernels, and has an int8 draft model for speculative decoding."""

    device = "cpu"

    def __init__(self, network: Network, tokenizer: Tokenizer, info: ModelInfo) -> None:
        self.weights, self.tokenizer, self.info = pack_weights(network), tokenizer, info
        is_16_bit = self.weights.target.matrices["format"][0] == BFLOAT16
        self.tokens_per_pass = _TOKENS_PER_16_BIT_PASS if is_16_bit else _TOKENS_PER_32_BIT_PASS
        self._compute_rotary_table = network.compute_rotary_table
        self._rotary_table = np.zeros((0, 2, network.head_size // 2), np.float32)
        self._idle_pools: deque[Array] = deque(maxlen=1)
        # The first pass compiles the kernels, or loads them from numba's cache.
        mask = torch.ones(1, 1, dtype=torch.long)
        self.create_state(mask, extra_capacity=0).forward_tokens(torch.zeros_like(mask))

    def create_state(self, mask: Tensor, extra_capacity: int) -> PackedState:
        return PackedState(self, mask, extra_capacity)

    def get_rotary_table(self, position_count: int) -> Array:
        """Return the table for at least `position_count` positions. It is empty without rotary positions."""
        table = self._rotary_table
        if self._compute_rotary_table and len(table) < position_count:
            halves = self._compute_rotary_table(torch.arange(2 * position_count))[..., : table.shape[2]]
            table = self._rotary_table = halves.transpose(0, 1).contiguous().numpy()
        return table

    def acquire_pool(self) -> Array:
        """Return the previous call's page pool if it was retained, since new memory causes page faults."""
        try:
            return self._idle_pools.pop()
        except IndexError:
            network = self.weights.target
            return create_empty_pool(len(network.windows) * network.kv_head_count, network.head_size)

    def release_pool(self, cache: PagedCache) -> None:
        if cache.pool.nbytes <= self.info.size_bytes * _MAX_IDLE_POOL_FRACTION:
            self._idle_pools.append(cache.pool)

    def create_workspace(self, token_count: int, position_count: int, partition_count: int) -> Workspace:
        network = self.weights.target
        width, panel_counts = network.norms.shape[2], network.matrices["panel_count"][:-1]
        max_group_count = int(self.weights.draft.matrices["group_count"].max())
        row_sizes = {
            "residual": width,
            "hidden": max(width, network.head_count * network.head_size),
            # A gate's outputs follow those of the matrix before it.
            "expanded": PANEL_WIDTH * int((panel_counts[1:] + panel_counts[:-1]).max()),
            "quantized": 2 * PLANE_COUNT * max_group_count,
            "input_scales": max_group_count,
        }
        buffers = {
            name: allocate_aligned([token_count, round_up(size) + _ROW_PADDING])
            for name, size in row_sizes.items()
        }
        attention_width = round_up(network.head_size) + round_up(position_count) + _ROW_PADDING
        attention = allocate_aligned([partition_count, TILE_ROWS, attention_width])
        return Workspace(**buffers, attention=attention, task_counters=np.zeros((2, 16), np.int64))


class PackedState:
    """The decoding state of one batch. Padding is never computed: each row's cache starts at position 0."""

    def __init__(self, model: PackedModel, mask: Tensor, extra_capacity: int) -> None:
        self._model, self._capacity = model, mask.shape[1] + extra_capacity
        self._lengths: list[int] = (-(mask == 0).sum(dim=1)).tolist()  # negative while padding remains
        self._cache = PagedCache(len(mask), self._capacity, model.acquire_pool())
        weakref.finalize(self, model.release_pool, self._cache)
        self._workspace: Workspace | None = None

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        logits = self._compute_logits(self._model.weights.target, tokens, logits_to_keep)
        return torch.from_numpy(logits[..., : self._model.info.vocabulary_size])

    def draft_tokens(self, tokens: Tensor) -> Tensor:
        logits = self._compute_logits(self._model.weights.draft, tokens, tokens.shape[1])
        size = self._model.info.vocabulary_size
        logits += logits[..., size, None].copy()
        return torch.from_numpy(logits[..., :size])

    def rollback_tokens(self, token_count: int) -> None:
        self._lengths = [length - token_count for length in self._lengths]

    def select_rows(self, rows: Tensor) -> None:
        indices = rows.tolist()
        self._cache.select_rows(indices)
        self._lengths = [self._lengths[index] for index in indices]

    def _compute_logits(self, network: PackedNetwork, tokens: Tensor, logits_to_keep: int) -> Array:
        """Append `tokens` to the cache, and return [rows, logits_to_keep, padded vocabulary] logits."""
        starts, (row_count, width) = self._lengths, tokens.shape
        self._lengths = [start + width for start in starts]
        self._cache.allocate_pages([max(0, start) for start in starts], self._lengths)
        # Plain lists cost less than numpy's calls for the few tokens of a step.
        logitless_entries, logit_entries = [], []
        for row, (start, row_tokens) in enumerate(zip(starts, tokens.tolist(), strict=True)):
            for column, token_id in enumerate(row_tokens):
                if column >= width - logits_to_keep:
                    logit_entries.append((token_id, row, max(0, start + column)))
                elif start + column >= 0:
                    logitless_entries.append((token_id, row, start + column))
        token_ids, rows, slots = np.array(logitless_entries + logit_entries, np.int64, order="F").T
        logits = self._run_passes(network, token_ids, rows, slots, slots, _NO_TREE_MASK, len(logit_entries))
        return logits.reshape(row_count, logits_to_keep, -1)

    def _run_passes(
        self,
        network: PackedNetwork,
        token_ids: Array,
        rows: Array,
        slots: Array,
        positions: Array,
        is_visible: Array,
        logit_count: int,
    ) -> Array:
        """Process the fields of a `ForwardBatch` in chunks, and return the last `logit_count` logits."""
        # The kernels check no index.
        info = self._model.info
        max_positions = len(network.position_embedding) or info.max_positions or math.inf
        _check_indices(token_ids, info.vocabulary_size, "token id", "the model's vocabulary")
        _check_indices(positions, min(max(self._lengths), max_positions), "position", "the valid positions")
        logits = np.empty((logit_count, network.matrices[-1]["panel_count"] * PANEL_WIDTH), np.float32)
        token_count, cache = len(token_ids), self._cache
        chunk_size = round_up(math.ceil(token_count / math.ceil(token_count / _MAX_CHUNK_TOKENS)), TILE_ROWS)
        workspace = self._get_workspace(chunk_size)
        for start in range(0, token_count, chunk_size):
            chunk, logit_start = slice(start, start + chunk_size), start + logit_count - token_count
            batch = ForwardBatch(
                token_ids=token_ids[chunk],
                rows=rows[chunk],
                slots=slots[chunk],
                positions=positions[chunk],
                is_visible=is_visible[chunk],
                rotary_table=self._model.get_rotary_table(max(self._lengths)),
                page_table=cache.page_table,
                keys=cache.get_key_view(),
                values=cache.pool,
                logits=logits[max(0, logit_start) : max(0, logit_start + chunk_size)],
            )
            workspace.task_counters.fill(0)
            run_on_threads(partial(forward, network, batch, workspace), len(workspace.attention))
        return logits

    def _get_workspace(self, token_count: int) -> Workspace:
        workspace, thread_count = self._workspace, torch.get_num_threads()
        if (
            workspace is None
            or len(workspace.residual) < token_count
            or len(workspace.attention) != thread_count
        ):
            workspace = self._workspace = self._model.create_workspace(
                token_count, self._capacity, thread_count
            )
        return workspace


def _check_indices(indices: Array, stop: float, name: str, range_name: str) -> None:
    for index in indices.tolist():
        if not 0 <= index < stop:
            raise IndexError(f"{name} {index} is outside {range_name}, from 0 to {stop - 1}")
