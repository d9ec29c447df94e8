"""An example of a lossy custom decoder with an untimed set-up.

nextword-bench run --decoder hf bench/decoders/int8.py:Int8 --min-agreement 0.8
"""

from collections.abc import Callable

import greedy
import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList, PreTrainedModel
from transformers.pytorch_utils import Conv1D

MAX_KERNEL_ROWS = 64  # for a longer prefill it is faster to dequantize the weights


class Int8:
    """A greedy decoder with int8 weights. The output layer, often tied to the embedding, is unchanged."""

    def __init__(self, model: PreTrainedModel) -> None:
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings():
                model.set_submodule(name, self.quantize_layer(layer))
        self.model = model

    def quantize_layer(self, layer: nn.Linear | Conv1D) -> nn.Module:
        return Int8Linear(layer)

    def __call__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        max_new_tokens: int,
        tick: Callable[[], None],
        logits_processor: LogitsProcessorList,
    ) -> Tensor:
        return greedy.decode(self.model, input_ids, attention_mask, max_new_tokens, tick, logits_processor)


def get_weight(layer: nn.Linear | Conv1D) -> Tensor:
    """Return the weights of `layer` in float32, [outputs, inputs]."""
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach().float()


class Int8Linear(nn.Module):
    """A linear layer with int8 weights and per-output scales. torch's kernel is fast only in bfloat16."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        weight = get_weight(layer)
        self.scale = (weight.abs().amax(dim=1).clamp(min=1e-12) / 127).bfloat16()
        self.quantized = (weight / self.scale[:, None]).round().clamp(-127, 127).to(torch.int8).contiguous()
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(end_dim=-2)
        if len(rows) > MAX_KERNEL_ROWS:
            outputs = rows @ (self.quantized * self.scale[:, None].to(rows.dtype)).T
        else:
            outputs = torch._weight_int8pack_mm(rows.bfloat16().contiguous(), self.quantized, self.scale)
        outputs = outputs.to(inputs.dtype).view(*inputs.shape[:-1], -1)
        return outputs if self.bias is None else outputs + self.bias
