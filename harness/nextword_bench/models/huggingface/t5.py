"""A T5 decoder, on the module's own weights, whose beams share one KV cache per source.

The rows of one source form a group, and attend as separate queries to one set of keys and values. This also
applies to self-attention: each token takes a slot in its group's cache, and a mask restricts each row to the
slots of its ancestors. Reordering beams therefore copies no keys or values.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

# With more rows, the transposed product gains less, and transposing its result costs more.
_MAX_TRANSPOSED_ROWS = 128


@dataclass(frozen=True)
class _AttentionWeights:
    norm: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor

    @classmethod
    def from_modules(cls, norm: Any, attention: Any) -> Self:
        return cls(
            norm.weight, attention.q.weight, attention.k.weight, attention.v.weight, attention.o.weight
        )


@dataclass(frozen=True)
class _LayerWeights:
    self_attention: _AttentionWeights
    cross_attention: _AttentionWeights
    mlp_norm: Tensor
    up_projection: Tensor
    gated_projection: Tensor | None  # since T5 1.1, its output is multiplied by the activation
    down_projection: Tensor
    activation: Callable[[Tensor], Tensor]

    @classmethod
    def from_block(cls, block: Any, is_gated: bool) -> Self:
        self_attention, cross_attention, feed_forward = block.layer
        mlp = feed_forward.DenseReluDense
        return cls(
            _AttentionWeights.from_modules(self_attention.layer_norm, self_attention.SelfAttention),
            _AttentionWeights.from_modules(cross_attention.layer_norm, cross_attention.EncDecAttention),
            feed_forward.layer_norm.weight,
            (mlp.wi_0 if is_gated else mlp.wi).weight,
            mlp.wi_1.weight if is_gated else None,
            mlp.wo.weight,
            mlp.act.forward,
        )


@dataclass(frozen=True)
class T5Decoder:
    """A T5 module, with direct references to the weights of its decoder layers."""

    module: Any
    layers: Sequence[_LayerWeights]


def build_t5_decoder(module: Any) -> T5Decoder | None:
    """Return the decoder of `module`, or None if it is not T5 or has float16 weights.

    In float16, transformers clamps T5's activations against overflow, and this implementation does not.
    """
    config = module.config
    if config.model_type != "t5" or any(weight.dtype == torch.float16 for weight in module.parameters()):
        return None
    layers = [_LayerWeights.from_block(block, config.is_gated_act) for block in module.decoder.block]
    return T5Decoder(module, layers)


class T5State:
    """The decode state of a `T5Decoder`, for at most `capacity` tokens per row."""

    def __init__(
        self, decoder: T5Decoder, encoder_states: Tensor, source_mask: Tensor, capacity: int
    ) -> None:
        self._module, self._layers = decoder.module, decoder.layers
        config = self._module.config
        self._head_shape, self._epsilon = (config.num_heads, config.d_kv), config.layer_norm_epsilon
        first_attention = self._module.decoder.block[0].layer[0].SelfAttention
        self._position_bias = first_attention.compute_bias(capacity, 1)[0, :, :, 0]  # [heads, distance]
        source_bias = torch.where(source_mask.bool(), 0, -math.inf).to(encoder_states.dtype)
        self._source_bias = source_bias[:, None, None]
        flat_states = encoder_states.flatten(0, 1)
        # Both caches hold the keys and values of each layer, as [groups, heads, slots, width].
        self._cross_cache = [
            [
                self._split_heads(_apply_linear(flat_states, weight))
                for weight in (layer.cross_attention.key, layer.cross_attention.value)
            ]
            for layer in self._layers
        ]
        self._self_cache = [[tensor[:, :, :0] for tensor in pair] for pair in self._cross_cache]
        self._length = 0
        self._slot_positions = source_mask.new_empty(0)  # the position of each slot's token in its sequence
        self._masked_slots = source_mask.new_empty(len(source_mask), 0, dtype=torch.bool)  # [rows, slots]

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        start = len(self._slot_positions)
        bias = self._add_slots(tokens.shape[1])
        end = len(self._slot_positions)
        if end > self._self_cache[0][0].shape[2]:
            self._grow_self_cache(start, 2 * end)
        x = self._module.decoder.embed_tokens(tokens).flatten(0, 1)
        for layer, (keys, values), cross_cache in zip(
            self._layers, self._self_cache, self._cross_cache, strict=True
        ):
            attention = layer.self_attention
            normed = self._apply_norm(x, attention.norm)
            keys[:, :, start:end] = self._split_heads(_apply_linear(normed, attention.key))
            values[:, :, start:end] = self._split_heads(_apply_linear(normed, attention.value))
            x = x + self._compute_attention(attention, normed, (keys[:, :, :end], values[:, :, :end]), bias)

            normed = self._apply_norm(x, layer.cross_attention.norm)
            x = x + self._compute_attention(layer.cross_attention, normed, cross_cache, self._source_bias)

            normed = self._apply_norm(x, layer.mlp_norm)
            hidden = layer.activation(_apply_linear(normed, layer.up_projection))
            if layer.gated_projection is not None:
                hidden = hidden * _apply_linear(normed, layer.gated_projection)
            x = x + _apply_linear(hidden, layer.down_projection)
        x = x.unflatten(0, tokens.shape)[:, -logits_to_keep:].flatten(0, 1)
        x = self._apply_norm(x, self._module.decoder.final_layer_norm.weight)
        if self._module.config.scale_decoder_outputs:
            x = x * x.shape[1] ** -0.5
        return _apply_linear(x, self._module.lm_head.weight).view(len(tokens), logits_to_keep, -1)

    def select_rows(self, rows: Tensor) -> None:
        group_count = len(self._source_bias)
        row_groups = rows // (len(self._masked_slots) // group_count)
        self._masked_slots = self._masked_slots[rows]
        selected_groups, group_sizes = row_groups.unique_consecutive(return_counts=True)
        if len(set(group_sizes.tolist())) > 1:  # groups must have equal sizes, so each row becomes a group
            selected_groups = row_groups
        if selected_groups.tolist() != list(range(group_count)):
            self._source_bias = self._source_bias[selected_groups]
            for pair in (*self._cross_cache, *self._self_cache):
                pair[:] = [tensor.index_select(0, selected_groups) for tensor in pair]

    def _add_slots(self, token_count: int) -> Tensor:
        """Add `token_count` slots per row. Return their attention bias, [groups, heads, new slots, slots]."""
        group_count = len(self._source_bias)
        rows_per_group = len(self._masked_slots) // group_count
        slots = torch.arange(rows_per_group * token_count, device=self._masked_slots.device)
        rows, positions = slots // token_count, self._length + slots % token_count
        new_slot_mask = (rows[:, None] != rows) | (positions[:, None] < positions)
        mask = torch.cat(
            [self._masked_slots.repeat_interleave(token_count, 0), new_slot_mask.repeat(group_count, 1)],
            dim=1,
        )
        self._masked_slots = mask[token_count - 1 :: token_count]
        self._length += token_count
        self._slot_positions = torch.cat([self._slot_positions, positions])
        bias: Tensor = self._position_bias[:, (positions[:, None] - self._slot_positions).clamp(min=0)]
        return bias.masked_fill(mask.view(group_count, 1, len(slots), -1), -math.inf)

    def _grow_self_cache(self, used_slots: int, slot_count: int) -> None:
        for pair in self._self_cache:
            for index, old_buffer in enumerate(pair):
                pair[index] = old_buffer.new_empty(*old_buffer.shape[:2], slot_count, old_buffer.shape[3])
                pair[index][:, :, :used_slots] = old_buffer[:, :, :used_slots]

    def _compute_attention(
        self, weights: _AttentionWeights, x: Tensor, keys_and_values: Sequence[Tensor], bias: Tensor
    ) -> Tensor:
        keys, values = keys_and_values
        queries = self._split_heads(_apply_linear(x, weights.query))
        context = scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)
        return _apply_linear(context.transpose(1, 2).reshape(len(x), -1), weights.output)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.view(len(self._source_bias), -1, *self._head_shape).transpose(1, 2)

    def _apply_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight.shape, weight, self._epsilon)


def _apply_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`. For few rows, MKL is up to three times as fast with `weight` on the left."""
    if x.is_cpu and 1 < len(x) <= _MAX_TRANSPOSED_ROWS:
        return (weight @ x.T).T.contiguous()
    return linear(x, weight)
