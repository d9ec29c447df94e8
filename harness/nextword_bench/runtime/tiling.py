"""Chooses the tile that one program of a Triton kernel holds in registers."""

from dataclasses import dataclass

from torch import Tensor
from triton import next_power_of_2

_WARP_SIZE, _MAX_WARPS = 32, 16
_WEIGHT_BYTES_PER_THREAD = 128  # eight 16-byte loads in flight
_ROW_BYTES_PER_WARP = 1024
_MAX_SHARED_MATRIX_BYTES = 4_000_000  # each row's programs can read a matrix this small from the L2 cache
_MIN_TENSOR_CORE_ROWS = 3
_MAX_ATTENTION_SLOTS, _MAX_KEY_BYTES = 256, 32768


@dataclass(frozen=True)
class Tile:
    """The work of one program of `apply_linear` or `compute_attention`."""

    size: int  # output features of a matrix product, or slots of the KV cache
    warp_count: int
    row_count: int = 1  # input rows that one program processes


@dataclass(frozen=True)
class TensorCoreTile:
    """The work of one program of `apply_linear_batch`."""

    size: int
    warp_count: int
    input_size: int  # input features that one warp multiplies in one iteration
    stage_count: int


def choose_linear_tile(weight: Tensor, is_gated: bool, row_count: int) -> Tile | TensorCoreTile:
    # float32 does not use tensor cores, which would round its inputs to TF32.
    if row_count >= _MIN_TENSOR_CORE_ROWS and weight.itemsize == 2:
        return TensorCoreTile(size=16, warp_count=4, input_size=128, stage_count=3)
    row_bytes = next_power_of_2(weight.shape[1]) * weight.itemsize
    warp_count = min(_MAX_WARPS, max(1, row_bytes // _ROW_BYTES_PER_WARP))
    size = max(1, warp_count * _WARP_SIZE * _WEIGHT_BYTES_PER_THREAD // row_bytes // (1 + is_gated))
    return Tile(size, warp_count, row_count if weight.nbytes > _MAX_SHARED_MATRIX_BYTES else 1)


def choose_attention_tile(capacity: int, head_size: int, itemsize: int) -> Tile:
    size = min(_MAX_ATTENTION_SLOTS, _MAX_KEY_BYTES // (next_power_of_2(head_size) * itemsize))
    return Tile(min(size, next_power_of_2(capacity)), warp_count=8)
