"""The `hf-assisted` decoder: speculative decoding by transformers' `generate`, with a draft model."""

from typing import Any

from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from nextword_bench.decoders.huggingface import call_generate, check_can_speculate
from nextword_bench.errors import UnsupportedError, UsageError
from nextword_bench.generation.request import GenerationRequest, StepCallback
from nextword_bench.generation.speculative import SpeculationStats
from nextword_bench.models.huggingface.causal import HuggingFaceModel


class AssistedDecoder:
    """A decoder that calls `generate` with `assistant_model=draft_model`.

    With `draft_length`, each round drafts that many tokens. Without it, the defaults of `generate` apply,
    under which a draft ends when the draft model's confidence is low.
    """

    def __init__(
        self, model: HuggingFaceModel, draft_model: Any = None, draft_length: int | None = None
    ) -> None:
        if draft_model is None:
            raise UsageError("hf-assisted needs a draft model; use it in `run`, with --draft-model")
        vocabulary_size = draft_model.config.get_text_config(decoder=True).vocab_size
        if vocabulary_size != model.info.vocabulary_size:
            raise UnsupportedError(
                f"the draft model's vocabulary has {vocabulary_size:,} tokens and that of {model.name} has "
                f"{model.info.vocabulary_size:,}; use a draft model with the same tokenizer"
            )
        if draft_length is not None:
            if type(draft_length) is not int or draft_length < 1:
                raise UsageError(f"draft_length={draft_length!r}: use an integer of at least 1")
            draft_model.generation_config.update(
                num_assistant_tokens=draft_length,
                num_assistant_tokens_schedule="constant",
                assistant_confidence_threshold=0.0,
            )
        self._model = model
        self._draft_model = draft_model
        self.speculation_stats = SpeculationStats()
        draft_model.register_forward_hook(self._count_proposed_token)

    def __call__(self, request: GenerationRequest, on_step: StepCallback) -> Tensor:
        check_can_speculate("assisted generation", self._model, request)
        streamer = _RoundStreamer(on_step, self.speculation_stats)
        return call_generate(self._model, request, assistant_model=self._draft_model, streamer=streamer)

    def _count_proposed_token(self, *hook_arguments: object) -> None:
        self.speculation_stats.proposed_count += 1


class _RoundStreamer(BaseStreamer):
    """Receives the prompt, and then each round's accepted draft tokens followed by one of the target's."""

    def __init__(self, on_step: StepCallback, stats: SpeculationStats) -> None:
        self._on_step = on_step
        self._stats = stats
        self._has_received_prompt = False

    def put(self, value: Tensor) -> None:
        if self._has_received_prompt:
            self._stats.accepted_count += value.numel() - 1
            self._on_step(value.numel())
        self._has_received_prompt = True

    def end(self) -> None:
        pass
