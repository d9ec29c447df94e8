"""The forward pass of a transformers module over a static KV cache, which `cached` replays on CUDA."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from nextword_bench.errors import UnsupportedError
from nextword_bench.models.huggingface.causal import HuggingFaceModel
from nextword_bench.runtime.self_check import check_logits, describe_step_failure, make_probe_tokens
from nextword_bench.runtime.static_model import CAPACITY_BUCKET, StaticModel

_PROBE_WIDTH, _PROBE_STEPS = 8, 3


def create_static_model(model: HuggingFaceModel) -> StaticModel:
    """Return `model` over a static cache, or raise `UnsupportedError` with the reason that it cannot be."""
    if model.placement:
        raise UnsupportedError("its weights are on several devices")
    if model.module.config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder")
    if not (
        model.accepts_cache
        and model.module._can_compile_fullgraph
        and "position_ids" in model.forward_parameters
    ):
        raise UnsupportedError("its architecture does not support a static cache")
    if model.short_rope_positions:
        raise UnsupportedError("its rotary frequencies depend on the sequence length")
    try:
        with torch.inference_mode(False), torch.no_grad():
            create_runner = partial(ModuleRunner, model, _probe_cache_layout(model))
            _check_step_never_synchronizes(create_runner(1, CAPACITY_BUCKET))
            _check_against_eager(StaticModel(model, create_runner), model)
    except UnsupportedError, torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's own code can fail in any way on a cache that it does not expect
        raise UnsupportedError(f"its static step failed: {describe_step_failure(error)}") from error
    return StaticModel(model, create_runner)


class ModuleRunner:
    """A `Runner` that calls the transformers module."""

    def __init__(
        self, model: HuggingFaceModel, layout: Sequence[Tensor], row_count: int, capacity: int
    ) -> None:
        """Allocate the cache. `layout` has each layer's keys and values as [1, heads, 1, head_size]."""
        self._model = model
        self.cache = [
            example.new_zeros(row_count, example.shape[1], capacity, example.shape[3]) for example in layout
        ]
        self._slots = torch.arange(capacity, device=self.cache[0].device)

    def prefill(self, tokens: Tensor, start: int, padding: Tensor | None, logits_to_keep: int) -> Tensor:
        stop = start + tokens.shape[1]
        return self._forward(tokens, self._slots[start:stop], start, stop, padding, logits_to_keep)

    def step(self, tokens: Tensor, slot: Tensor, padding: Tensor) -> Tensor:
        return self._forward(tokens, slot, slot[0], len(self._slots), padding, logits_to_keep=1)

    def _forward(
        self,
        tokens: Tensor,
        slots: Tensor,
        start: Tensor | int,
        slot_count: int,
        padding: Tensor | None,
        logits_to_keep: int,
    ) -> Tensor:
        views = [tensor[:, :, :slot_count] for tensor in self.cache]
        layers: list[Any] = [
            _StaticLayer(keys, values, slots, start)
            for keys, values in zip(views[::2], views[1::2], strict=True)
        ]
        positions = slots.expand(len(tokens), -1) if padding is None else (slots - padding).clamp(min=0)
        accepts_limit = "logits_to_keep" in self._model.forward_parameters
        logits: Tensor = self._model.module(
            input_ids=tokens.contiguous(),
            attention_mask=None if padding is None else self._slots[:slot_count] >= padding,
            position_ids=positions,
            cache=Cache(layers),
            use_cache=True,
            **({"logits_to_keep": logits_to_keep} if accepts_limit else {}),
        ).logits
        return logits[:, -logits_to_keep:]


class _StaticLayer(CacheLayerMixin):
    """One layer's cache during one pass. A sliding window is left to the module's attention mask."""

    is_compileable = True  # the module then builds its mask without reading any tensor on the host
    is_sliding = False

    def __init__(self, keys: Tensor, values: Tensor, slots: Tensor, start: Tensor | int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values, self.is_initialized = keys, values, True
        self._keys, self._values, self._slots, self._start = keys, values, slots, start

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Do nothing: the tensors are allocated already."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self._keys.index_copy_(2, self._slots, key_states)
        self._values.index_copy_(2, self._slots, value_states)
        return self._keys, self._values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self._start

    def get_max_length(self) -> int:
        return self._keys.shape[2]


def _probe_cache_layout(model: HuggingFaceModel) -> list[Tensor]:
    """Run one token through `model`, and return the keys and the values that each layer caches."""
    cache = DynamicCache(config=model.config)
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers):
        raise UnsupportedError("its cache holds more than keys and values")
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    model.module(input_ids=token, attention_mask=token + 1, cache=cache, use_cache=True)
    layers: list[Any] = cache.layers
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


def _check_step_never_synchronizes(runner: ModuleRunner) -> None:
    """Raise if the step synchronizes with the host. A failed capture would make the generator unusable."""
    zeros = runner.cache[0].new_zeros(1, 1, dtype=torch.long)
    with _forbid_synchronization(zeros.device):
        runner.step(zeros, zeros[0], zeros)


@contextmanager
def _forbid_synchronization(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def _check_against_eager(static_model: StaticModel, model: HuggingFaceModel) -> None:
    """Raise `SelfCheckError` unless `static_model` gives the logits of `model` on a padded batch."""
    tokens = make_probe_tokens(2, _PROBE_WIDTH, model.info.vocabulary_size, torch.device(model.device))
    prompt, *steps = tokens.split([_PROBE_WIDTH - _PROBE_STEPS, *[1] * _PROBE_STEPS], dim=1)
    mask = torch.ones_like(prompt)
    mask[1, :2] = 0
    actual, expected = (
        torch.cat([state.forward_tokens(columns) for columns in (prompt, *steps)], dim=1)
        for state in (static_model.create_state(mask, _PROBE_STEPS), model.create_state(mask, _PROBE_STEPS))
    )
    check_logits(actual, expected, model.module.dtype)
