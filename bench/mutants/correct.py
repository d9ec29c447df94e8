"""Correct decoders that compute in different ways. Each step is a method, which a fault can override."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, LogitsProcessorList, PreTrainedModel
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int
    prompt_length: int
    eos_token_id: int | None
    logits_processor: LogitsProcessorList
    do_sample: bool = False
    num_beams: int = 1
    num_return_sequences: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0


class Cached:
    """A batched loop over the model's KV cache."""

    strategy = "greedy"  # with `stop_at_eos`, the case that the benchmark runs
    stop_at_eos = False
    takes_logits_processor = True

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.pad_token_id = model, model.generation_config.pad_token_id
        for layer in model.modules():  # 16-bit products on a CPU are ten times as fast in this layout
            if isinstance(layer, Conv1D) and layer.weight.itemsize == 2:
                layer.weight.data = layer.weight.data.T.contiguous().T

    def __call__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        max_new_tokens: int,
        eos_token_id: int | None,
        **keywords: Any,
    ) -> Tensor:
        processor = keywords.pop("logits_processor", None)
        if processor is None or not self.takes_logits_processor:
            processor = LogitsProcessorList()
        self.settings = Settings(max_new_tokens, input_ids.shape[1], eos_token_id, processor, **keywords)
        return_count = self.settings.num_return_sequences
        return self.decode(
            input_ids.repeat_interleave(return_count, 0), attention_mask.repeat_interleave(return_count, 0)
        )

    def decode(self, sequences: Tensor, mask: Tensor) -> Tensor:
        cache = DynamicCache(config=self.model.config)
        logits = self.prefill(sequences, mask, cache)[:, -1]
        for step in range(self.settings.max_new_tokens):
            if step:
                logits = self.forward(sequences[:, -1:], mask, cache)[:, -1]
            tokens = self.select_tokens(self.compute_scores(logits, sequences, mask))
            tokens = tokens.masked_fill(self.find_finished(sequences), self.pad_token_id)
            sequences, mask = torch.cat([sequences, tokens[:, None]], dim=1), pad(mask, (0, 1), value=1)
            if self.should_stop(self.find_finished(sequences)):
                break
        return sequences

    def prefill(self, input_ids: Tensor, mask: Tensor, cache: DynamicCache) -> Tensor:
        return self.forward(input_ids, mask, cache)

    def forward(
        self, input_ids: Tensor, mask: Tensor, cache: DynamicCache | None, logits_to_keep: int = 1
    ) -> Tensor:
        """Return the logits after the last tokens. `mask` covers the cached tokens too."""
        is_prefill = input_ids.shape[1] == mask.shape[1]
        return self.model(
            input_ids,
            attention_mask=self.get_attention_mask(mask, is_prefill),
            position_ids=self.get_positions(mask, is_prefill)[:, -input_ids.shape[1] :],
            cache=cache,
            use_cache=cache is not None,
            logits_to_keep=logits_to_keep,
        ).logits.float()

    def get_positions(self, mask: Tensor, is_prefill: bool) -> Tensor:
        return (mask.cumsum(dim=1) - 1).clamp(min=0)

    def get_attention_mask(self, mask: Tensor, is_prefill: bool) -> Tensor:
        return mask

    def compute_scores(self, logits: Tensor, sequences: Tensor, mask: Tensor) -> Tensor:
        settings = self.settings
        scores = settings.logits_processor(sequences, logits).clone()
        for row_scores, sequence, row_mask in zip(scores, sequences, mask, strict=True):
            if settings.repetition_penalty != 1:
                self.apply_penalty(row_scores, sequence[row_mask.bool()])
            if settings.no_repeat_ngram_size:
                self.ban_ngrams(row_scores, sequence.tolist(), settings.no_repeat_ngram_size)
        generated_count = sequences.shape[1] - settings.prompt_length
        if settings.eos_token_id is not None and self.is_too_short(generated_count):
            scores[:, settings.eos_token_id] = -torch.inf
        return self.apply_filters(scores) if settings.do_sample else scores

    def apply_penalty(self, scores: Tensor, history: Tensor) -> None:
        seen_scores, penalty = scores[history], self.settings.repetition_penalty
        scores[history] = torch.where(seen_scores < 0, seen_scores * penalty, seen_scores / penalty)

    def ban_ngrams(self, scores: Tensor, history: list[int], size: int) -> None:
        for start in range(len(history) - size + 1):
            if history[start : start + size - 1] == history[len(history) - size + 1 :]:
                scores[history[start + size - 1]] = -torch.inf

    def is_too_short(self, generated_count: int) -> bool:
        return generated_count < self.settings.min_new_tokens

    def apply_filters(self, scores: Tensor) -> Tensor:
        return self.apply_min_p(self.apply_top_p(self.apply_top_k(self.apply_temperature(scores))))

    def apply_temperature(self, scores: Tensor) -> Tensor:
        return scores / self.settings.temperature

    def apply_top_k(self, scores: Tensor) -> Tensor:
        return keep_top_k(scores, self.settings.top_k) if self.settings.top_k else scores

    def apply_top_p(self, scores: Tensor) -> Tensor:
        if self.settings.top_p == 1:
            return scores
        sorted_scores = torch.from_numpy(np.sort(scores.numpy())).flip(dims=[1])  # faster than torch's sort
        kept_counts = (~self.find_tail(sorted_scores.softmax(dim=-1))).sum(dim=-1, keepdim=True).clamp(min=1)
        return scores.masked_fill(scores < sorted_scores.gather(1, kept_counts - 1), -torch.inf)

    def find_tail(self, sorted_probabilities: Tensor) -> Tensor:
        return sorted_probabilities.cumsum(dim=-1) - sorted_probabilities >= self.settings.top_p

    def apply_min_p(self, scores: Tensor) -> Tensor:
        if not self.settings.min_p:
            return scores
        probabilities = scores.softmax(dim=-1)
        threshold = self.settings.min_p * probabilities.amax(dim=-1, keepdim=True)
        return scores.masked_fill(probabilities < threshold, -torch.inf)

    def select_tokens(self, scores: Tensor) -> Tensor:
        return sample_tokens(scores.softmax(dim=-1)) if self.settings.do_sample else scores.argmax(dim=-1)

    def find_finished(self, sequences: Tensor) -> Tensor:
        return self.contains_end_token(sequences[:, self.settings.prompt_length :])

    def contains_end_token(self, tokens: Tensor) -> Tensor:
        end_token = self.settings.eos_token_id
        return (tokens == (-1 if end_token is None else end_token)).any(dim=1)

    def should_stop(self, is_finished: Tensor) -> bool:
        return bool(is_finished.all())


