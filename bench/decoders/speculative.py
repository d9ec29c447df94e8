"""An example of a decoder with a draft model, a parameter and a metric of its own.

nextword-bench run --model gpt2 --draft-model distilgpt2 --decoder hf bench/decoders/speculative.py:decode \
    --param draft_length=2 draft_length=4
"""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import DynamicCache, LogitsProcessorList, PreTrainedModel


class _CachedModel:
    """A model with a KV cache, for a batch whose prompts are padded on the left."""

    def __init__(self, model: PreTrainedModel, attention_mask: Tensor) -> None:
        self._model = model
        self._cache = DynamicCache()
        self._padding_lengths = (attention_mask == 0).sum(dim=1, keepdim=True)

    def compute_logits(self, sequences: Tensor, position_count: int) -> Tensor:
        """Feed the tokens that are not cached yet, and return the last `position_count` positions' logits."""
        cached_length = self._cache.get_seq_length()
        positions = torch.arange(sequences.shape[1], device=sequences.device) - self._padding_lengths
        output = self._model(
            sequences[:, cached_length:],
            attention_mask=(positions >= 0).long(),
            position_ids=positions.clamp(min=0)[:, cached_length:],
            logits_to_keep=position_count,
            cache=self._cache,
        )
        logits: Tensor = output.logits
        return logits

    def truncate_cache(self, length: int) -> None:
        self._cache.crop(min(0, length - self._cache.get_seq_length()))


def decode(
    model: PreTrainedModel,
    draft_model: PreTrainedModel,
    input_ids: Tensor,
    attention_mask: Tensor,
    max_new_tokens: int,
    eos_token_id: int | list[int] | None,
    tick: Callable[[int], None],
    logits_processor: LogitsProcessorList,
    record_metric: Callable[..., None],
    draft_length: int = 4,
) -> Tensor:
    """Decode greedily. In each round, `model` verifies `draft_length` tokens of `draft_model` in one pass."""
    target, draft = _CachedModel(model, attention_mask), _CachedModel(draft_model, attention_mask)
    end_tokens = input_ids.new_tensor([] if eos_token_id is None else eos_token_id)
    sequences, prompt_width = input_ids, input_ids.shape[1]
    while (remaining_count := prompt_width + max_new_tokens - sequences.shape[1]) > 0:
        length, drafted_count = sequences.shape[1], min(draft_length, remaining_count - 1)
        candidates = sequences
        for _ in range(drafted_count):
            scores = logits_processor(candidates, draft.compute_logits(candidates, 1)[:, -1])
            candidates = torch.cat([candidates, scores.argmax(dim=-1, keepdim=True)], dim=1)

        # The target's tokens are appended up to the first that differs from the draft, in any row.
        for logits in target.compute_logits(candidates, drafted_count + 1).unbind(dim=1):
            tokens = logits_processor(sequences, logits).argmax(dim=-1, keepdim=True)
            sequences = torch.cat([sequences, tokens], dim=1)
            if not torch.equal(sequences, candidates[:, : sequences.shape[1]]):
                break
        accepted_count = sequences.shape[1] - length - 1
        if drafted_count:
            record_metric("acceptance", accepted_count / drafted_count, weight=drafted_count)
        target.truncate_cache(length + accepted_count)
        draft.truncate_cache(length + accepted_count)
        tick(accepted_count + 1)
        if torch.isin(sequences[:, prompt_width:], end_tokens).any(dim=1).all():
            break

    is_end_token = torch.isin(sequences[:, prompt_width:], end_tokens).long()
    follows_end_token = is_end_token.cumsum(dim=1) > is_end_token
    sequences[:, prompt_width:][follows_end_token] = model.generation_config.pad_token_id
    return sequences
