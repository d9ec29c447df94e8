"""The log-probability of each token of a text, under any model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nextword_bench.models.protocol import Model
from nextword_bench.models.sliding_windows import Window, iter_sliding_windows
from nextword_bench.models.tokenization import (
    Likelihoods,
    TrainedTokenizer,
    is_lossless,
    split_stream_by_line,
)
from nextword_bench.models.vocabulary import UNKNOWN

# Takes the inputs and the targets, each a [rows, n] batch split into chunks of columns, and yields the
# log-probabilities of each chunk's targets.
type ChunkScorer = Callable[[Sequence[Tensor], Sequence[Tensor]], Iterator[Tensor]]

_MAX_LOGITS_PER_PASS = 1 << 24  # 67 MB in float32
_MAX_TOKENS_PER_PASS = 4096


class _SequenceWindow(NamedTuple):
    sequence_index: int
    window: Window

    @property
    def length(self) -> int:
        return self.window.stop - self.window.start


def get_tokens_per_pass(vocabulary_size: int) -> int:
    """Return how many tokens one forward pass may compute logits for."""
    return max(1, min(_MAX_TOKENS_PER_PASS, _MAX_LOGITS_PER_PASS // vocabulary_size))


def compute_token_logprobs(
    model: Model, sequences: Sequence[Sequence[int]], score_chunks: ChunkScorer | None = None
) -> list[NDArray[np.float64]]:
    """Return the log-probability of each token of `sequences` in nats, and 0 for each first token.

    A sequence that exceeds the model's positions is scored in windows that overlap by half. Without
    `score_chunks`, the scores come from the model's full logits.
    """
    score_chunks = score_chunks or partial(_score_chunks_from_logits, model)
    window_size = model.info.max_positions or max([2, *map(len, sequences)])
    windows = [
        _SequenceWindow(index, window)
        for index, sequence in enumerate(sequences)
        for window in iter_sliding_windows(len(sequence), window_size, window_size // 2)
    ]
    logprobs = [np.zeros(len(sequence)) for sequence in sequences]
    for batch in _batch_windows(windows, get_tokens_per_pass(model.info.vocabulary_size)):
        rows = [sequences[index][window.start : window.stop] for index, window in batch]
        scores = _score_batch(model, rows, score_chunks)
        for (index, (start, stop, target_count)), row_scores in zip(batch, scores, strict=True):
            logprobs[index][stop - target_count : stop] = row_scores[: stop - start - 1][-target_count:]
    return logprobs


def compute_local_model_likelihoods(
    model: Model, tokenizer: TrainedTokenizer, lines: Sequence[str], score_chunks: ChunkScorer | None = None
) -> Likelihoods:
    """Return the likelihoods of `lines` under an n-gram or LSTM model."""
    stream = tokenizer.encode_lines(lines)
    sequences = [tokens.tolist() for tokens in split_stream_by_line(stream)]
    token_logprobs = compute_token_logprobs(model, sequences, score_chunks)
    return Likelihoods(
        logprob=np.array([logprobs.sum() for logprobs in token_logprobs]),
        token_counts=np.array([len(sequence) - 1 for sequence in sequences], np.int64),
        unknown_counts=np.array([sequence.count(UNKNOWN) for sequence in sequences], np.int64),
        is_lossless=is_lossless(tokenizer, lines, stream),
    )


def _batch_windows(windows: list[_SequenceWindow], max_tokens: int) -> Iterator[list[_SequenceWindow]]:
    """Yield batches of windows of similar length, the longest first."""
    windows = sorted(windows, key=lambda window: -window.length)
    start = 0
    while start < len(windows):
        row_count = max(1, max_tokens // windows[start].length)
        yield windows[start : start + row_count]
        start += row_count


@torch.inference_mode()
def _score_batch(model: Model, rows: list[Sequence[int]], score_chunks: ChunkScorer) -> NDArray[np.float32]:
    """Return log-probabilities of shape [rows, width - 1]. Right padding cannot affect a scored token."""
    width = max(map(len, rows))
    tokens = torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], device=model.device)
    chunk_width = max(1, get_tokens_per_pass(model.info.vocabulary_size) // len(rows))
    inputs, targets = tokens[:, :-1].split(chunk_width, dim=1), tokens[:, 1:].split(chunk_width, dim=1)
    return torch.cat(list(score_chunks(inputs, targets)), dim=1).cpu().numpy()


def _score_chunks_from_logits(
    model: Model, inputs: Sequence[Tensor], targets: Sequence[Tensor]
) -> Iterator[Tensor]:
    extra_capacity = sum(chunk.shape[1] for chunk in inputs[1:])
    state = model.create_state(torch.ones_like(inputs[0]), extra_capacity)
    for input_chunk, target_chunk in zip(inputs, targets, strict=True):
        yield _gather_logprobs(state.forward_tokens(input_chunk, input_chunk.shape[1]), target_chunk)


def _gather_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(2, targets[..., None])[..., 0]
