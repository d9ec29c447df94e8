"""The adapter from a trained LSTM network to the model protocol."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from nextword_bench.data import default_corpus
from nextword_bench.errors import UsageError
from nextword_bench.models.lstm.config import DEFAULT_TEST_SPLIT_KEY, LstmConfig
from nextword_bench.models.lstm.networks import RecurrentNetwork, build_network
from nextword_bench.models.storage import ModelDirectory
from nextword_bench.models.vocabulary import BEGIN, END
lazy from nextword_bench.models.lstm.kernels import NumbaStackedLstm  # the other networks do not need numba


class LstmModel:
    """A `TrainedModel` that runs an LSTM network."""

    def __init__(self, directory: ModelDirectory, device: str, dtype: str) -> None:
        self._directory, self.device = directory, device
        self.tokenizer = directory.read_tokenizer()
        self.network = _load_network(directory, len(self.tokenizer), device, getattr(torch, dtype))
        size_bytes = sum(weight.nbytes for weight in self.network.parameters()) + self.tokenizer.size_bytes
        self.info = directory.build_info(size_bytes, len(self.tokenizer))

    def create_state(self, mask: Tensor, extra_capacity: int) -> LstmState:
        return LstmState(self.network, mask)

    def read_test_passages(self) -> list[str]:
        if self._directory.settings.get(DEFAULT_TEST_SPLIT_KEY):
            return default_corpus.read_split("test")
        return self._directory.read_test_passages()

    def compute_training_overlap(self, lines: Sequence[str]) -> float:
        return self._directory.compute_training_overlap(lines)


class LstmState:
    """The hidden state of each row. It is reset after the row's padding and at the end of each line."""

    def __init__(self, network: RecurrentNetwork, mask: Tensor) -> None:
        self._network = network
        self._hidden_state = network.create_initial_state(len(mask))
        self._remaining_padding = (mask == 0).sum(dim=1, keepdim=True)

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        row_count, token_count = tokens.shape
        steps = torch.arange(token_count, device=tokens.device)
        is_end = tokens == END
        needs_reset = (is_end & (steps > self._remaining_padding)) | (steps == self._remaining_padding)
        self._remaining_padding = self._remaining_padding - token_count
        tokens = tokens.masked_fill(is_end, BEGIN)  # in training, every line starts with BEGIN

        reset_steps = needs_reset.any(dim=0).nonzero()[:, 0].tolist()
        features = []
        for start, stop in pairwise(sorted({0, *reset_steps, token_count})):
            if start in reset_steps:
                reset_mask = needs_reset[:, start].view(row_count, *[1] * (self._hidden_state.dim() - 1))
                initial_state = self._network.create_initial_state(row_count)
                self._hidden_state = torch.where(reset_mask, initial_state, self._hidden_state)
            segment_features, self._hidden_state = self._network(tokens[:, start:stop], self._hidden_state)
            features.append(segment_features)
        return self._network.compute_logits(torch.cat(features, dim=1)[:, -logits_to_keep:])

    def select_rows(self, rows: Tensor) -> None:
        self._hidden_state, self._remaining_padding = self._hidden_state[rows], self._remaining_padding[rows]


def _load_network(
    directory: ModelDirectory, vocabulary_size: int, device: str, dtype: torch.dtype
) -> RecurrentNetwork:
    weights = {name: torch.from_numpy(array) for name, array in directory.read_arrays().items()}
    try:
        config = LstmConfig(**directory.settings["shape"])
        network = _build_inference_network(config, vocabulary_size, device, dtype)
        network.load_state_dict(weights)
    except KeyError, TypeError, RuntimeError, UsageError:
        raise UsageError(
            f"the settings in {directory.path} do not match its weights; "
            "copy the directory again, or train again"
        ) from None
    return network.requires_grad_(False).eval().to(device, dtype)


def _build_inference_network(
    config: LstmConfig, vocabulary_size: int, device: str, dtype: torch.dtype
) -> RecurrentNetwork:
    with torch.random.fork_rng(devices=[]):  # weight initialization must not advance the caller's generator
        if config.is_windowed or device != "cpu" or dtype != torch.float32:
            return build_network(config, vocabulary_size)
        return NumbaStackedLstm(config, vocabulary_size, dropout=0.0)
