"""Packs a `Network` into the layout of the CPU kernels, exactly and as an int8 draft model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from nextword_bench.runtime.cpu_layout import (
    BFLOAT16,
    FLOAT32,
    INT8,
    MATRIX_DTYPE,
    Array,
    PackedNetwork,
    allocate_aligned,
    round_up,
)
from nextword_bench.runtime.cpu_tiles import PANEL_WIDTH, PLANE_COUNT
from nextword_bench.runtime.network import Layer, Linear, Network, Norm

_CHUNK_WEIGHTS = 1 << 18  # the temporaries of this many weights stay in the CPU's cache
_SAMPLED_TOKENS = 4096  # sufficient to estimate the mean and the standard deviation of the head's weights
# The inputs that share an int8 scale. The exact head is summed in such blocks too: a logit of GPT-2 is near
# -100, mostly from a few large terms, which in one long sum would round away the others.
_BLOCK_DEPTH = 192
_PAGE_WORDS = 1024
_NO_WINDOW = 1 << 40


@dataclass(frozen=True)
class PackedWeights:
    """The exact and the draft network.

    The draft's head omits the mean logit. It computes that in the column after the vocabulary instead.
    """

    target: PackedNetwork
    draft: PackedNetwork


class _PackedMatrices(NamedTuple):
    planes: Array
    matrices: Array
    scales: Array
    biases: Array


def pack_weights(network: Network) -> PackedWeights:
    """Pack `network`. A matrix whose weights are all bfloat16 values is stored in 16 bits, without loss."""
    linears = [linear for layer in network.layers for linear in _list_linears(layer, network.head_size)]
    head = network.head.weight
    is_tied = head.data_ptr() == network.token_embedding.data_ptr()
    exact_linears = [*linears, network.head, *([] if is_tied else [Linear(network.token_embedding, None)])]
    exact = _pack_linears(exact_linears, is_draft=False)
    exact.matrices["block_groups"][len(linears)] = _BLOCK_DEPTH // PLANE_COUNT

    norms = [norm for layer in network.layers for norm in (layer.attention_norm, layer.mlp_norm)]
    head_norms = [norm for layer in network.layers for norm in (layer.query_norm, layer.key_norm) if norm]
    positions = network.position_embedding
    target = PackedNetwork(
        planes=exact.planes,
        matrices=exact.matrices[: len(linears) + 1],
        scales=exact.scales,
        biases=exact.biases,
        norms=_stack_norms([*norms, network.final_norm]),
        head_norms=_copy_to_numpy([norm.weight for norm in head_norms]).reshape(-1, 2, network.head_size),
        attention_scales=np.array([layer.attention_scale for layer in network.layers], np.float32),
        windows=np.array([layer.window or _NO_WINDOW for layer in network.layers], np.int64),
        embedding_planes=exact.planes,
        embedding_matrix=exact.matrices[-1:],
        position_embedding=_copy_to_numpy([] if positions is None else [positions]).reshape(
            -1, head.shape[1]
        ),
        head_count=network.head_count,
        kv_head_count=network.kv_head_count,
        head_size=network.head_size,
        epsilon=float(network.final_norm.epsilon),
        has_layer_norm=network.final_norm.bias is not None,
        has_gelu=network.activation == "gelu_tanh",
    )

    # A few inputs of GPT-2's head are 100 times as large as the others, and their weights hardly vary.
    # Quantized directly, those weights would make 1 draft token in 9 wrong; standardized, 1 in 100.
    head_std, head_mean = torch.std_mean(head[:: 1 + len(head) // _SAMPLED_TOKENS].float(), dim=0)
    head_std.clamp_(min=1e-8)
    draft_head = torch.from_numpy(allocate_aligned([len(head) + 1, head.shape[1]]))
    torch.sub(head, head_mean, out=draft_head[:-1])
    draft_head[-1] = head_mean
    draft = _pack_linears([*linears, Linear(draft_head.div_(head_std), None)], is_draft=True)
    draft_norms = target.norms.copy()
    draft_norms[-1] *= head_std.numpy()
    return PackedWeights(target, target._replace(**draft._asdict(), norms=draft_norms))


def _list_linears(layer: Layer, head_size: int) -> list[Linear]:
    """Return the matrices of `layer` in the order of `cpu_layout`."""

    def pad_heads(tensor: Tensor) -> Tensor:
        padding = (*(0, 0) * (tensor.ndim - 1), 0, -head_size % PANEL_WIDTH)
        return pad(tensor.unflatten(0, (-1, head_size)), padding).flatten(0, 1) if any(padding) else tensor

    def select_outputs(linear: Linear, outputs: slice) -> Linear:
        return Linear(linear.weight[outputs], None if linear.bias is None else linear.bias[outputs])

    qkv = Linear(pad_heads(layer.qkv.weight), None if layer.qkv.bias is None else pad_heads(layer.qkv.bias))
    gate_width = len(layer.mlp_input.weight) // 2 if layer.is_gated else 0
    mlp_input, gate = (
        select_outputs(layer.mlp_input, outputs) for outputs in (slice(gate_width, None), slice(gate_width))
    )
    return [qkv, layer.attention_output, mlp_input, gate, layer.mlp_output]


def _pack_linears(linears: Sequence[Linear], is_draft: bool) -> _PackedMatrices:
    matrices, biases = np.zeros(len(linears), MATRIX_DTYPE), []
    word_count = scale_count = bias_count = 0
    for matrix, linear in zip(matrices, linears, strict=True):
        width, depth = round_up(len(linear.weight)), linear.weight.shape[1]
        matrix["format"] = INT8 if is_draft else BFLOAT16 if _fits_bfloat16(linear.weight) else FLOAT32
        matrix["depth"], matrix["panel_count"] = depth, width // PANEL_WIDTH
        matrix["row_words"] = PANEL_WIDTH // 2 if matrix["format"] == BFLOAT16 else PANEL_WIDTH
        block_count, row_depth = (math.ceil(depth / _BLOCK_DEPTH), 4) if is_draft else (1, 1)
        matrix["block_groups"] = math.ceil(depth / (block_count * PLANE_COUNT * row_depth))
        matrix["group_count"] = block_count * matrix["block_groups"]
        matrix["word_offset"], matrix["scale_offset"] = word_count, scale_count
        word_count += round_up(matrix["panel_count"] * matrix["group_count"] * matrix["row_words"])
        scale_count += block_count * width if is_draft else 0
        matrix["bias_offset"] = -1 if linear.bias is None else bias_count
        if linear.bias is not None:
            biases.append(pad(linear.bias, (0, width - len(linear.bias))))
            bias_count += width

    # The planes start at evenly spread offsets within a page, so that they use different sets of a cache.
    planes = allocate_aligned([PLANE_COUNT, round_up(word_count, _PAGE_WORDS) + _PAGE_WORDS // PLANE_COUNT])
    scales = allocate_aligned([scale_count])
    for matrix, linear in zip(matrices, linears, strict=True):
        _write_matrix(linear.weight, matrix, torch.from_numpy(planes), torch.from_numpy(scales))
    return _PackedMatrices(planes, matrices, scales, _copy_to_numpy(biases))


def _write_matrix(weight: Tensor, matrix: Array, planes: Tensor, scales: Tensor) -> None:
    row_count, word_offset, scale_offset = (
        PLANE_COUNT * matrix["group_count"],
        matrix["word_offset"],
        matrix["scale_offset"],
    )
    for chunk in _split_outputs(weight, row_count * (4 if matrix["format"] == INT8 else 1)):
        if matrix["format"] == INT8:
            chunk, block_scales = _quantize_blocks(chunk, matrix["group_count"] // matrix["block_groups"])
            panel_scales = block_scales.unflatten(0, (-1, PANEL_WIDTH)).transpose(1, 2).flatten()
            scales[scale_offset : scale_offset + len(panel_scales)] = panel_scales
            scale_offset += len(panel_scales)
        words = chunk.view(torch.int32).view(-1, PANEL_WIDTH, matrix["group_count"], PLANE_COUNT)
        if matrix["format"] == BFLOAT16:
            low_halves, high_halves = words.chunk(2, dim=1)
            words = (low_halves >> 16).bitwise_and_(0xFFFF).bitwise_or_(high_halves)
        words = words.permute(3, 0, 2, 1)  # [planes, panels, groups, words of a row]
        destination = planes[:, word_offset : word_offset + words[0].numel()]
        destination.view(torch.int32).view(words.shape).copy_(words)
        word_offset += words[0].numel()


def _split_outputs(weight: Tensor, depth: int) -> Iterator[Tensor]:
    """Yield the rows of `weight` in float32 chunks, padded with zeros to whole panels and to `depth`."""
    chunk_rows = round_up(_CHUNK_WEIGHTS // depth + 1)
    for start in range(0, len(weight), chunk_rows):
        chunk = weight[start : start + chunk_rows].float()
        padding = 0, depth - chunk.shape[1], 0, -len(chunk) % PANEL_WIDTH
        yield pad(chunk, padding) if any(padding) else chunk


def _fits_bfloat16(weight: Tensor) -> bool:
    chunks = (chunk.numpy().view(np.uint32) for chunk in _split_outputs(weight, weight.shape[1]))
    return not any(np.bitwise_or.reduce(bits, axis=None) & 0xFFFF for bits in chunks)


def _quantize_blocks(chunk: Tensor, block_count: int) -> tuple[Tensor, Tensor]:
    """Return the int16 values of `chunk` in the int8 format, and their [outputs, blocks] scales.

    The kernel reads a high byte together with the low byte after it, so that is subtracted before rounding.
    """
    blocks = chunk.view(len(chunk), block_count, -1)
    scales = blocks.abs().amax(dim=2, keepdim=True).clamp_(min=1e-30) / 127
    # A pair of float32 values is moved as one float64, which keeps every elementwise operation contiguous.
    pairs = (blocks / scales).view(torch.float64).flatten(1)
    high, low = (pairs[:, index::2].contiguous().view(torch.float32) for index in (0, 1))
    low_bytes = low.round_().sub_((low / 256).floor_(), alpha=256)
    high_bytes = high.sub_(low_bytes, alpha=1 / 256).round_()
    return low_bytes.add_(high_bytes, alpha=256).to(torch.int16), scales[..., 0] / 256


def _stack_norms(norms: Sequence[Norm]) -> Array:
    vectors = [
        vector
        for norm in norms
        for vector in (norm.weight, norm.weight * 0 if norm.bias is None else norm.bias)
    ]
    return _copy_to_numpy(vectors).reshape(len(norms), 2, -1)


def _copy_to_numpy(tensors: Sequence[Tensor]) -> Array:
    """Return the elements of all `tensors` in a new float32 vector."""
    return torch.cat(
        [torch.zeros(0, dtype=torch.float32), *(tensor.float().flatten() for tensor in tensors)]
    ).numpy()
