"""An example of a custom decoder.

nextword-bench run --decoder hf bench/decoders/greedy.py:decode
"""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel


def decode(
    model: PreTrainedModel,
    input_ids: Tensor,
    attention_mask: Tensor,
    max_new_tokens: int,
    tick: Callable[[], None],
    logits_processor: LogitsProcessorList,
) -> Tensor:
    """Decode greedily, using the model's KV cache."""
    sequences, tokens, mask, cache = input_ids, input_ids, attention_mask, None
    for _ in range(max_new_tokens):
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]  # padding has no position
        output = model(tokens, attention_mask=mask, position_ids=positions, logits_to_keep=1, cache=cache)
        scores = logits_processor(sequences, output.logits[:, -1])  # the list is empty in timed calls
        tokens, cache = scores.argmax(dim=-1, keepdim=True), output.cache
        sequences = torch.cat([sequences, tokens], dim=1)
        mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)
        tick()
    return sequences
