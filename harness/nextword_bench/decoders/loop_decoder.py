"""The decoder that runs one of this package's generation loops, and typed access to its internal state."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

from torch import Tensor

from nextword_bench.generation.request import Decoder, GenerationRequest, StepCallback
from nextword_bench.generation.speculative import SpeculationStats
from nextword_bench.models.protocol import Model


@runtime_checkable
class _SpeculativeDecoder(Protocol):
    speculation_stats: SpeculationStats


@dataclass(frozen=True)
class LoopDecoder:
    """A generation loop bound to a model.

    Attributes:
        model: The model that `loop` runs.
        loop: The generation loop, such as `token_loop.decode`.
        get_note: Returns a note for the report on how the decoder ran, or an empty string.
        has_own_runtime: `model` bypasses the forward hooks of the transformers module.
        speculation_stats: The draft token counts, summed over all calls.
    """

    model: Model
    loop: Callable[[Model, GenerationRequest, StepCallback], Tensor]
    get_note: Callable[[], str] = str
    has_own_runtime: bool = False
    speculation_stats: SpeculationStats = field(default_factory=SpeculationStats)

    def __call__(self, request: GenerationRequest, on_step: StepCallback) -> Tensor:
        return self.loop(self.model, request, on_step)


def get_decoder_note(decoder: Decoder) -> str:
    """Return the note on how `decoder` ran, or an empty string if it has none."""
    return decoder.get_note() if isinstance(decoder, LoopDecoder) else ""


def get_speculation_stats(decoder: Decoder) -> SpeculationStats:
    """Return a copy of the draft token counts of `decoder`. They are zero if it does not speculate."""
    return (
        replace(decoder.speculation_stats) if isinstance(decoder, _SpeculativeDecoder) else SpeculationStats()
    )


def wrap_decoder_model(decoder: Decoder, wrap: Callable[[Model], Model]) -> Decoder | None:
    """Return a copy of `decoder` that runs `wrap(its model)`, or None unless it has its own runtime."""
    if isinstance(decoder, LoopDecoder) and decoder.has_own_runtime:
        return replace(decoder, model=wrap(decoder.model))
    return None
