"""The weights and sizes of a decoder-only transformer, in one layout for every architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

type Activation = Literal["gelu_tanh", "silu"]


@dataclass(frozen=True)
class Linear:
    """The parameters of a linear layer."""

    weight: Tensor  # [outputs, inputs], contiguous
    bias: Tensor | None


@dataclass(frozen=True)
class Norm:
    """The parameters of a LayerNorm if there is a bias, and of an RMSNorm otherwise."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float


@dataclass(frozen=True)
class Layer:
    """The parameters of one transformer block."""

    attention_norm: Norm
    qkv: Linear  # its outputs are all query heads, then all key heads, then all value heads
    query_norm: Norm | None  # an RMSNorm over each head
    key_norm: Norm | None
    attention_scale: float
    window: int | None  # the number of positions that a query attends to, its own included
    attention_output: Linear
    mlp_norm: Norm
    mlp_input: Linear  # in a gated MLP, the gate's outputs and then the up projection's
    mlp_output: Linear

    @property
    def is_gated(self) -> bool:
        return len(self.mlp_input.weight) == 2 * self.mlp_output.weight.shape[1]


@dataclass(frozen=True)
class Network:
    """The parameters of a whole model."""

    token_embedding: Tensor
    position_embedding: Tensor | None
    # Maps [n] positions to their float32 cosines and sines, [2, n, head_size].
    compute_rotary_table: Callable[[Tensor], Tensor] | None
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear
    head_count: int
    kv_head_count: int
    head_size: int
    activation: Activation
