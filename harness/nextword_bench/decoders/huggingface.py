"""The `hf`, `hf-nocache` and `hf-lookup` decoders, which call transformers' `generate`."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from nextword_bench.errors import UnsupportedError
from nextword_bench.generation.request import GenerationRequest, StepCallback
from nextword_bench.models.huggingface.causal import HuggingFaceModel

_MAX_LOOKUP_TOKENS = 10  # the maximum draft length; the value in transformers' own examples


class GenerateDecoder:
    """A decoder that calls `generate` with the additional keyword arguments `options`."""

    def __init__(self, model: HuggingFaceModel, **options: Any) -> None:
        self._model = model
        self._options = options

    def __call__(self, request: GenerationRequest, on_step: StepCallback) -> Tensor:
        criteria = make_step_criteria(on_step)
        return call_generate(self._model, request, stopping_criteria=criteria, **self._options)


class PromptLookupDecoder:
    """A decoder that calls `generate` with draft tokens copied from the sequence so far.

    It never calls `on_step`, because this mode also passes its drafts to the stopping criteria.
    """

    def __init__(self, model: HuggingFaceModel) -> None:
        self._model = model

    def __call__(self, request: GenerationRequest, on_step: StepCallback) -> Tensor:
        model = self._model
        check_can_speculate("prompt lookup", model, request)
        draft_length = _MAX_LOOKUP_TOKENS
        if model.info.max_positions is not None:
            # `generate` does not trim a draft to `max_new_tokens`, so it could exceed the last position.
            unused_positions = model.info.max_positions - request.prompt_width - request.new_tokens
            draft_length = min(draft_length, unused_positions + 1)
        return call_generate(model, request, prompt_lookup_num_tokens=draft_length)


def check_can_speculate(method: str, model: HuggingFaceModel, request: GenerationRequest) -> None:
    """Raise UnsupportedError unless `generate` can verify drafts. `method` names their source."""
    if len(request.tokens) * request.strategy.rows_per_prompt > 1:
        raise UnsupportedError(f"{method} takes one row: batch 1, no beams, one returned sequence")
    if not model.accepts_cache:
        raise UnsupportedError(f"{method} removes rejected drafts from a cache, and {model.name} takes none")


def call_generate(model: HuggingFaceModel, request: GenerationRequest, **options: Any) -> Tensor:
    """Call `generate` with the inputs and the strategy of `request`, and the keyword arguments `options`."""
    input_ids, attention_mask = request.inputs
    output: Tensor = model.module.generate(
        input_ids,
        attention_mask=attention_mask,
        max_new_tokens=request.new_tokens,
        eos_token_id=list(request.end_tokens) or None,
        logits_processor=make_processor_list(request),
        **request.strategy.to_keywords(),
        **options,
    )
    return output


def make_processor_list(request: GenerationRequest) -> LogitsProcessorList:
    """Wrap `request.logits_processor` as `generate` expects it. The list is empty in timed calls."""
    return LogitsProcessorList([] if request.logits_processor is None else [request.logits_processor])


def make_step_criteria(on_step: StepCallback) -> StoppingCriteriaList:
    """Return stopping criteria that call `on_step` after each step and never stop the generation."""
    return StoppingCriteriaList([_StepCallbackCriteria(on_step)])


class _StepCallbackCriteria(StoppingCriteria):
    """A stopping criterion is the only hook that `generate` calls once per step under every strategy."""

    def __init__(self, on_step: StepCallback) -> None:
        self._on_step = on_step

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self._on_step()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)