def keep_top_k(scores: Tensor, k: int) -> Tensor:
    return scores.masked_fill(scores < scores.topk(k).values[:, -1:], -torch.inf)


def sample_tokens(weights: Tensor) -> Tensor:
    """Sample by inverting the distribution function, which uses other random numbers than `generate`."""
    sums = weights.double().cumsum(dim=-1)
    return torch.searchsorted(sums, torch.rand(len(sums), 1).double() * sums[:, -1:], right=True)[:, 0]


class NoCache(Cached):
    def decode(self, sequences: Tensor, mask: Tensor) -> Tensor:
        for _ in range(self.settings.max_new_tokens):
            scores = self.compute_scores(self.forward(sequences, mask, None)[:, -1], sequences, mask)
            sequences = torch.cat([sequences, self.select_tokens(scores)[:, None]], dim=1)
            mask = pad(mask, (0, 1), value=1)
        return sequences


class EagerAttention(Cached):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(copy.deepcopy(model))  # the benchmark's decoders share one model
        self.model.set_attn_implementation("eager")


class ChunkedPrefill(Cached):
    chunk_length = 8

    def prefill(self, input_ids: Tensor, mask: Tensor, cache: DynamicCache) -> Tensor:
        for start in range(0, input_ids.shape[1], self.chunk_length):
            stop = start + self.chunk_length
            logits = self.forward(input_ids[:, start:stop], mask[:, :stop], cache)
        return logits


class RowByRow(Cached):
    """Decodes each prompt alone, without its padding."""

    def decode(self, sequences: Tensor, mask: Tensor) -> Tensor:
        prompts = (
            sequence[row_mask.bool()][None] for sequence, row_mask in zip(sequences, mask, strict=True)
        )
        outputs = [Cached.decode(self, prompt, torch.ones_like(prompt)) for prompt in prompts]
        new_tokens = [output[:, -self.settings.max_new_tokens :] for output in outputs]
        return torch.cat([sequences, torch.cat(new_tokens)], dim=1)


