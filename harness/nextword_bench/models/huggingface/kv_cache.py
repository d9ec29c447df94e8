"""A KV cache that appends in place. The default cache of transformers is copied at every step."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionCacheLayerMixin,
)

from nextword_bench.models.protocol import CacheLayer

# Positions are reserved in increments, so a large token limit costs little memory if generation ends early.
_RESERVE_POSITIONS = 256


def make_cache(config: PreTrainedConfig, capacity: int) -> DynamicCache:
    """Return the cache that `generate` would create, with full-attention layers that append in place.

    `capacity` is the maximum number of positions per row.
    """
    return _InPlaceCache(config, capacity)


def describe_cache_layers(config: PreTrainedConfig, itemsize: int) -> tuple[CacheLayer, ...]:
    """Return the size of each cache layer for elements of `itemsize` bytes.

    The result is empty if any layer stores a recurrent state or a latent instead of keys and values.
    """
    descriptions = []
    for layer, layer_config in zip(DynamicCache(config=config).layers, config.per_layer_config, strict=False):
        if not isinstance(layer, CacheLayerMixin | LinearAttentionCacheLayerMixin):
            continue  # this layer reads another layer's cache
        is_latent = getattr(layer_config, "kv_lora_rank", None)
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or is_latent:
            return ()
        head_count = getattr(layer_config, "num_key_value_heads", None) or layer_config.num_attention_heads
        head_size = (
            getattr(layer_config, "head_dim", None)
            or layer_config.hidden_size // layer_config.num_attention_heads
        )
        window = layer.sliding_window if isinstance(layer, DynamicSlidingWindowLayer) else math.inf
        descriptions.append(CacheLayer(2 * head_count * head_size * itemsize, window))
    return tuple(descriptions)


def compute_reserved_length(required_length: int, capacity: int) -> int:
    """Return the number of positions to allocate: `required_length`, plus an increment up to `capacity`."""
    return max(required_length, min(required_length + _RESERVE_POSITIONS, capacity))


class _InPlaceCache(DynamicCache):
    """A cache whose reordering copies only the positions that differ, since beams share long prefixes."""

    def __init__(self, config: PreTrainedConfig, capacity: int) -> None:
        super().__init__(config=config)
        self.layers = [
            _InPlaceLayer(capacity) if type(layer) is DynamicLayer else layer for layer in self.layers
        ]
        # [rows, positions]: the index of the row that originally computed each entry.
        self._origins: Tensor | None = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        layers = [layer for layer in self.layers if isinstance(layer, _InPlaceLayer) and layer.buffers]
        # On an accelerator, finding the differences would synchronize with the host.
        if len(layers) < len(self.layers) or not all(layer.buffers[0].is_cpu for layer in layers):
            super().reorder_cache(beam_idx)  # type: ignore[arg-type]
            return
        row_count, length = len(layers[0].buffers[0]), layers[0].get_seq_length()
        origins = torch.arange(row_count)[:, None].repeat(1, length)
        if self._origins is not None:
            origins[:, : self._origins.shape[1]] = self._origins
        self._origins = origins[beam_idx]
        if len(beam_idx) != row_count:
            super().reorder_cache(beam_idx)  # type: ignore[arg-type]
            return
        changes = (self._origins != origins).nonzero()
        if len(changes):
            changed_rows, span = changes[:, 0].unique(), slice(int(changes[:, 1].min()), length)
            for layer in layers:
                for buffer in layer.buffers:
                    view = buffer[:, :, span]
                    view.index_copy_(0, changed_rows, view.index_select(0, beam_idx[changed_rows]))


class _InPlaceLayer(DynamicLayer):
    """A cache layer whose `keys` and `values` are views of two [rows, heads, positions, width] buffers."""

    def __init__(self, capacity: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._capacity = capacity
        self.buffers: list[Tensor] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if not self.buffers or end > self.buffers[0].shape[2]:
            self._grow_buffers(key_states, value_states, start, compute_reserved_length(end, self._capacity))
        self.buffers[0][:, :, start:end] = key_states
        self.buffers[1][:, :, start:end] = value_states
        return self._update_views(end)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.buffers:
            self.buffers = [buffer.index_select(0, beam_idx.to(buffer.device)) for buffer in self.buffers]
            self._update_views(self.get_seq_length())

    def _grow_buffers(self, keys: Tensor, values: Tensor, used_length: int, new_length: int) -> None:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        new_buffers = [
            states.new_empty(*states.shape[:2], new_length, states.shape[3]) for states in (keys, values)
        ]
        for old_buffer, new_buffer in zip(self.buffers, new_buffers, strict=False):
            new_buffer[:, :, :used_length] = old_buffer[:, :, :used_length]
        self.buffers = new_buffers

    def _update_views(self, length: int) -> tuple[Tensor, Tensor]:
        keys, values = self.buffers[0][:, :, :length], self.buffers[1][:, :, :length]
        self.keys, self.values = keys, values
        return keys, values
