"""The adapter from a Hugging Face causal language model to the model protocol."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from nextword_bench.errors import UnsupportedError, UsageError
from nextword_bench.models.huggingface.checkpoint import Checkpoint, load_checkpoint
from nextword_bench.models.huggingface.kv_cache import describe_cache_layers, make_cache
from nextword_bench.models.protocol import ModelInfo

# The recurrent layers of these architectures ignore the attention mask, and so process padding as text.
_MODEL_TYPES_WITHOUT_MASKING = ("rwkv", "recurrent_gemma")


class HuggingFaceTokenizer:
    """A `Tokenizer` that wraps `backend`, a transformers tokenizer.

    `eos_token_id` comes from the generation configuration. If it is None, the tokenizer's own applies.
    """

    def __init__(self, backend: Any, eos_token_id: int | list[int] | None, vocabulary_size: int) -> None:
        self.backend = backend
        if eos_token_id is None:
            eos_token_id = backend.eos_token_id
        self.end_tokens = (eos_token_id,) if isinstance(eos_token_id, int) else tuple(eos_token_id or ())
        # A pad token is often added to the tokenizer only, and has no embedding.
        pad_candidates = (backend.pad_token_id, *self.end_tokens, 0)
        self.pad_token = next(
            token for token in pad_candidates if token is not None and token < vocabulary_size
        )
        begin_candidates = (backend.bos_token_id, *self.end_tokens, 0)
        self._begin_token = next(token for token in begin_candidates if token is not None)

    def encode(self, text: str) -> list[int]:
        return list(self.backend.encode(text, verbose=False)) or [self._begin_token]

    def decode(self, tokens: Sequence[int], prefix: Sequence[int] = ()) -> str:
        # Some tokenizers strip a leading space, so `tokens` are decoded together with `prefix`.
        prefix_text = self.backend.decode(list(prefix), clean_up_tokenization_spaces=False)
        full_text = self.backend.decode([*prefix, *tokens], clean_up_tokenization_spaces=False)
        return str(full_text[len(prefix_text) :])


class _NeutralConfig(GenerationConfig):
    """A configuration without the default `top_k=50`. One with `top_k=0` could not be saved."""

    @staticmethod
    def _get_default_generation_params() -> dict[str, Any]:
        return GenerationConfig._get_default_generation_params() | {"top_k": None}


class HuggingFaceModel:
    """A `Model` that wraps a module from `AutoModelForCausalLM`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name, self.device, self.placement = checkpoint.name, checkpoint.device, checkpoint.placement
        self.module = checkpoint.module
        self._directory, self._dtype = Path(self.module.name_or_path).absolute(), self.module.dtype
        self.config = self.module.config.get_text_config(decoder=True)
        eos_token_id = self.module.generation_config.eos_token_id
        self.tokenizer = HuggingFaceTokenizer(checkpoint.tokenizer, eos_token_id, self.config.vocab_size)
        # The checkpoint's sampling settings and end token apply only if a request specifies them.
        self._generation_config = _NeutralConfig.from_dict({"pad_token_id": self.tokenizer.pad_token})
        self.module.generation_config = self._generation_config
        self.forward_parameters = frozenset(inspect.signature(self.module.forward).parameters)
        self.cache_argument = "cache" if "cache" in self.forward_parameters else None
        # Some recurrent architectures create their own cache, and some old architectures have none.
        self.accepts_cache = bool(self.cache_argument and self.module._supports_default_dynamic_cache())
        # Beyond this sequence length, LongRoPE (as in Phi-3) changes the encoding of every position.
        rope = getattr(self.config, "rope_parameters", None) or {}
        uses_long_rope = rope.get("rope_type") == "longrope"
        self.short_rope_positions: int = rope["original_max_position_embeddings"] if uses_long_rope else 0
        self.info = self._build_info(checkpoint.revision)

    @cached_property
    def module(self) -> Any:
        """The transformers module. After `release_module`, the next access loads it again."""
        checkpoint = load_checkpoint(
            str(self._directory), self.device, str(self._dtype).removeprefix("torch.")
        )
        if checkpoint.revision != self.info.revision:
            raise UsageError(
                f"the files of model {self.name!r} have changed since it was loaded; load it again"
            )
        checkpoint.module.generation_config = self._generation_config
        return checkpoint.module

    def release_module(self) -> None:
        """Free the module's weights, for a decoder that has its own copy of them."""
        del self.module

    def create_state(self, mask: Tensor, extra_capacity: int) -> HuggingFaceState:
        return HuggingFaceState(self, mask, extra_capacity)

    def _build_info(self, revision: str) -> ModelInfo:
        module = self.module
        # With weights on several devices, no single memory bandwidth bounds a decode step.
        has_bandwidth_bound = (
            self.accepts_cache and not self.placement and not module.config.is_encoder_decoder
        )
        cache_layers = (
            describe_cache_layers(self.config, module.dtype.itemsize) if has_bandwidth_bound else ()
        )
        return ModelInfo(
            size_bytes=sum(parameter.nbytes for parameter in module.parameters()),
            vocabulary_size=self.config.vocab_size,
            revision=revision,
            max_positions=getattr(self.config, "max_position_embeddings", None),
            cache_layers=cache_layers,
        )


