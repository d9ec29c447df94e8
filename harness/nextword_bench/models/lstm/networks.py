"""The LSTM architectures. Each maps tokens to features, and tied embeddings map the features to logits.

The attribute names of submodules and parameters are the state-dict keys of stored models.
"""

from typing import cast

import torch
from torch import Tensor, nn

from nextword_bench.models.lstm.config import LstmConfig

EMBEDDING_STD = 0.05
_LOGITS_PER_BLOCK = 1 << 18  # 1 MB, so that a block is reduced while it is in the CPU cache
_MIN_BLOCK_COLUMNS = 256


class LockedDropout(nn.Module):
    """Dropout with one mask for all positions of a row (Gal and Ghahramani).

    It also needs far fewer random numbers than standard dropout.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.keep_probability = 1 - rate

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        mask = x.new_empty(x.shape[0], 1, x.shape[2]).bernoulli_(self.keep_probability)
        return x * mask.div_(self.keep_probability)


class RecurrentNetwork(nn.Module):
    """The base class. `forward(tokens, state)` returns features, [rows, n, width], and the next state.

    A state is one batch-first tensor that is never modified in place, so callers may index and share it.
    """

    def __init__(self, config: LstmConfig, vocabulary_size: int, dropout: float) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(vocabulary_size, config.width)
        nn.init.normal_(self.embedding.weight, std=EMBEDDING_STD)
        self.bias = nn.Parameter(torch.zeros(vocabulary_size))
        self.projection = nn.Linear(config.width, config.width)
        self.dropout = LockedDropout(dropout)

    def create_initial_state(self, row_count: int) -> Tensor:
        """Return the state of `row_count` rows before their first token."""
        raise NotImplementedError

    def compute_logits(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.embedding.weight, self.bias)

    def compute_logprobs(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return the log-probability of each of `targets`, [n], given `features`, [n, width].

        The full softmax is computed in blocks of the vocabulary.
        """
        weights, bias = self.embedding.weight, self.bias
        block_columns = max(_LOGITS_PER_BLOCK // len(features), _MIN_BLOCK_COLUMNS)
        blocks = zip(weights.split(block_columns), bias.split(block_columns), strict=True)
        block_normalizers = torch.stack(
            [nn.functional.linear(features, *block).float().logsumexp(1) for block in blocks]
        )
        target_logits = (features.float() * weights[targets]).sum(1) + bias[targets]
        return target_logits - block_normalizers.logsumexp(0)


class StackedLstm(RecurrentNetwork):
    """A multi-layer LSTM with residual connections. Its state is (h, c), as [rows, layers, 2, width]."""

    def __init__(self, config: LstmConfig, vocabulary_size: int, dropout: float) -> None:
        super().__init__(config, vocabulary_size, dropout)
        self.layers = nn.ModuleList(
            nn.LSTM(config.width, config.width, batch_first=True) for _ in range(config.layers)
        )

    def create_initial_state(self, row_count: int) -> Tensor:
        return self.bias.new_zeros(row_count, self.config.layers, 2, self.config.width)

    def forward(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        x = self.dropout(self.embedding(tokens))
        layer_states = []
        for depth, layer in enumerate(self.layers):
            outputs, layer_state = self.run_layer(cast(nn.LSTM, layer), x, state[:, depth])
            x = x + self.dropout(outputs) if depth else self.dropout(outputs)
            layer_states.append(layer_state)
        return self.projection(x), torch.stack(layer_states, dim=1)

    def run_layer(self, layer: nn.LSTM, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs of `layer`, and its next state: h and c, as [rows, 2, width]."""
        outputs, next_state = layer(x, state.transpose(0, 1).contiguous().split(1))
        return outputs, torch.cat(next_state).transpose(0, 1)


class WindowedBiLstm(RecurrentNetwork):
    """A bidirectional LSTM followed by an LSTM, both run on the last `config.window` tokens per position.

    Its state is the previous tokens, [rows, window - 1], with -1 for positions before the start of the line.
    """

    def __init__(self, config: LstmConfig, vocabulary_size: int, dropout: float) -> None:
        super().__init__(config, vocabulary_size, dropout)
        self.lower = nn.LSTM(config.width, config.width // 2, batch_first=True, bidirectional=True)
        self.upper = nn.LSTM(config.width, config.width, batch_first=True)
        self.attention = Attention(config.width) if config.kind == "attention" else None

    def create_initial_state(self, row_count: int) -> Tensor:
        return torch.full((row_count, self.config.window - 1), -1, device=self.bias.device)

    def forward(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        row_count, token_count = tokens.shape
        history = torch.cat([state, tokens], dim=1)
        x = self.dropout(self.embedding(history.clamp(min=0)) * (history >= 0)[..., None])
        windows = (
            x.unfold(1, self.config.window, 1).transpose(2, 3).flatten(0, 1)
        )  # [rows * n, window, width]
        outputs = self.upper(self.lower(windows)[0])[0]
        pooled = outputs[:, -1] if self.attention is None else self.attention(outputs)
        features = self.projection(self.dropout(pooled.reshape(row_count, token_count, -1)))
        return features, history[:, token_count:]


class Attention(nn.Module):
    """Dot-product attention from the last position to all positions, with a residual connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)

    def forward(self, outputs: Tensor) -> Tensor:
        last_output = outputs[:, -1]
        query = self.query(last_output)[:, None]
        scores = (outputs * query).sum(-1, keepdim=True) / last_output.shape[-1] ** 0.5
        context: Tensor = self.value((scores.softmax(1) * outputs).sum(1))
        return last_output + context


def build_network(config: LstmConfig, vocabulary_size: int, dropout: float = 0.0) -> RecurrentNetwork:
    """Return a randomly initialized network of the kind that `config` selects."""
    network_class = WindowedBiLstm if config.is_windowed else StackedLstm
    return network_class(config, vocabulary_size, dropout)
