"""A `SequenceBatch` that samples the same tokens through a compiled shortcut, on the CPU."""

from typing import override

import numpy as np
import torch
from torch import Tensor

from nextword_bench.generation.sampling import apply_top_k, convert_to_noise, draw_uniforms
from nextword_bench.generation.sequence_batch import SequenceBatch
from nextword_bench.runtime.cpu_sampling import UNDECIDED, find_sample


class CompiledSamplingBatch(SequenceBatch):
    """A batch whose noise is kept as uniform values. It requires sampling and `uses_inverse_transform`."""

    @override
    def _draw_noise(self, scores: Tensor) -> Tensor:
        return draw_uniforms(scores.shape)

    @override
    def _select_tokens(self, scores: Tensor, noise: Tensor | None) -> Tensor:
        assert noise is not None
        strategy = self._request.strategy
        # Top-p applies to the probabilities that top-k leaves.
        candidates = apply_top_k(scores, strategy.top_k) if strategy.top_k and strategy.top_p < 1 else scores
        settings = float(strategy.temperature), strategy.top_k, float(strategy.top_p), float(strategy.min_p)
        tokens = [
            find_sample(row, float(row.max()), uniforms, *settings)
            for row, uniforms in zip(
                map(np.ascontiguousarray, candidates.numpy()), noise.numpy(), strict=True
            )
        ]
        if UNDECIDED in tokens:
            return super()._select_tokens(scores, convert_to_noise(noise))
        return torch.tensor(tokens)


def load_sampling_kernel() -> None:
    """Compile the shortcut, or load it from numba's cache, so that no decoding call has to."""
    find_sample(np.zeros(1, np.float32), 0.0, np.ones(1) / 2, 1.0, 0, 1.0, 0.0)
