"""The arrays that the compiled forward pass reads and writes, and their allocation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nextword_bench.runtime.cpu_tiles import PANEL_WIDTH
from nextword_bench.runtime.intrinsics import CACHE_LINE_BYTES

Array = Any  # a numpy array in compiled code; float32 unless a comment gives another dtype

FLOAT32, BFLOAT16, INT8 = range(3)  # the formats of a matrix, which `cpu_tiles` describes
MATRIX_DTYPE = np.dtype(
    [
        (name, np.int64)
        for name in (
            "format",
            "depth",  # the number of inputs
            "panel_count",
            "group_count",  # of a panel; a group is one row from each plane
            "block_groups",  # the groups that are summed at a time, and in int8 share a scale
            "row_words",
            "word_offset",  # in each plane
            "scale_offset",  # of an int8 matrix's [panels, blocks, PANEL_WIDTH] scales
            "bias_offset",  # negative without a bias
        )
    ]
)
# The matrices of one layer, in the order in which they are stored. An MLP without a gate has an empty `GATE`.
MATRICES_PER_LAYER = 5
QKV, ATTENTION_OUTPUT, MLP_INPUT, GATE, MLP_OUTPUT = range(MATRICES_PER_LAYER)


class PackedNetwork(NamedTuple):
    """A `Network` in the layout of the CPU kernels. Each head of a QKV matrix is padded to whole panels."""

    planes: Array  # [PLANE_COUNT, words]: the panels of all matrices
    matrices: Array  # MATRIX_DTYPE: those of each layer, and then the head
    scales: Array
    biases: Array
    norms: Array  # [2 * layers + 1, 2, width]: gain and bias
    head_norms: Array  # [layers, 2, head size]: the gains for queries and keys; or empty
    attention_scales: Array  # [layers]
    windows: Array  # int64 [layers]
    embedding_planes: Array  # the exact network's, also in a draft
    embedding_matrix: Array  # MATRIX_DTYPE [1]: the token embedding, with a column per token
    position_embedding: Array  # [positions, width]; or empty
    head_count: int
    kv_head_count: int
    head_size: int
    epsilon: float
    has_layer_norm: bool  # otherwise RMSNorm
    has_gelu: bool  # otherwise SiLU


class Workspace(NamedTuple):
    """The scratch space of one pass. A buffer may have more rows than the pass has tokens."""

    residual: Array  # [tokens, padded width]
    hidden: Array  # [tokens, at least the width and the size of all heads]: a norm's or attention's output
    expanded: Array  # [tokens, the columns of a layer's widest product]
    quantized: Array  # [tokens, words]: the int16 inputs of an int8 matrix
    input_scales: Array  # [tokens, blocks]
    attention: Array  # [partitions, TILE_ROWS, padded head size + slots in the cache]
    task_counters: Array  # int64 [2, 16]: the claimed and the finished tasks, in separate cache lines


class ForwardBatch(NamedTuple):
    """The inputs and outputs of one pass over tokens from any rows of the batch.

    The tokens of one row are in order, and the tokens that need logits come last.
    """

    token_ids: Array  # int64 [tokens]
    rows: Array  # int64 [tokens]
    slots: Array  # int64 [tokens]: the index in the row's cache
    positions: Array  # int64 [tokens]: equal to `slots`, unless the row holds a tree of sequences
    is_visible: Array  # bool [tokens, slots], which hides some earlier slots of a tree; or empty
    rotary_table: Array  # [positions, 2, head size / 2]: cosines and sines; or empty
    page_table: Array  # int64 [rows, pages per row]
    keys: Array  # [pages, KV heads of all layers, 2, padded head size, PANEL_WIDTH]; index 0 of the 2
    values: Array  # the same memory as [pages, heads, 2, PANEL_WIDTH, padded head size]; index 1 of the 2
    logits: Array  # [tokens that need logits, padded vocabulary]


def round_up(size: int, multiple: int = PANEL_WIDTH) -> int:
    return -(-size // multiple) * multiple


def allocate_aligned(shape: Sequence[int]) -> Array:
    """Return zeros that are aligned to a cache line. numpy requests huge pages, and torch does not."""
    byte_count = 4 * int(np.prod(shape))
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(np.float32).reshape(shape)