class HuggingFaceState:
    """The tokens of a batch, and the module's cache. No cache is used if `extra_capacity` is 0."""

    def __init__(self, model: HuggingFaceModel, mask: Tensor, extra_capacity: int) -> None:
        self._model = model
        self._tokens = mask.new_empty(len(mask), 0, dtype=torch.long)
        self._padding_lengths = (mask == 0).sum(dim=1, keepdim=True)
        self._has_padding = bool(self._padding_lengths.any())
        if self._has_padding and model.config.model_type in _MODEL_TYPES_WITHOUT_MASKING:
            raise UnsupportedError(f"{model.name} cannot ignore padding; use --batch 1, or --prompt-tokens")
        self._cache_arguments: dict[str, Any] = {}
        if extra_capacity and model.cache_argument:
            cache = make_cache(model.config, mask.shape[1] + extra_capacity) if model.accepts_cache else None
            self._cache_arguments[model.cache_argument] = cache

    def forward_tokens(self, tokens: Tensor, logits_to_keep: int = 1) -> Tensor:
        model, token_count = self._model, tokens.shape[1]
        is_prefill = self._tokens.shape[1] == 0
        if token_count > 1 and not is_prefill and self._is_recurrent():
            # For an input of several tokens, the recurrent layers of transformers reset their state.
            step_logits = [self.forward_tokens(column) for column in tokens.split(1, dim=1)]
            return torch.cat(step_logits, dim=1)[:, -logits_to_keep:]
        long_rope_count = self._tokens.shape[1] + token_count - model.short_rope_positions
        if 0 < long_rope_count < min(logits_to_keep, token_count):
            # A single pass would apply the long encoding to the earlier positions too.
            short_logits = self.forward_tokens(tokens[:, :-long_rope_count], logits_to_keep - long_rope_count)
            long_logits = self.forward_tokens(tokens[:, -long_rope_count:], long_rope_count)
            return torch.cat([short_logits, long_logits], dim=1)

        self._tokens = torch.cat([self._tokens, tokens], dim=1)
        # GPT-2 derives positions from the cache length and ignores padding, so they are passed explicitly.
        positions = torch.arange(self._tokens.shape[1], device=tokens.device) - self._padding_lengths
        position_arguments = {}
        if "position_ids" in model.forward_parameters:
            position_arguments["position_ids"] = positions.clamp(min=0)
        use_cache = bool(self._cache_arguments)
        inputs = model.module.prepare_inputs_for_generation(
            self._tokens,
            next_sequence_length=token_count if use_cache else None,
            attention_mask=(positions >= 0).long() if self._has_padding else None,
            is_first_iteration=is_prefill or not use_cache,
            use_cache=use_cache,
            **self._cache_arguments,
            **position_arguments,
        )
        if "logits_to_keep" in model.forward_parameters:  # Bamba and related architectures reset it to 1
            inputs["logits_to_keep"] = logits_to_keep
        output = model.module(**inputs, return_dict=True)
        if not self._cache_arguments.keys() <= output.keys():
            raise UnsupportedError(f"{model.name} does not return its state; use the naive decoder")
        self._cache_arguments = {name: output[name] for name in self._cache_arguments}
        logits: Tensor = output.logits
        return logits[:, -logits_to_keep:].to(tokens.device)

    def select_rows(self, rows: Tensor) -> None:
        if not all(isinstance(cache, Cache) for cache in self._cache_arguments.values()):
            raise UnsupportedError("this model's state cannot be reordered; use the naive decoder")
        self._tokens, self._padding_lengths = self._tokens[rows], self._padding_lengths[rows]
        for cache in self._cache_arguments.values():
            cache.reorder_cache(rows)

    def _is_recurrent(self) -> bool:
        return any(
            not isinstance(cache, Cache)
            or any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in cache.layers)
            for cache in self._cache_arguments.values()
        )
