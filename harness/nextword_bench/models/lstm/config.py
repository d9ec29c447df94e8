"""The hyperparameters of an LSTM and of its training. Importing this module does not import torch.

The field names of `LstmConfig` and `TrainingConfig` are flags, and keys in manifests and checkpoints.
"""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from nextword_bench.errors import UsageError, make_unknown_name_error

LstmKind = Literal["stacked", "window", "attention", "char"]

DEFAULT_TEST_SPLIT_KEY = "default_test_part"  # a manifest setting: the test split is the default corpus's
# These ranges only catch typing errors. Whether a network fits in memory is checked separately.
_VALID_WIDTHS, _VALID_LAYER_COUNTS = range(2, 1_000_001, 2), range(1, 101)


@dataclass(frozen=True)
class LstmConfig:
    """The architecture of a network, apart from its vocabulary size."""

    kind: LstmKind = "stacked"
    width: int = 256  # the size of the embeddings and of each layer's output
    layers: int = 2  # applies to the stacked and char kinds
    window: int = 3  # the context length of the window and attention kinds, in tokens

    def __post_init__(self) -> None:
        if self.kind not in get_args(LstmKind):
            raise make_unknown_name_error("kind of LSTM", self.kind, get_args(LstmKind))
        max_width, max_layers = _VALID_WIDTHS[-1], _VALID_LAYER_COUNTS[-1]
        _check_flag(
            "--width", self.width, self.width in _VALID_WIDTHS, f"an even number from 2 to {max_width}"
        )
        _check_flag("--layers", self.layers, self.layers in _VALID_LAYER_COUNTS, f"from 1 to {max_layers}")

    @property
    def is_windowed(self) -> bool:
        return self.kind in ("window", "attention")


@dataclass(frozen=True)
class TrainingConfig:
    """The optimizer and batch hyperparameters. A checkpoint resumes only with the values that created it."""

    learning_rate: float = 0.006
    dropout: float = 0.3
    weight_decay: float = 0.1
    batch_tokens: int = 2048
    seed: int = 0

    def __post_init__(self) -> None:
        _check_flag("--learning-rate", self.learning_rate, 0 < self.learning_rate <= 1, "above 0 and up to 1")
        _check_flag("--dropout", self.dropout, 0 <= self.dropout < 1, "from 0 to below 1")
        _check_flag("--weight-decay", self.weight_decay, 0 <= self.weight_decay <= 1, "from 0 to 1")
        _check_flag("--batch-tokens", self.batch_tokens, self.batch_tokens >= 1, "1 or more")
        _check_flag("--seed", self.seed, 0 <= self.seed < 2**63, "from 0 to below 2^63")


@dataclass(frozen=True)
class StoppingCriteria:
    """The limits that end training. They may change when training resumes from a checkpoint."""

    epochs: int = 20
    patience: int = 2  # stop after this many consecutive epochs without a lower validation loss
    budget_s: float = math.inf  # the total training time, including earlier runs from the same checkpoint

    def __post_init__(self) -> None:
        _check_flag("--epochs", self.epochs, self.epochs >= 1, "1 or more")
        _check_flag("--patience", self.patience, self.patience >= 1, "1 or more")
        _check_flag("--budget", self.budget_s, self.budget_s > 0, "above 0 seconds")


def _check_flag(flag: str, value: float, is_valid: bool, requirement: str) -> None:
    if not is_valid:
        raise UsageError(f"{flag} is {value}; it must be {requirement}")


# A character model has five times the targets and a quarter of the weights, so it rarely overfits.
CHAR_TRAINING_CONFIG = TrainingConfig(dropout=0.0, weight_decay=0.02)
