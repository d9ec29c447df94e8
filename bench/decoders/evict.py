"""An example of a lossy custom decoder that evicts entries from its KV cache.

nextword-bench run --task quality --decoder bench/decoders/evict.py:decode --param entries=64 entries=128
"""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import DynamicCache, LogitsProcessorList, PreTrainedModel

SINK_COUNT = 4  # the first entries are never evicted, since attention concentrates on them


def decode(
    model: PreTrainedModel,
    input_ids: Tensor,
    attention_mask: Tensor,
    max_new_tokens: int,
    tick: Callable[[], None],
    logits_processor: LogitsProcessorList,
    entries: int = 64,
) -> Tensor:
    """Decode greedily. After each step, the cache keeps `entries` tokens: the first few and the latest."""
    if entries <= SINK_COUNT:
        raise ValueError(f"entries is {entries}; it must exceed {SINK_COUNT}")
    sequences, tokens, mask, cache = input_ids, input_ids, attention_mask, DynamicCache()
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    for _ in range(max_new_tokens):
        output = model(tokens, attention_mask=mask, position_ids=positions, logits_to_keep=1, cache=cache)
        length = mask.shape[1]
        if length > entries:
            kept = mask.new_tensor([*range(SINK_COUNT), *range(length - entries + SINK_COUNT, length)])
            mask = mask[:, kept]
            for layer in cache.layers:  # indexing copies, so the evicted entries are freed
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        tokens = logits_processor(sequences, output.logits[:, -1]).argmax(dim=-1, keepdim=True)
        sequences = torch.cat([sequences, tokens], dim=1)
        mask, positions = torch.cat([mask, torch.ones_like(tokens)], dim=1), positions[:, -1:] + 1
        tick()
    return sequences
