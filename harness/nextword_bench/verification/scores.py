"""Summaries of a decoder's scores, and the synthetic scores that replace them under teacher forcing."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile

import numpy as np
import torch
from torch import Tensor

from nextword_bench.models.protocol import Model
from nextword_bench.verification.probes import SyntheticScoreConfig

TOP_TOKEN_COUNT = 32
NEGLIGIBLE_SCORE = -1e4  # finite, so that no row is all -inf after a penalty bans tokens


def hash_sequence(token_ids: Sequence[int], pad_token: int) -> int:
    """Hash a sequence without its left padding, which a decoder may remove or change in length."""
    unpadded = list(dropwhile(lambda token_id: token_id == pad_token, token_ids))
    return int.from_bytes(hashlib.blake2b(np.array(unpadded, np.int64).tobytes(), digest_size=8).digest())


def group_scores(scores: Tensor, token_ids: Tensor) -> Tensor:
    """Return the scores of `token_ids` [rows, k] and the log-sum-exp of all others, [rows, k + 1]."""
    remainder = scores.scatter(1, token_ids, -math.inf).logsumexp(dim=-1, keepdim=True)
    return torch.cat([scores.gather(1, token_ids), remainder], dim=1)


def summarize_scores(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's most probable token ids, and `group_scores` for them."""
    token_ids = scores.topk(min(TOP_TOKEN_COUNT, scores.shape[1])).indices
    return token_ids, group_scores(scores, token_ids)


def compute_kl_divergence(expected_scores: Tensor, token_ids: Tensor, grouped_scores: Tensor) -> Tensor:
    """Return KL(expected ‖ actual) per row, in nats, from the actual scores' summary.

    Grouping the improbable tokens makes this a lower bound of the divergence over the full vocabulary.
    """
    grouped_expected = group_scores(expected_scores, token_ids.clamp(max=expected_scores.shape[1] - 1))
    return compute_full_kl_divergence(grouped_expected, grouped_scores)


def compute_full_kl_divergence(expected_scores: Tensor, actual_scores: Tensor) -> Tensor:
    """Return KL(expected ‖ actual) per row over all columns, in nats, as float64 on the CPU."""
    expected, actual = (
        scores.cpu().double().log_softmax(dim=-1) for scores in (expected_scores, actual_scores)
    )
    terms = torch.where(expected.exp() > 0, expected.exp() * (expected - actual), 0)
    return terms.sum(dim=-1).nan_to_num(nan=math.inf, posinf=math.inf).clamp(min=0)


def synthesize_scores(config: SyntheticScoreConfig, hashes: Sequence[int], vocabulary_size: int) -> Tensor:
    """Return float32 scores [rows, vocabulary_size] for the sequences with these hashes.

    Without `config.offset` they are log-probabilities, so beam search gives one result whether a decoder
    calls the processor before `log_softmax` or after it.
    """
    size = len(config.token_ids)
    noise = np.stack([np.random.default_rng(seed).normal(size=size) for seed in hashes])
    scores = torch.full((len(hashes), vocabulary_size), NEGLIGIBLE_SCORE)
    log_probabilities = torch.from_numpy(noise * config.standard_deviation).log_softmax(dim=-1)
    scores[:, list(config.token_ids)] = log_probabilities.float() + config.offset
    return scores


def choose_token_pair(token_ids: Sequence[int], sequence_hash: int) -> tuple[int, int]:
    return token_ids[sequence_hash % len(token_ids)], token_ids[(sequence_hash + 1) % len(token_ids)]


def synthesize_acceptance_scores(
    config: SyntheticScoreConfig, hashes: Sequence[int], call_counts: Sequence[int], vocabulary_size: int
) -> Tensor:
    """Allow one token in the odd-numbered calls for a sequence, and two in the even-numbered ones."""
    scores = torch.full((len(hashes), vocabulary_size), NEGLIGIBLE_SCORE)
    for row, sequence_hash, call_count in zip(scores, hashes, call_counts, strict=True):
        drafted_token, other_token = choose_token_pair(config.token_ids, sequence_hash)
        row[drafted_token] = config.offset
        if call_count % 2 == 0:
            row[other_token] = 0
    return scores


class SyntheticModel:
    """A model whose logits are the synthetic scores. It gives the expected output under teacher forcing."""

    def __init__(self, model: Model, config: SyntheticScoreConfig) -> None:
        self.tokenizer, self.info, self.device = model.tokenizer, model.info, model.device
        self.config = config

    def create_state(self, mask: Tensor, extra_capacity: int) -> _SyntheticState:
        return _SyntheticState(self, mask.new_empty(len(mask), 0))


@dataclass
class _SyntheticState:
    model: SyntheticModel
    history: Tensor

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        self.history = torch.cat([self.history, tokens], dim=1)
        hashes = [
            hash_sequence(row[:length], self.model.tokenizer.pad_token)
            for row in self.history.tolist()
            for length in range(len(row) - logits_to_keep + 1, len(row) + 1)
        ]
        scores = synthesize_scores(self.model.config, hashes, self.model.info.vocabulary_size)
        return scores.view(len(tokens), logits_to_keep, -1).to(tokens.device)

    def select_rows(self, rows: Tensor) -> None:
        self.history = self.history[rows]
