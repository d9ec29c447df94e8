"""The protocols of encoder-decoder models. Conditioned on a source, such a model is an ordinary `Model`."""

from dataclasses import dataclass, replace
from typing import Protocol, Self, runtime_checkable

from torch import Tensor

from nextword_bench.models.protocol import Model


@dataclass(frozen=True)
class EncoderInput:
    """A batch of source sequences."""

    tokens: Tensor  # [rows, width], padded on the right
    mask: Tensor  # [rows, width], 0 on the padding
    first_token: int | None  # forced at the start of every output, such as the target language's token

    def select_rows(self, rows: Tensor) -> Self:
        return replace(self, tokens=self.tokens[rows], mask=self.mask[rows])


@runtime_checkable
class ConditionedModel(Protocol):
    """A model bound to one encoded source per row. Its prompt is the decoder's start token."""

    def select_sources(self, rows: Tensor) -> Model:
        """Return the model for the sources at the indices in `rows`, without encoding them again."""


@runtime_checkable
class Seq2SeqModel(Protocol):
    """An encoder-decoder model."""

    start_token: int
    first_token: int | None  # the checkpoint's `forced_bos_token_id`

    def condition_on_source(self, source: EncoderInput) -> Model:
        """Encode `source`, and return a model that is also a `ConditionedModel`."""
