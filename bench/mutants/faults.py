"""Decoders with one fault each, of the kinds that public bug reports describe."""

import correct
import torch
from torch import Tensor
from transformers import DynamicCache

# Positions


class PositionOffByOne(correct.Cached):
    def get_positions(self, mask: Tensor, is_prefill: bool) -> Tensor:
        return super().get_positions(mask, is_prefill) + (not is_prefill)


class PositionFromCacheLength(correct.Cached):
    """Includes the padding in the positions after the prefill."""

    def get_positions(self, mask: Tensor, is_prefill: bool) -> Tensor:
        return super().get_positions(mask if is_prefill else torch.ones_like(mask), is_prefill)


class PositionTableTooShort(correct.Cached):
    def get_positions(self, mask: Tensor, is_prefill: bool) -> Tensor:
        return super().get_positions(mask, is_prefill).clamp(max=47)


class ChunksRestartPositions(correct.ChunkedPrefill):
    def get_positions(self, mask: Tensor, is_prefill: bool) -> Tensor:
        positions = super().get_positions(mask, is_prefill)
        return positions % self.chunk_length if mask.shape[1] <= self.settings.prompt_length else positions


# Masks


class MaskIgnored(correct.Cached):
    def decode(self, sequences: Tensor, mask: Tensor) -> Tensor:
        return super().decode(sequences, torch.ones_like(mask))


class MaskDroppedAfterPrefill(correct.Cached):
    def get_attention_mask(self, mask: Tensor, is_prefill: bool) -> Tensor:
        return mask if is_prefill else torch.ones_like(mask)


class MaskFromPadToken(correct.Cached):
    def decode(self, sequences: Tensor, mask: Tensor) -> Tensor:
        return super().decode(sequences, (sequences != self.pad_token_id).long())


class FastPathIgnoresMask(correct.Cached):
    """Applies the attention mask only if it has a logits processor."""

    def get_attention_mask(self, mask: Tensor, is_prefill: bool) -> Tensor:
        return mask if self.settings.logits_processor else torch.ones_like(mask)


class FourCachedTokensMasked(correct.Cached):
    def get_attention_mask(self, mask: Tensor, is_prefill: bool) -> Tensor:
        counts = mask.cumsum(dim=1)
        return mask if is_prefill else mask * ((counts < 5) | (counts > 8) | (counts == counts[:, -1:]))


# Cache eviction and reordering


class CacheEvictsMiddle(correct.Cached):
    """Keeps the first 4 tokens and the last 32."""

    def get_attention_mask(self, mask: Tensor, is_prefill: bool) -> Tensor:
        counts = mask.cumsum(dim=1)
        return mask if is_prefill else mask * ((counts <= 4) | (counts > counts[:, -1:] - 32))


class BeamCacheNotReordered(correct.BeamSearch):
    def reorder_cache(self, cache: DynamicCache, parents: Tensor) -> None:
        pass


class BeamValuesNotReordered(correct.BeamSearch):
    def reorder_cache(self, cache: DynamicCache, parents: Tensor) -> None:
        for layer in cache.layers:
            layer.keys = layer.keys[parents]


# Search


class BeamsIgnored(correct.Cached):
    strategy = "num_beams=2"


class BeamsSumLogits(correct.BeamSearch):
    def normalize_scores(self, scores: Tensor) -> Tensor:
        return scores


class GreedySamplesTopTwo(correct.Cached):
    def select_tokens(self, scores: Tensor) -> Tensor:
        return correct.sample_tokens(correct.keep_top_k(scores, 2).softmax(dim=-1))


# Filter order and edges


class TemperatureAfterTopP(correct.Sampler):
    def apply_filters(self, scores: Tensor) -> Tensor:
        return self.apply_temperature(self.apply_top_p(scores))


class TemperatureAppliedTwice(correct.Sampler):
    def apply_temperature(self, scores: Tensor) -> Tensor:
        return scores / self.settings.temperature**2