class Sampler(Cached):
    strategy = "top_p=0.9,temperature=0.7"


class Penalties(Cached):
    strategy, stop_at_eos = "repetition_penalty=1.3,no_repeat_ngram_size=2,min_new_tokens=3", True


class BeamSearch(Cached):
    """A beam search without end tokens, in which every beam has the same length."""

    strategy = "num_beams=2"

    def decode(self, sequences: Tensor, mask: Tensor) -> Tensor:
        prompt_count, beam_count = len(sequences), self.settings.num_beams
        sequences, mask = (tensor.repeat_interleave(beam_count, 0) for tensor in (sequences, mask))
        cache, first_rows = DynamicCache(config=self.model.config), torch.arange(prompt_count) * beam_count
        totals = torch.full((len(sequences),), -1e9).index_fill(0, first_rows, 0)
        for step in range(self.settings.max_new_tokens):
            logits = self.forward(sequences[:, -1:] if step else sequences, mask, cache)[:, -1]
            scores = self.normalize_scores(self.settings.logits_processor(sequences, logits))
            totals, choices = (scores + totals[:, None]).view(prompt_count, -1).topk(beam_count)
            parents = (first_rows[:, None] + choices // scores.shape[1]).flatten()
            sequences = torch.cat([sequences[parents], (choices % scores.shape[1]).view(-1, 1)], dim=1)
            totals, mask = totals.flatten(), pad(mask, (0, 1), value=1)
            self.reorder_cache(cache, parents)
        return sequences[first_rows]

    def normalize_scores(self, scores: Tensor) -> Tensor:
        return scores.log_softmax(dim=-1)

    def reorder_cache(self, cache: DynamicCache, parents: Tensor) -> None:
        cache.reorder_cache(parents)


class Speculative(Cached):
    """Drafts one token with the same model from the last token alone, and verifies it with the next."""

    def decode(self, sequences: Tensor, mask: Tensor) -> Tensor:
        cache = DynamicCache(config=self.model.config)
        final_length = sequences.shape[1] + self.settings.max_new_tokens
        while sequences.shape[1] < final_length:
            draft_logits = self.forward(sequences[:, -1:], mask[:, -1:], None)[:, -1]
            draft_scores = self.compute_scores(draft_logits, sequences, mask)
            draft_tokens = self.select_tokens(draft_scores)
            drafted, next_mask = (
                torch.cat([sequences, draft_tokens[:, None]], dim=1),
                pad(mask, (0, 1), value=1),
            )
            logits = self.forward(drafted[:, cache.get_seq_length() :], next_mask, cache, logits_to_keep=2)
            scores = self.compute_scores(logits[:, 0], sequences, mask)
            tokens = self.verify_draft(draft_tokens, draft_scores, scores)
            sequences, mask = torch.cat([sequences, tokens[:, None]], dim=1), next_mask
            if torch.equal(tokens, draft_tokens):
                tokens = self.select_tokens(self.compute_scores(logits[:, 1], sequences, mask))
                sequences, mask = torch.cat([sequences, tokens[:, None]], dim=1), pad(mask, (0, 1), value=1)
            else:
                self.roll_back_cache(cache)
        return sequences[:, :final_length]

    def verify_draft(self, draft_tokens: Tensor, draft_scores: Tensor, scores: Tensor) -> Tensor:
        if not self.settings.do_sample:
            return scores.argmax(dim=-1)
        target, draft = scores.softmax(dim=-1), draft_scores.softmax(dim=-1)
        ratios = (target / draft).gather(1, draft_tokens[:, None])[:, 0]
        replacements = sample_tokens(self.compute_residual(target, draft))
        return torch.where(torch.rand(len(ratios)) < ratios, draft_tokens, replacements)

    def compute_residual(self, target: Tensor, draft: Tensor) -> Tensor:
        residual = (target - draft).clamp(min=0)
        return torch.where(residual.sum(dim=-1, keepdim=True) > 0, residual, target)

    def roll_back_cache(self, cache: DynamicCache) -> None:
        cache.crop(-1)


class SpeculativeSampler(Speculative):
    strategy = "top_k=50"
