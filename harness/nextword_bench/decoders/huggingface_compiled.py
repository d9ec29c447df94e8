"""The `hf-compiled` decoder: `generate` with a static cache, under `torch.compile`."""

import torch
from torch import Tensor
from transformers import Cache, CompileConfig, EncoderDecoderCache, StaticCache

from nextword_bench.decoders.huggingface import call_generate, make_step_criteria
from nextword_bench.errors import UnsupportedError
from nextword_bench.generation.request import GenerationRequest, StepCallback
from nextword_bench.models.huggingface.causal import HuggingFaceModel


class CompiledGenerateDecoder:
    """A decoder that calls `generate` with a compiled step.

    It reuses its cache between calls, because CUDA would capture the graph again for a new address.
    """

    def __init__(self, model: HuggingFaceModel) -> None:
        self._model = model
        self._config = CompileConfig()
        self._config._compile_all_devices = True  # type: ignore[assignment]  # or the CPU would stay eager
        self._cache: Cache | None = None
        self._capacity = 0
        self._batch_shape = 0, 0  # the row count, and the source width of an encoder-decoder

    @torch.inference_mode()
    def __call__(self, request: GenerationRequest, on_step: StepCallback) -> Tensor:
        model = self._model
        if request.strategy.num_beams > 1:
            raise UnsupportedError("generate never compiles beam search")
        # `generate` would run these models eagerly, and only log a warning.
        if not model.accepts_cache:
            raise UnsupportedError(f"generate compiles only with a static cache, and {model.name} takes none")
        if model.placement and {"cpu", "disk"} & set(model.module.hf_device_map.values()):
            raise UnsupportedError("generate never compiles a model with offloaded weights; use hf")
        return call_generate(
            model,
            request,
            stopping_criteria=make_step_criteria(on_step),
            cache=self._get_empty_cache(request),
            compile_config=self._config,
        )

    def _get_empty_cache(self, request: GenerationRequest) -> Cache:
        """Return the last call's cache if it fits `request`. As in `generate`, the capacity only grows."""
        source_width = request.source.tokens.shape[1] if request.source else 0
        batch_shape = len(request.tokens) * request.strategy.rows_per_prompt, source_width
        capacity = max(self._capacity, request.prompt_width + request.new_tokens - 1)
        if self._cache is not None and (batch_shape, capacity) == (self._batch_shape, self._capacity):
            self._cache.reset()
            return self._cache
        self._batch_shape, self._capacity = batch_shape, capacity
        self._cache = StaticCache(self._model.config, capacity)
        if source_width:
            self._cache = EncoderDecoderCache(self._cache, StaticCache(self._model.config, source_width))
        return self._cache
