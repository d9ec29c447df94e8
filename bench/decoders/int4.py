"""An example of a lossy custom decoder with 4-bit weights, for the CPU.

nextword-bench run --task quality --decoder cached bench/decoders/int4.py:Int4
"""

import torch
from int8 import Int8, get_weight
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

GROUP_SIZE = 32  # adjacent weights that share a scale and an offset
_OUTPUT_MULTIPLE = 16  # that torch's kernel requires


class Int4(Int8):
    """A greedy decoder with int4 weights, rounded to nearest. A layer of an unsupported shape gets int8."""

    def quantize_layer(self, layer: nn.Linear | Conv1D) -> nn.Module:
        output_count, input_count = get_weight(layer).shape
        if output_count % _OUTPUT_MULTIPLE or input_count % GROUP_SIZE:
            return super().quantize_layer(layer)
        return Int4Linear(layer)


class Int4Linear(nn.Module):
    """A linear layer whose weights are `(level - 8) * scale + offset`, for a level from 0 to 15."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        groups = get_weight(layer).unflatten(1, (-1, GROUP_SIZE))  # [outputs, groups, GROUP_SIZE]
        minimum, maximum = groups.aminmax(dim=-1, keepdim=True)
        scale = ((maximum - minimum) / 15).clamp(min=1e-12)
        levels = ((groups - minimum) / scale).round().flatten(1).int().contiguous()
        self.packed = torch._convert_weight_to_int4pack_for_cpu(levels, 1)
        scales_and_offsets = torch.cat([scale, minimum + 8 * scale], dim=-1)
        self.scales_and_offsets = scales_and_offsets.transpose(0, 1).bfloat16().contiguous()
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(end_dim=-2).bfloat16().contiguous()  # the kernel is fast only in bfloat16
        outputs = torch._weight_int4pack_mm_for_cpu(rows, self.packed, GROUP_SIZE, self.scales_and_offsets)
        outputs = outputs.to(inputs.dtype).view(*inputs.shape[:-1], -1)
        return outputs if self.bias is None else outputs + self.bias
