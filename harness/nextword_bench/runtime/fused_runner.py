"""The decode step as five Triton kernels a layer. Prefill stays on torch's matrix products."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from nextword_bench.runtime import triton_kernels as kernels
from nextword_bench.runtime.network import Activation, Layer, Linear, Network, Norm
from nextword_bench.runtime.self_check import check_logits, make_probe_tokens
from nextword_bench.runtime.tiling import TensorCoreTile, choose_attention_tile, choose_linear_tile
from nextword_bench.runtime.torch_runner import TorchRunner

_EMBEDDING_BLOCK = 1024
_MERGE_TILE_SIZE = 4096  # partial results that one program of `merge_splits` reads
_PROBE_WIDTH = 8


@dataclass(frozen=True)
class KernelLaunch:
    """A Triton kernel with its grid and its arguments."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    warp_count: int

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warp_count, "enable_fp_fusion": True}


class FusedRunner(TorchRunner):
    """A `Runner` whose step runs on the Triton kernels."""

    def __init__(self, network: Network, row_count: int, capacity: int) -> None:
        super().__init__(network, row_count, capacity)
        self._row_count, self._capacity = row_count, capacity
        self._attention_tile = choose_attention_tile(capacity, network.head_size, self._kv.itemsize)
        self._normalized = self._kv.new_empty(row_count, network.token_embedding.shape[1])

    def step(self, tokens: Tensor, slot: Tensor, padding: Tensor) -> Tensor:
        logits = self._kv.new_empty(self._row_count, 1, len(self._network.head.weight), dtype=torch.float32)
        with torch.cuda.device_of(logits):
            for launch in self.plan_launches(tokens, slot, padding, logits):
                launch.kernel[launch.grid](**launch.arguments, **launch.options)
        return logits

    def check_against_torch(self) -> None:
        """Raise unless two fused steps give the torch step's logits, on ragged rows across the last split."""
        vocabulary_size, device = len(self._network.head.weight), self._kv.device
        tokens = make_probe_tokens(self._row_count, _PROBE_WIDTH, vocabulary_size, device)
        slot_block = self._attention_tile.size
        start = max(0, (self._capacity - 1) // slot_block * slot_block - _PROBE_WIDTH // 2)
        padding = start + torch.arange(self._row_count, device=device)[:, None] % 3
        expected = self.prefill(tokens, start, padding, logits_to_keep=2)
        stop = start + _PROBE_WIDTH
        self._kv[..., stop - 2 : stop, :] = 0  # the second step must read what the first one wrote
        actual = [
            self.step(tokens[:, slot - start, None], self._slots[slot, None].clone(), padding)
            for slot in (stop - 2, stop - 1)
        ]
        check_logits(torch.cat(actual, dim=1), expected, self._kv.dtype)

    def plan_launches(
        self, tokens: Tensor, slot: Tensor, padding: Tensor, logits: Tensor
    ) -> list[KernelLaunch]:
        """Return the kernel launches of one step, which hold references to its activation buffers."""
        network, first_layer = self._network, self._network.layers[0]
        width = network.token_embedding.shape[1]
        hidden, qkv, attended, expanded = (
            self._kv.new_empty(self._row_count, size)
            for size in (
                width,
                len(first_layer.qkv.weight),
                network.head_count * network.head_size,
                first_layer.mlp_output.weight.shape[1],
            )
        )
        arguments = {
            "tokens": tokens,
            "token_stride": tokens.stride(0),
            "slot_pointer": slot,
            "padding": padding,
            "token_embedding": network.token_embedding,
            "position_embedding": network.position_embedding,
            "outputs": hidden,
            "WIDTH": width,
            "BLOCK": _EMBEDDING_BLOCK,
        }
        grid = self._row_count, cdiv(width, _EMBEDDING_BLOCK)
        launches = [KernelLaunch(kernels.embed_tokens, grid, arguments, warp_count=4)]
        splits = self._allocate_splits()
        for layer, cache in zip(network.layers, self._kv.unbind(1), strict=True):
            launches += [
                *self._plan_linear(hidden, layer.qkv, qkv, layer.attention_norm),
                *self._plan_attention(qkv, layer, cache, slot, padding, splits, attended),
                *self._plan_linear(attended, layer.attention_output, hidden),
                *self._plan_linear(hidden, layer.mlp_input, expanded, layer.mlp_norm, network.activation),
                *self._plan_linear(expanded, layer.mlp_output, hidden),
            ]
        return [*launches, *self._plan_linear(hidden, network.head, logits, network.final_norm)]

    def _plan_linear(
        self,
        inputs: Tensor,
        linear: Linear,
        outputs: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
    ) -> Iterator[KernelLaunch]:
        """Yield a linear layer's launches. It reads the residual if it has a `norm`, and else adds to it."""
        input_size, output_size = inputs.shape[-1], outputs.shape[-1]
        is_gated = len(linear.weight) == 2 * output_size
        tile = choose_linear_tile(linear.weight, is_gated, self._row_count)
        norm_arguments = {
            "inputs": inputs,
            "norm_weight": norm and norm.weight,
            "norm_bias": norm and norm.bias,
            "epsilon": norm.epsilon if norm else 0.0,
            "INPUT_SIZE": input_size,
            "INPUT_BLOCK": next_power_of_2(input_size),
        }
        arguments: dict[str, Any] = {
            "weight": linear.weight,
            "bias": linear.bias,
            "outputs": outputs,
            "OUTPUT_SIZE": output_size,
            "ACTIVATION": activation or "identity",
            "IS_GATED": is_gated,
            "ACCUMULATES": norm is None,
            "OUTPUT_BLOCK": tile.size,
        }
        block_count = cdiv(output_size, tile.size)
        if not isinstance(tile, TensorCoreTile):
            arguments |= norm_arguments | {"ROWS_PER_PROGRAM": tile.row_count}
            grid = block_count, self._row_count // tile.row_count
            yield KernelLaunch(kernels.apply_linear, grid, arguments, tile.warp_count)
            return
        if norm:
            inputs = norm_arguments["outputs"] = self._normalized
            yield KernelLaunch(kernels.normalize_rows, (self._row_count,), norm_arguments, warp_count=8)
        arguments |= {
            "inputs": inputs,
            "row_count": self._row_count,
            "INPUT_SIZE": input_size,
            "SPLIT_COUNT": tile.warp_count,
            "INPUT_BLOCK": tile.input_size,
            "STAGE_COUNT": tile.stage_count,
        }
        yield KernelLaunch(kernels.apply_linear_batch, (block_count,), arguments, tile.warp_count)

    def _allocate_splits(self) -> tuple[Tensor, Tensor] | None:
        """Return the buffers of each split's output and log-sum-exp, or None if there is one split."""
        shape = self._row_count * self._network.head_count, cdiv(self._capacity, self._attention_tile.size)
        if shape[1] == 1:
            return None
        partials = self._kv.new_empty(*shape, self._network.head_size, dtype=torch.float32)
        return partials, partials.new_empty(shape)

    def _plan_attention(
        self,
        qkv: Tensor,
        layer: Layer,
        cache: Tensor,
        slot: Tensor,
        padding: Tensor,
        splits: tuple[Tensor, Tensor] | None,
        outputs: Tensor,
    ) -> Iterator[KernelLaunch]:
        network, tile = self._network, self._attention_tile
        partials, log_sums = splits or (outputs, None)
        cosines, sines = (None, None) if self._rotary_table is None else self._rotary_table.unbind()
        split_count = cdiv(self._capacity, tile.size)
        head_block = next_power_of_2(network.head_size)
        arguments = {
            "qkv": qkv,
            "query_norm": layer.query_norm and layer.query_norm.weight,
            "key_norm": layer.key_norm and layer.key_norm.weight,
            "epsilon": layer.query_norm.epsilon if layer.query_norm else 0.0,
            "cosine_table": cosines,
            "sine_table": sines,
            "cache": cache,
            "row_stride": cache.stride(0),
            "capacity": self._capacity,
            "slot_pointer": slot,
            "padding": padding,
            "window": layer.window or self._capacity,
            "scale": layer.attention_scale,
            "outputs": partials,
            "log_sums": log_sums,
            "HEAD_COUNT": network.head_count,
            "KV_HEAD_COUNT": network.kv_head_count,
            "HEAD_SIZE": network.head_size,
            "HEAD_BLOCK": head_block,
            "SLOT_BLOCK": tile.size,
        }
        grid = network.head_count, split_count, self._row_count
        yield KernelLaunch(kernels.compute_attention, grid, arguments, tile.warp_count)
        if splits:
            split_block = next_power_of_2(split_count)
            column_block = min(head_block, max(1, _MERGE_TILE_SIZE // split_block))
            arguments = {
                "partials": partials,
                "log_sums": log_sums,
                "split_count": split_count,
                "outputs": outputs,
                "HEAD_SIZE": network.head_size,
                "COLUMN_BLOCK": column_block,
                "SPLIT_BLOCK": split_block,
            }
            merge_grid = len(partials), cdiv(network.head_size, column_block)
            yield KernelLaunch(kernels.merge_splits, merge_grid, arguments, warp_count=4)
