"""Grouping lines of tokens into padded batches of similar length."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nextword_bench.models.lstm.loss import IGNORE_INDEX
from nextword_bench.models.sliding_windows import iter_sliding_windows
from nextword_bench.models.vocabulary import BEGIN, TokenStream

MAX_SEGMENT_STEPS = 128  # the backpropagation length; longer lines are split into overlapping segments
CONTEXT_TOKENS = 8  # the tokens before the first target of each later segment
BUCKET_WIDTH = 8  # lengths are rounded up to a multiple of this: fewer shapes need fewer kernels
MIN_BATCHES = 16  # per epoch; batches of a tiny corpus shrink so that there are sufficient steps


class BucketBatchSampler:
    """Length-bucketed batches of about `batch_tokens` tokens.

    Each line starts from the initial state, as it does at inference time.
    """

    def __init__(self, tokens: TokenStream, batch_tokens: int) -> None:
        self.tokens = tokens
        line_starts = np.flatnonzero(tokens == BEGIN)
        line_lengths = np.diff(line_starts, append=len(tokens))
        window_size = MAX_SEGMENT_STEPS + 1
        segments = (
            (line_start + window.start, window.stop - window.start - 1, window.target_count)
            for line_start, length in zip(line_starts.tolist(), line_lengths.tolist(), strict=True)
            for window in iter_sliding_windows(length, window_size, window_size - CONTEXT_TOKENS)
        )
        self._starts, self._step_counts, self._target_counts = np.fromiter(segments, dtype=(np.int64, 3)).T
        self._padded_lengths = -(-self._step_counts // BUCKET_WIDTH) * BUCKET_WIDTH
        self.target_count = int(self._target_counts.sum())
        self.batch_tokens = max(BUCKET_WIDTH, min(batch_tokens, self.target_count // MIN_BATCHES))

    def plan_epoch(self, seed: int, epoch: int) -> list[NDArray[np.int64]]:
        """Return the segment indices of each batch.

        The result depends only on `seed` and `epoch`, so training can resume in the middle of an epoch.
        """
        rng = np.random.default_rng([seed, epoch])
        batches: list[NDArray[np.int64]] = []
        for padded_length in np.unique(self._padded_lengths):
            bucket = rng.permutation(np.flatnonzero(self._padded_lengths == padded_length))
            rows_per_batch = max(1, self.batch_tokens // padded_length)
            batches += np.array_split(bucket, -(-len(bucket) // rows_per_batch))
        return [batches[index] for index in rng.permutation(len(batches))]

    def build_tensors(self, segments: NDArray[np.int64], device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the inputs and targets of `segments`, each [rows, width] and padded on the right."""
        columns = np.arange(self._padded_lengths[segments[0]])
        step_counts = self._step_counts[segments, None]
        positions = self._starts[segments, None] + np.minimum(columns, step_counts - 1)
        is_target = (columns < step_counts) & (columns >= step_counts - self._target_counts[segments, None])
        inputs = self.tokens[positions]
        targets = np.where(is_target, self.tokens[positions + 1], IGNORE_INDEX)
        return torch.from_numpy(inputs).long().to(device), torch.from_numpy(targets).long().to(device)