class TopPBeforeTopK(correct.Cached):
    strategy = "top_k=50,top_p=0.9"

    def apply_filters(self, scores: Tensor) -> Tensor:
        return self.apply_top_k(self.apply_top_p(scores))


class TopPDropsCrossingToken(correct.Cached):
    strategy = "top_p=0.9"

    def find_tail(self, sorted_probabilities: Tensor) -> Tensor:
        return sorted_probabilities.cumsum(dim=-1) > self.settings.top_p


class TopKKeepsOneMore(correct.Cached):
    strategy = "top_k=50"

    def apply_top_k(self, scores: Tensor) -> Tensor:
        return correct.keep_top_k(scores, self.settings.top_k + 1)


class HiddenTopK(correct.Cached):
    strategy = "top_p=0.9"

    def apply_top_k(self, scores: Tensor) -> Tensor:
        return correct.keep_top_k(scores, 50)


# Penalties


class PenaltyIgnoresPrompt(correct.Cached):
    strategy = "repetition_penalty=1.3"

    def compute_scores(self, logits: Tensor, sequences: Tensor, mask: Tensor) -> Tensor:
        generated_mask = mask.clone()
        generated_mask[:, : self.settings.prompt_length] = 0
        return super().compute_scores(logits, sequences, generated_mask)


class PenaltyIgnoresSign(correct.Cached):
    strategy = "repetition_penalty=1.3"

    def apply_penalty(self, scores: Tensor, history: Tensor) -> None:
        scores[history] /= self.settings.repetition_penalty


class NgramSizeOffByOne(correct.Cached):
    strategy = "no_repeat_ngram_size=2"

    def ban_ngrams(self, scores: Tensor, history: list[int], size: int) -> None:
        super().ban_ngrams(scores, history, size + 1)


# Random numbers


class NoiseSharedByRows(correct.Cached):
    strategy = "top_k=50"

    def select_tokens(self, scores: Tensor) -> Tensor:
        return (scores.softmax(dim=-1) / torch.empty(scores.shape[1]).exponential_()).argmax(dim=-1)


class NoiseReusedAcrossSteps(correct.Cached):
    """Samples every step with the same noise, as if that had been captured in a CUDA graph."""

    strategy = "top_k=50"

    def decode(self, sequences: Tensor, mask: Tensor) -> Tensor:
        self.noise = torch.empty(len(sequences), self.model.config.vocab_size).exponential_()
        return super().decode(sequences, mask)

    def select_tokens(self, scores: Tensor) -> Tensor:
        return (scores.softmax(dim=-1) / self.noise).argmax(dim=-1)


# Speculative decoding


class DraftAcceptedIfSecondBest(correct.Speculative):
    def verify_draft(self, draft_tokens: Tensor, draft_scores: Tensor, scores: Tensor) -> Tensor:
        top_tokens = scores.topk(2).indices
        return torch.where(top_tokens[:, 1] == draft_tokens, draft_tokens, top_tokens[:, 0])


class RejectedDraftStaysCached(correct.Speculative):
    """Crops the entry before the draft's, so the rejected token's keys and values replace it."""

    def roll_back_cache(self, cache: DynamicCache) -> None:
        for layer in cache.layers:
            layer.keys[:, :, -2], layer.values[:, :, -2] = layer.keys[:, :, -1], layer.values[:, :, -1]
        super().roll_back_cache(cache)


class RejectionResamplesTarget(correct.SpeculativeSampler):
    def compute_residual(self, target: Tensor, draft: Tensor) -> Tensor:
        return target


# End tokens


class StopsAtFirstFinishedRow(correct.Cached):
    stop_at_eos = True

    def should_stop(self, is_finished: Tensor) -> bool:
        return bool(is_finished.any())


class EndTokenInPromptStops(correct.Cached):
    stop_at_eos = True

    def find_finished(self, sequences: Tensor) -> Tensor:
        return self.contains_end_token(sequences)


class MinNewTokensOffByOne(correct.Cached):
    strategy, stop_at_eos = "min_new_tokens=3", True

    def is_too_short(self, generated_count: int) -> bool:
        return super().is_too_short(generated_count + 1)
