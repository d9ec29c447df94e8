"""The forward pass of a `Network` in public torch operations, for any device and dtype."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from nextword_bench.runtime.cuda_graph import GraphCache
from nextword_bench.runtime.network import Layer, Linear, Network, Norm

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
_PROMPT_BUCKET = 32  # a captured prefill's width is a multiple of this
_MAX_CAPTURED_TOKENS = 512  # a larger prefill is bound by arithmetic, not by kernel launches


class TorchRunner:
    """A `Runner` on torch operations. On CUDA it captures short prefills as graphs."""

    def __init__(self, network: Network, row_count: int, capacity: int) -> None:
        self._network = network
        embedding = network.token_embedding
        self._kv = embedding.new_zeros(
            row_count, len(network.layers), 2, network.kv_head_count, capacity, network.head_size
        )
        self.cache = [self._kv]
        self._slots = torch.arange(capacity, device=embedding.device)
        self._rotary_table = None
        if network.compute_rotary_table:
            self._rotary_table = network.compute_rotary_table(self._slots)
            # With the first half of the sines negated, a rotation needs only a swap of a head's halves.
            self._rotary_table[1, :, : network.head_size // 2].neg_()
        self._prompt = self._slots.new_zeros(row_count, min(capacity, _MAX_CAPTURED_TOKENS))
        self._prompt_padding = self._slots.new_zeros(row_count, 1)
        self._last_column = self._slots.new_zeros(1)
        self._prefill_graphs = GraphCache(embedding.device)

    def prefill(self, tokens: Tensor, start: int, padding: Tensor | None, logits_to_keep: int) -> Tensor:
        width = tokens.shape[1]
        bucket = -(-width // _PROMPT_BUCKET) * _PROMPT_BUCKET
        is_small = len(tokens) * bucket <= _MAX_CAPTURED_TOKENS
        if not (tokens.is_cuda and start == 0 and logits_to_keep == 1 and is_small):
            hidden = self._forward(tokens, self._slots[start : start + width], padding, start + width)
            return self._compute_logits(hidden[:, -logits_to_keep:])
        # The columns after `width` hold stale tokens. No earlier column attends to them, and each of
        # their slots is overwritten before a later token does.
        self._prompt[:, :width] = tokens
        self._last_column.fill_(width - 1)
        if padding is not None:
            padding = self._prompt_padding.copy_(padding)

        def prefill_bucket() -> Tensor:
            hidden = self._forward(self._prompt[:, :bucket], self._slots[:bucket], padding, bucket)
            return self._compute_logits(hidden[:, self._last_column])

        return self._prefill_graphs.replay((bucket, padding is None), prefill_bucket).clone()

    def step(self, tokens: Tensor, slot: Tensor, padding: Tensor) -> Tensor:
        return self._compute_logits(self._forward(tokens, slot, padding, len(self._slots)))

    def _forward(self, tokens: Tensor, slots: Tensor, padding: Tensor | None, slot_count: int) -> Tensor:
        """Write `tokens` at `slots`, attend to `slot_count` slots, and return the hidden states."""
        network = self._network
        positions = slots[None] if padding is None else (slots - padding).clamp(min=0)
        hidden = functional.embedding(tokens, network.token_embedding)
        if network.position_embedding is not None:
            # A prefill bucket can extend past the model's last position.
            hidden += network.position_embedding[positions.clamp(max=len(network.position_embedding) - 1)]
        rotation = None if self._rotary_table is None else self._rotary_table[:, positions, None]
        masks = {
            window: self._build_mask(slots, padding, slot_count, window)
            for window in {layer.window for layer in network.layers}
        }
        activate = _ACTIVATIONS[network.activation]
        for layer, cache in zip(network.layers, self._kv.unbind(1), strict=True):
            heads = _apply_linear(_apply_norm(hidden, layer.attention_norm), layer.qkv)
            queries, keys, values = self._split_heads(heads, layer, rotation)
            cache[:, 0].index_copy_(2, slots, keys)
            cache[:, 1].index_copy_(2, slots, values)
            attended = _compute_attention(
                queries, cache[..., :slot_count, :], masks[layer.window], layer.attention_scale
            )
            hidden += _apply_linear(attended, layer.attention_output)
            expanded = _apply_linear(_apply_norm(hidden, layer.mlp_norm), layer.mlp_input)
            if layer.is_gated:
                gate, up = expanded.chunk(2, dim=-1)
                hidden += _apply_linear(activate(gate) * up, layer.mlp_output)
            else:
                hidden += _apply_linear(activate(expanded), layer.mlp_output)
        return hidden

    def _split_heads(self, qkv: Tensor, layer: Layer, rotation: Tensor | None) -> list[Tensor]:
        """Return the queries, keys and values, each [rows, heads, n, head_size]."""
        network = self._network
        counts = [network.head_count, network.kv_head_count]
        rotated, values = qkv.unflatten(2, (-1, network.head_size)).split([sum(counts), counts[1]], dim=2)
        if layer.query_norm and layer.key_norm:
            queries, keys = rotated.split(counts, dim=2)
            rotated = torch.cat(
                [_apply_norm(queries, layer.query_norm), _apply_norm(keys, layer.key_norm)], 2
            )
        if rotation is not None:
            swapped = rotated.roll(network.head_size // 2, dims=-1)
            rotated = torch.addcmul(rotated * rotation[0], swapped, rotation[1]).to(qkv.dtype)
        return [heads.transpose(1, 2) for heads in (*rotated.split(counts, dim=2), values)]

    def _build_mask(
        self, slots: Tensor, padding: Tensor | None, slot_count: int, window: int | None
    ) -> Tensor | None:
        """Return the additive mask, [rows, 1, n, slot_count], or None where it is the plain causal one."""
        if padding is None and len(slots) == slot_count and (window is None or window >= slot_count):
            return None
        # A padding token attends to itself: a query without any key would give NaN.
        first_slots = torch.zeros_like(slots)[None] if padding is None else padding.minimum(slots)
        if window is not None:
            first_slots = first_slots.maximum(slots - window + 1)
        key_slots = self._slots[:slot_count]
        is_masked = (key_slots > slots[:, None]) | (key_slots < first_slots[..., None])
        return self._kv.new_zeros(is_masked.shape).masked_fill_(is_masked, -torch.inf)[:, None]

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        return _apply_linear(_apply_norm(hidden, self._network.final_norm), self._network.head)


def _apply_linear(inputs: Tensor, linear: Linear) -> Tensor:
    return functional.linear(inputs, linear.weight, linear.bias)


def _apply_norm(inputs: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(inputs, norm.weight.shape, norm.weight, norm.epsilon)
    return functional.layer_norm(inputs, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)


def _compute_attention(queries: Tensor, cache: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Return [rows, n, heads * head_size], from a [rows, 2, kv_heads, slots, head_size] `cache`."""
    row_count, head_count, width, head_size = queries.shape
    group_size = head_count // cache.shape[2]
    if width == 1:  # the heads of a group act as the queries of one head, so the cache is not copied
        queries = queries.reshape(row_count, -1, group_size, head_size)
    elif group_size > 1:  # `enable_gqa` would select the unfused kernel for a mask or for float32
        cache = cache.repeat_interleave(group_size, dim=2)
    attended = functional.scaled_dot_product_attention(
        queries, cache[:, 0], cache[:, 1], mask, is_causal=mask is None, scale=scale
    )
    return attended.reshape(row_count, head_count, width, head_size).transpose(1, 2).flatten(2)
