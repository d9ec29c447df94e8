"""The recurrence of a stacked LSTM as numba kernels, for small float32 batches on the CPU.

torch's LSTM reorders its weights at every call, which takes longer than processing a whole sentence.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nextword_bench.models.lstm.networks import StackedLstm
from nextword_bench.system.numba_cache import cached_njit

FloatArray = NDArray[np.float32]

MAX_ROWS = 32  # with more rows, torch's matrix products are faster than a matrix-vector product per row


class NumbaStackedLstm(StackedLstm):
    """An inference-only `StackedLstm` with the same weights and results."""

    def run_layer(self, layer: nn.LSTM, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if len(x) > MAX_ROWS:
            return super().run_layer(layer, x, state)
        input_weights, state_weights, input_bias, state_bias = layer.parameters()
        gates = _apply_linear(x, input_weights, input_bias + state_bias)
        outputs, next_state = x.new_empty(x.shape), state.clone(memory_format=torch.contiguous_format)
        _run_recurrence(state_weights.numpy(), gates.numpy(), next_state.numpy(), outputs.numpy())
        return outputs, next_state

    def compute_logits(self, features: Tensor) -> Tensor:
        return _apply_linear(features, self.embedding.weight, self.bias)


def _apply_linear(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """Apply a linear layer. A single row uses the kernel: MKL takes twice as long on AMD processors."""
    if x.numel() > x.shape[-1]:
        return nn.functional.linear(x, weights, bias)
    output = bias.numpy().copy()
    _accumulate_matvec(output, weights.numpy(), x.numpy().ravel(), reverse=False)
    return torch.from_numpy(output.reshape(*x.shape[:-1], -1))


@cached_njit(fastmath=True, error_model="numpy", inline="always")
def _sigmoid(x: float) -> float:
    """Return the sigmoid of `x` to within 1e-9.

    exp(-x) is a Taylor series of exp(-x / 64) raised to the power 64. Unlike a call, that is vectorized.
    """
    y = min(max(x, -24.0), 24.0) / -64
    exponential = 1 + y * (1 + y / 2 * (1 + y / 3 * (1 + y / 4 * (1 + y / 5 * (1 + y / 6)))))
    for _ in range(6):
        exponential *= exponential
    return 1 / (1 + exponential)


@cached_njit(fastmath=True, error_model="numpy")
def _accumulate_matvec(output: FloatArray, weights: FloatArray, x: FloatArray, reverse: bool) -> None:
    """Add `weights @ x` to `output` in blocks of four rows, starting with the last block if `reverse`."""
    block_count = len(output) // 4
    for block in range(block_count):
        i = 4 * (block_count - 1 - block if reverse else block)
        sum0 = sum1 = sum2 = sum3 = np.float32(0)
        for j in range(len(x)):
            sum0 += weights[i, j] * x[j]
            sum1 += weights[i + 1, j] * x[j]
            sum2 += weights[i + 2, j] * x[j]
            sum3 += weights[i + 3, j] * x[j]
        output[i] += sum0
        output[i + 1] += sum1
        output[i + 2] += sum2
        output[i + 3] += sum3
    for i in range(4 * block_count, len(output)):
        for j in range(len(x)):
            output[i] += weights[i, j] * x[j]


@cached_njit(fastmath=True, error_model="numpy")
def _run_recurrence(weights: FloatArray, gates: FloatArray, state: FloatArray, outputs: FloatArray) -> None:
    """Run one LSTM layer, filling `outputs` and updating `state`, [rows, 2, width], in place.

    `gates`, [rows, n, 4 * width], holds the input projections, and is overwritten.
    """
    row_count, step_count, width = outputs.shape
    for row in range(row_count):
        h, c = state[row, 0], state[row, 1]
        for step in range(step_count):
            z = gates[row, step]
            # The direction alternates, so each pass starts with the weights that are still in the CPU cache.
            _accumulate_matvec(z, weights, h, reverse=(row + step) % 2 == 1)
            in_gate, forget_gate, cell_gate, out_gate = z[:width], z[width:], z[2 * width :], z[3 * width :]
            for j in range(width):  # tanh(x) = 2 sigmoid(2x) - 1
                c[j] = _sigmoid(forget_gate[j]) * c[j] + _sigmoid(in_gate[j]) * (
                    2 * _sigmoid(2 * cell_gate[j]) - 1
                )
            for j in range(width):
                h[j] = _sigmoid(out_gate[j]) * (2 * _sigmoid(2 * c[j]) - 1)
            for j in range(width):
                outputs[row, step, j] = h[j]
