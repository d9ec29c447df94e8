"""A model wrapper without a cache: every step runs the whole sequence through the model again."""

from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from nextword_bench.models.protocol import Model
from nextword_bench.models.seq2seq import ConditionedModel, EncoderInput, Seq2SeqModel


class UncachedModel:
    """The model behind the `naive` decoder."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.tokenizer, self.info, self.device = model.tokenizer, model.info, model.device

    def condition_on_source(self, source: EncoderInput) -> UncachedModel:
        """Encode `source` once. Only the decoder's sequence is recomputed at each step."""
        return UncachedModel(cast(Seq2SeqModel, self._model).condition_on_source(source))

    def create_state(self, mask: Tensor, extra_capacity: int) -> UncachedState:
        return UncachedState(self._model, mask)


class UncachedState:
    """A decode state that stores only the tokens of each row."""

    def __init__(self, model: Model, mask: Tensor) -> None:
        self._model = model
        self._mask = mask
        self._tokens = mask.new_empty(len(mask), 0, dtype=torch.long)

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        self._tokens = torch.cat([self._tokens, tokens], dim=1)
        mask = pad(self._mask, (0, self._tokens.shape[1] - self._mask.shape[1]), value=1)
        return self._model.create_state(mask, extra_capacity=0).forward_tokens(self._tokens, logits_to_keep)

    def select_rows(self, rows: Tensor) -> None:
        self._tokens, self._mask = self._tokens[rows], self._mask[rows]
        if isinstance(self._model, ConditionedModel):
            self._model = self._model.select_sources(rows)
