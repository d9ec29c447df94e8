"""The interface between the measuring code and the measured code.

A guard runs the working tree's measuring code against this module as it exists in another commit. Only
built-in values, torch objects and the types defined here cross the interface, so the modules behind it can
change freely. Errors cross it as the classes of `errors.py`, which are matched by name.

Increment `INTERFACE_VERSION` when a public signature here changes. A commit with another version cannot be
measured, and a guard reports it as `base_failed`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, NewType, Protocol, cast

from torch import Tensor, nn

from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.counting import CountingModel
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.decoders.loop_decoder import get_decoder_note, get_speculation_stats, wrap_decoder_model
from nextword_bench.generation.request import Decoder, GenerationRequest
from nextword_bench.models import loader
from nextword_bench.models.protocol import Model
from nextword_bench.suggestion.factory import make_suggester
from nextword_bench.suggestion.protocol import Suggester
lazy from nextword_bench.models.huggingface.causal import HuggingFaceModel

INTERFACE_VERSION = 2

RequestHandle = NewType("RequestHandle", object)  # opaque to the measuring code
type DecodeFunction = Callable[[RequestHandle, Callable[..., None]], Tensor]  # also takes the step callback
type ForwardCallback = Callable[[Tensor], None]  # receives the input tokens of each forward pass


class Entry(Protocol):
    """The type of this module, as imported from a checkout."""

    INTERFACE_VERSION: int

    def load_model(
        self, name: str, device: str, dtype: str, tokenizer: str | None = None
    ) -> MeasuredModel: ...


def load_model(name: str, device: str, dtype: str, tokenizer: str | None = None) -> MeasuredModel:
    return MeasuredModel(loader.load_model(name, device, dtype, tokenizer))


class MeasuredRequest(NamedTuple):
    """A request for a decoder, with the tensors against which its output is validated."""

    handle: RequestHandle
    tokens: Tensor  # [rows, width], padded on the left; the start token alone for an encoder-decoder
    mask: Tensor
    end_tokens: tuple[int, ...]
    source: tuple[Tensor, Tensor, int | None] | None  # an encoder's tokens and mask, and the forced token


class LineScore(NamedTuple):
    """A suggester's results on one line of text."""

    # For each word: its rank among the suggestions, and the characters typed before it was suggested.
    hits: list[tuple[int | None, int | None]]
    logprob: float
    token_count: int
    unknown_count: int
    is_lossless: bool  # whether the tokens reproduce the line exactly


class MeasuredModel:
    """A loaded model, and the factory of its requests, decoders and suggesters."""

    def __init__(self, model: Model) -> None:
        self._model = model
        info = model.info
        self.revision: str = info.revision
        self.vocabulary_size: int = info.vocabulary_size
        # A measurement replaces this value if a decoder has converted the weights.
        self.size_bytes: int = info.size_bytes

    @property
    def pad_token(self) -> int:
        return self._model.tokenizer.pad_token

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return self._model.tokenizer.end_tokens

    @property
    def module(self) -> nn.Module:
        """The torch module. Only a Hugging Face model and a custom model have one."""
        module: nn.Module = cast("HuggingFaceModel", self._model).module
        return module

    @module.setter
    def module(self, module: nn.Module | None) -> None:
        cast("HuggingFaceModel", self._model).module = module

    def get_training_metrics(self) -> dict[str, float]:
        """Return the metrics that were recorded when the model was trained, by name."""
        info = self._model.info
        metrics = {"train_s": info.train_s, "train_words": info.train_words, "order": info.order}
        return {name: value for name, value in metrics.items() if value is not None}

    def compute_cache_bytes(self, token_count: float) -> float | None:
        """Return the size of one row's KV cache, or None unless each step reads all weights and the cache."""
        info = self._model.info
        return info.compute_cache_bytes(token_count) if info.cache_layers else None

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        return self._model.tokenizer.decode(tokens)

    def make_request(
        self,
        prompts: Sequence[Sequence[int]],
        new_tokens: int,
        strategy: str,
        stop_at_eos: bool,
        end_tokens: tuple[int, ...] | None = None,
        logits_processor: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> MeasuredRequest:
        """Build a request. If `end_tokens` is given, it replaces the model's end tokens."""
        request = GenerationRequest.from_prompts(
            self._model, prompts, new_tokens, Strategy.parse(strategy), stop_at_eos
        )
        if end_tokens is None:
            end_tokens = request.end_tokens
        request = replace(request, end_tokens=end_tokens, logits_processor=logits_processor)
        source = request.source
        return MeasuredRequest(
            RequestHandle(request),
            request.tokens,
            request.mask,
            end_tokens,
            None if source is None else (source.tokens, source.mask, source.first_token),
        )

    def load_draft_model(self, name: str, device: str, dtype: str) -> MeasuredModel:
        """Load the model `name` with the same checkout's code as this one."""
        return load_model(name, device, dtype)

    def make_decoder(
        self,
        name: str,
        on_forward: ForwardCallback | None = None,
        arguments: Mapping[str, object] | None = None,
    ) -> MeasuredDecoder:
        """Create the decoder `name`. `on_forward` is supported only for a model from `train`.

        `arguments` has the keywords of `--param`, `draft_model` and `record_metric`, as far as they apply.
        """
        model = self._model if on_forward is None else CountingModel(self._model, on_forward)
        return MeasuredDecoder(make_decoder(name, model, arguments))

    def make_suggester(self, name: str) -> MeasuredSuggester:
        return MeasuredSuggester(make_suggester(name, self._model))


class MeasuredDecoder:
    """A decoder. `decode` is the decoder itself, so that the interface adds nothing to a timed call."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.decode: DecodeFunction = cast("DecodeFunction", decoder)

    def get_note(self) -> str:
        """Return how a built-in decoder ran, such as why it replayed no CUDA graph, or an empty string."""
        return get_decoder_note(self._decoder)

    def get_draft_counts(self) -> tuple[int, int]:
        """Return the numbers of proposed and of accepted draft tokens, over all calls so far."""
        stats = get_speculation_stats(self._decoder)
        return stats.proposed_count, stats.accepted_count

    def observe_runtime(self, on_forward: ForwardCallback) -> MeasuredDecoder | None:
        """Return a copy that calls `on_forward`, or None if the decoder runs the hooks of `module`."""
        decoder = wrap_decoder_model(self._decoder, lambda model: CountingModel(model, on_forward))
        return None if decoder is None else MeasuredDecoder(decoder)


class MeasuredSuggester:
    """A suggester. `suggest` is its own method, so that the interface adds nothing to a timed call."""

    def __init__(self, suggester: Suggester) -> None:
        self._suggester = suggester
        # It takes a text and a count, and returns words with their probabilities.
        self.suggest: Callable[[str, int], Sequence[tuple[str, float]]] = suggester.suggest

    def clear_cache(self) -> None:
        self._suggester.clear_cache()

    def score_lines(self, lines: Sequence[str]) -> list[LineScore]:
        likelihoods = self._suggester.compute_likelihoods(lines)
        return [
            LineScore(
                [(hit.rank, hit.typed_character_count) for hit in hits],
                float(likelihoods.logprob[index]),
                int(likelihoods.token_counts[index]),
                int(likelihoods.unknown_counts[index]),
                likelihoods.is_lossless,
            )
            for index, hits in enumerate(self._suggester.compute_hits(lines))
        ]
