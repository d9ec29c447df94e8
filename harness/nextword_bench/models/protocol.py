"""The interface that the generation loops require of a model. Importing it does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

lazy from torch import Tensor


class CacheLayer(NamedTuple):
    """The size of one layer of a KV cache."""

    bytes_per_token: int  # keys and values of one row
    window: float  # the maximum number of cached tokens; infinite without sliding-window attention


@dataclass(frozen=True)
class ModelInfo:
    """Metadata of a loaded model."""

    size_bytes: int  # the total size of the model's arrays
    vocabulary_size: int  # the length of a row of logits
    revision: str  # a Hub commit, or a digest of the model's files
    max_positions: int | None = None
    cache_layers: tuple[CacheLayer, ...] = ()  # empty unless a decode step reads all weights and this cache
    train_s: float | None = None
    train_words: int | None = None
    order: int | None = None  # set for n-gram models
    attention_implementation: str = ""  # set for Hugging Face models, as loaded: "sdpa" or "eager"
    has_state: bool = True  # False for a custom module that must process the whole sequence at every step

    def compute_cache_bytes(self, token_count: float) -> float:
        """Return the size of the KV cache for one row of `token_count` tokens."""
        return sum(layer.bytes_per_token * min(token_count, layer.window) for layer in self.cache_layers)


class Tokenizer(Protocol):
    """A converter between text and token ids."""

    @property
    def end_tokens(self) -> tuple[int, ...]: ...

    @property
    def pad_token(self) -> int: ...

    def encode(self, text: str) -> list[int]:
        """Return the token ids of a prompt. Empty `text` gives the begin token, never an empty list."""

    def decode(self, tokens: Sequence[int], prefix: Sequence[int] = ()) -> str:
        """Return the text that `tokens` append to the text of `prefix`, including any separating space."""


class DecodeState(Protocol):
    """The decoding state of a batch: the last tokens, an LSTM's (h, c), or a KV cache."""

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        """Append `tokens`, [rows, n], and return the last logits, [rows, logits_to_keep, vocabulary]."""

    def select_rows(self, rows: Tensor) -> None:
        """Reorder the batch to the row indices in `rows`. An index may be repeated or omitted."""


class Model(Protocol):
    """A causal language model."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def info(self) -> ModelInfo: ...

    @property
    def device(self) -> str: ...

    def create_state(self, mask: Tensor, extra_capacity: int) -> DecodeState:
        """Return an empty state for one batch.

        `mask`, [rows, n], describes the first `forward_tokens` call: 0 on left padding and 1 on tokens.
        Later calls append at most `extra_capacity` tokens per row in total.
        """


class DraftingDecodeState(DecodeState, Protocol):
    """A state that supports speculative decoding."""

    def draft_tokens(self, tokens: Tensor) -> Tensor:
        """Append `tokens` with a fast, approximate forward pass, and return the logits of all of them.

        The caller must roll these tokens back before the next `forward_tokens` call.
        """

    def rollback_tokens(self, token_count: int) -> None:
        """Remove the last `token_count` tokens of every row."""


class DraftingModel(Model, Protocol):
    """A model whose states support speculative decoding."""

    def create_state(self, mask: Tensor, extra_capacity: int) -> DraftingDecodeState: ...
