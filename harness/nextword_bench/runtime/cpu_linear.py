"""The numba kernels that read a packed matrix: its product with a batch, and the lookup of one column."""

from typing import Any

import numpy as np
from numba import njit

from nextword_bench.runtime.cpu_kernels import F32, add_vector, compile_kernel, get_partition_range
from nextword_bench.runtime.cpu_layout import BFLOAT16, FLOAT32, INT8, Array, PackedNetwork
from nextword_bench.runtime.cpu_tiles import (
    INT8_TILE_ROWS,
    PANEL_WIDTH,
    PLANE_COUNT,
    TILE_ROWS,
    multiply_bfloat16_tile,
    multiply_float32_tile,
    multiply_int8_tile,
)
from nextword_bench.runtime.intrinsics import CACHE_LINE_BYTES, create_strided_view, prefetch_line

_PREFETCH_DISTANCE_BYTES = 768  # in each plane
_INT16_BLOCK_SUM = F32(32000)  # of a block's absolute values, so that its products cannot overflow 32 bits


@njit(inline="always")
def _get_panel_view(planes: Array, matrix: Any) -> Array:
    """Return `matrix` as [panels, groups, planes, words of a row]."""
    row_bytes = 4 * matrix.row_words
    return create_strided_view(
        planes[0, matrix.word_offset :],
        (matrix.panel_count, matrix.group_count, PLANE_COUNT, matrix.row_words),
        (matrix.group_count * row_bytes, row_bytes, planes.strides[0], 4),
    )


@compile_kernel
def multiply_panels(
    network: PackedNetwork,
    matrix: Any,
    panel_range: tuple[int, int],
    inputs: Array,
    input_scales: Array,
    outputs: Array,
    first_column: int | np.intp,
    accumulates: bool,
) -> None:
    """Store a range of panels of `inputs @ matrix + bias` in `outputs`, or add them if `accumulates`.

    The matrix's first column goes to `first_column`. An int8 matrix takes the results of `quantize_inputs`.
    """
    (first_panel, stop_panel), panels = panel_range, _get_panel_view(network.planes, matrix)
    panel_bytes, row_bytes = panels.strides[0], panels.strides[1]
    block_count = -(-matrix.group_count // matrix.block_groups)
    tile_count = -(-len(inputs) // (INT8_TILE_ROWS if matrix.format == INT8 else TILE_ROWS))
    # Each tile prefetches its part of the next panel, so that memory reads overlap all the arithmetic.
    distance = _PREFETCH_DISTANCE_BYTES if tile_count == 1 else panel_bytes
    stride = -(-row_bytes // max(1, tile_count))
    for panel_index in range(first_panel, stop_panel):
        for tile_index in range(tile_count):
            start, stop = get_partition_range(len(inputs), tile_index, tile_count)
            results = outputs[start:stop, first_column + panel_index * PANEL_WIDTH :]
            tile_distance = distance + tile_index * panel_bytes // tile_count
            for block_index in range(block_count):
                group = block_index * matrix.block_groups
                block = panels[panel_index, group : group + matrix.block_groups]
                prefetch = tile_distance + group * (stride - row_bytes), stride
                is_added, row = accumulates or block_index > 0, group * PLANE_COUNT
                if matrix.format == INT8:
                    offset = matrix.scale_offset + (panel_index * block_count + block_index) * PANEL_WIDTH
                    prefetch_line(network.scales, 4 * offset + 4 * CACHE_LINE_BYTES)
                    scales = input_scales[start:stop, block_index:], network.scales[offset:]
                    multiply_int8_tile(
                        inputs[start:stop, 2 * row :], block, results, is_added, prefetch, scales
                    )
                elif matrix.format == BFLOAT16:
                    multiply_bfloat16_tile(inputs[start:stop, row:], block, results, is_added, prefetch, None)
                else:
                    multiply_float32_tile(inputs[start:stop, row:], block, results, is_added, prefetch, None)
    if matrix.bias_offset >= 0:
        start, stop = first_panel * PANEL_WIDTH, stop_panel * PANEL_WIDTH
        bias = network.biases[matrix.bias_offset + start : matrix.bias_offset + stop]
        for token in range(len(inputs)):
            add_vector(bias, outputs[token, first_column + start :])


@compile_kernel
def quantize_inputs(matrix: Any, inputs: Array, words: Array, scales: Array) -> None:
    """Convert one token's `inputs` to int16 `words`, with a scale for each block of the int8 `matrix`."""
    block_depth = 4 * PLANE_COUNT * matrix.block_groups
    for block in range(matrix.group_count // matrix.block_groups):
        values = inputs[block * block_depth : min((block + 1) * block_depth, matrix.depth)]
        integers = words[block * block_depth // 2 : (block + 1) * block_depth // 2].view(np.int16)
        total = F32(1e-20)
        for i in range(len(values)):
            total += abs(values[i])
        scales[block], factor = total / _INT16_BLOCK_SUM, _INT16_BLOCK_SUM / total
        for i in range(len(values)):
            integers[i] = np.int32(np.rint(values[i] * factor))


@compile_kernel
def read_embedding(network: PackedNetwork, token_id: int, output: Array) -> None:
    """Copy the embedding of `token_id` to `output`, which has the model's width."""
    matrix = network.embedding_matrix[0]
    half, word = divmod(token_id % PANEL_WIDTH, matrix.row_words)
    column = _get_panel_view(network.embedding_planes, matrix)[token_id // PANEL_WIDTH, :, :, word]
    for i in range(len(output)):
        bits = F32(column[i // PLANE_COUNT, i % PLANE_COUNT]).view(np.uint32)
        output[i] = np.uint32(bits if matrix.format == FLOAT32 else bits >> (16 * half) << 16).view(
            np.float32
        )
