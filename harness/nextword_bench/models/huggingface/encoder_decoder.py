"""The adapter from a Hugging Face encoder-decoder model to the model protocol."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from nextword_bench.errors import UnsupportedError, UsageError
from nextword_bench.models.huggingface import t5
from nextword_bench.models.huggingface.causal import HuggingFaceModel, HuggingFaceTokenizer
from nextword_bench.models.huggingface.checkpoint import Checkpoint
from nextword_bench.models.protocol import DecodeState
from nextword_bench.models.seq2seq import EncoderInput


class _TargetTokenizer(HuggingFaceTokenizer):
    def decode(self, tokens: Sequence[int], prefix: Sequence[int] = ()) -> str:
        """Decode `tokens` independently of `prefix`, without special tokens such as the language token."""
        text = self.backend.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return str(text).strip()


class HuggingFaceSeq2SeqModel(HuggingFaceModel):
    """A `Seq2SeqModel` that wraps a module from `AutoModelForSeq2SeqLM`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        saved_config = checkpoint.module.generation_config  # the base class replaces it
        super().__init__(checkpoint)
        self.tokenizer = _TargetTokenizer(
            checkpoint.tokenizer, saved_config.eos_token_id, self.config.vocab_size
        )
        start_token = saved_config.decoder_start_token_id
        if start_token is None:
            start_token = saved_config.bos_token_id
        if not isinstance(start_token, int):
            raise UsageError(f"model {self.name!r} has no start token; save it with a decoder_start_token_id")
        # The model was trained with these two tokens, so they apply, unlike its other generation settings.
        self.start_token: int = start_token
        self.first_token: int | None = saved_config.forced_bos_token_id
        self.module.generation_config.decoder_start_token_id = start_token
        self.module.generation_config.forced_bos_token_id = self.first_token

    @cached_property
    def t5_decoder(self) -> t5.T5Decoder | None:
        """The optimized T5 decoder, if it applies.

        It is built on first use, because its references would retain weights that a custom decoder replaces.
        """
        return None if self.placement else t5.build_t5_decoder(self.module)

    def create_state(self, mask: Tensor, extra_capacity: int) -> NoReturn:
        raise UnsupportedError(f"{self.name} is an encoder-decoder, and needs a source; use --task translate")

    def condition_on_source(self, source: EncoderInput) -> ConditionedDecoder:
        output = self.module.get_encoder()(input_ids=source.tokens, attention_mask=source.mask)
        return ConditionedDecoder(
            self, source, output.last_hidden_state.to(source.tokens.device), type(output)
        )


class ConditionedDecoder:
    """The decoder of an encoder-decoder model, bound to the encoder's hidden states for each row.

    `output_class` is the type of the encoder's output. Mixture-of-experts models require that exact type.
    """

    def __init__(
        self, model: HuggingFaceSeq2SeqModel, source: EncoderInput, encoder_states: Tensor, output_class: type
    ) -> None:
        self._model, self._source = model, source
        self._encoder_states, self._output_class = encoder_states, output_class
        self.tokenizer, self.info, self.device = model.tokenizer, model.info, model.device

    def select_sources(self, rows: Tensor) -> ConditionedDecoder:
        source = self._source.select_rows(rows)
        return ConditionedDecoder(self._model, source, self._encoder_states[rows], self._output_class)

    def create_state(self, mask: Tensor, extra_capacity: int) -> DecodeState:
        model, source = self._model, self._source
        state: DecodeState
        if extra_capacity and model.t5_decoder:
            capacity = mask.shape[1] + extra_capacity
            state = t5.T5State(model.t5_decoder, self._encoder_states, source.mask, capacity)
        else:
            state = _ModuleState(
                model, self._encoder_states, self._output_class, source.mask, use_cache=extra_capacity > 0
            )
        return state if source.first_token is None else _ForcedBosState(state, source.first_token)


class _ModuleState:
    """A state that calls the module's forward pass, which needs cross-attention keys for every row."""

    def __init__(
        self,
        model: HuggingFaceSeq2SeqModel,
        encoder_states: Tensor,
        output_class: type,
        source_mask: Tensor,
        use_cache: bool,
    ) -> None:
        self._module, self._output_class = model.module, output_class
        self._encoder_states, self._source_mask = encoder_states, source_mask
        self._source_indices = torch.arange(len(source_mask), device=source_mask.device)  # one per row
        self._cache_arguments: dict[str, Any] = {}
        if use_cache and model.cache_argument:
            self._cache_arguments[model.cache_argument] = None

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        output = self._module(
            decoder_input_ids=tokens,
            encoder_outputs=self._output_class(last_hidden_state=self._encoder_states),
            attention_mask=self._source_mask,
            use_cache=bool(self._cache_arguments),
            **self._cache_arguments,
        )
        self._cache_arguments = {name: output[name] for name in self._cache_arguments}
        logits: Tensor = output.logits
        return logits[:, -logits_to_keep:].to(tokens.device)

    def select_rows(self, rows: Tensor) -> None:
        """Reorder the batch. The cross-attention cache is not copied if every row keeps its source."""
        sources_changed = not torch.equal(self._source_indices[rows], self._source_indices)
        if sources_changed:
            self._source_indices = self._source_indices[rows]
            self._encoder_states = self._encoder_states[rows]
            self._source_mask = self._source_mask[rows]
        for cache in self._cache_arguments.values():
            if sources_changed:
                cache.reorder_cache(rows)
            else:
                cache.self_attention_cache.reorder_cache(rows)


class _ForcedBosState:
    """A state wrapper that assigns probability 1 to `forced_token` directly after the start token."""

    def __init__(self, state: DecodeState, forced_token: int) -> None:
        self._state, self._forced_token = state, forced_token
        self._length = 0

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        logits = self._state.forward_tokens(tokens, logits_to_keep)
        self._length += tokens.shape[1]
        if self._length == logits_to_keep:  # the logits include those of the start token
            logits[:, 0] = -math.inf
            logits[:, 0, self._forced_token] = 0
        return logits

    def select_rows(self, rows: Tensor) -> None:
        self._state.select_rows(rows)
