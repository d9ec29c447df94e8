"""`nb.load` and the `Predictor` that it returns: text generation, word suggestion and perplexity."""

import math
import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any

lazy import pandas as pd

from nextword_bench.config.input_limits import check_call_size
from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.specs import DEFAULT_DECODER, check_decoder_name, get_decoder_spec
from nextword_bench.errors import UnsupportedError, UsageError
from nextword_bench.models.loader import load_model
from nextword_bench.suggestion.factory import make_suggester
from nextword_bench.system.paths import expand_user
lazy from nextword_bench.data.corpus import split_passages
lazy from nextword_bench.decoders.factory import make_decoder
lazy from nextword_bench.generation.completion import Completion, generate_completions
lazy from nextword_bench.generation.explain import explain_beams, explain_choices
lazy from nextword_bench.generation.request import Decoder, GenerationRequest
lazy from nextword_bench.models.seq2seq import Seq2SeqModel
lazy from nextword_bench.models.uncached import UncachedModel
lazy from nextword_bench.suggestion.protocol import Suggester, Suggestion


def load(
    model: str | os.PathLike[str],
    decoder: str = DEFAULT_DECODER,
    device: str = "cpu",
    dtype: str = "float32",
    *,
    tokenizer: str | os.PathLike[str] | None = None,
) -> Predictor:
    """Load `model` together with the `decoder` that runs it.

    `model` is a name, a directory, or `FILE.py:NAME`, which also needs a `tokenizer`.
    """
    tokenizer_name = None if tokenizer is None else _to_name(tokenizer)
    return Predictor(_to_name(model), decoder, device, dtype, tokenizer_name)


class Predictor:
    """A loaded model with its decoder."""

    def __init__(
        self, model: str, decoder: str, device: str, dtype: str, tokenizer: str | None = None
    ) -> None:
        check_decoder_name(decoder)
        self._model_name = model
        self._decoder_name = decoder
        self._model = load_model(model, device, dtype, tokenizer)
        if not get_decoder_spec(decoder).accepts_any_model:
            _ = self._decoder  # raises now, and not at the first call, if it cannot run this model

    def __repr__(self) -> str:
        return f"<{self._model_name} under {self._decoder_name} on {self._model.device}>"

    @property
    def translates(self) -> bool:
        """Whether the model is an encoder-decoder, whose output does not continue the prompt."""
        return isinstance(self._model, Seq2SeqModel)

    def generate(
        self,
        prompts: str | Iterable[str],
        max_new_tokens: int = 32,
        *,
        seed: int | None = None,
        ignore_eos: bool = False,
        **strategy: Any,
    ) -> list[Completion]:
        """Continue `prompts` in one batch. `strategy` takes `generate`'s keywords, such as `top_p`.

        Return one completion per prompt, or `num_return_sequences` adjacent completions.
        """
        encoded_prompts = [self._model.tokenizer.encode(text) for text in _to_list(prompts)]
        if not encoded_prompts:
            return []
        request = self._make_request(encoded_prompts, max_new_tokens, ignore_eos, strategy)
        return generate_completions(self._model, self._decoder, request, encoded_prompts, seed)

    def explain(
        self,
        prompt: str | Iterable[str],
        max_new_tokens: int = 32,
        *,
        seed: int | None = None,
        ignore_eos: bool = False,
        candidates: int | None = None,
        **strategy: Any,
    ) -> pd.DataFrame:
        """Run `generate` on one `prompt`, and return a row for each step and candidate or beam.

        `candidates` limits the tokens that a step lists besides the chosen one. By default a step lists all
        tokens that pass the filters, or the best 10 if there are more than 50. `attrs["texts"]` holds the
        continuations.
        """
        prompts = _to_list(prompt)
        if len(prompts) != 1:
            raise UsageError(f"cannot explain {len(prompts)} prompts at once; give one")
        if candidates is not None and candidates < 1:
            raise UsageError(f"cannot list {candidates} candidates; ask for at least 1")
        encoded_prompts = [self._model.tokenizer.encode(prompts[0])]
        request = self._make_request(encoded_prompts, max_new_tokens, ignore_eos, strategy)
        has_beams = request.strategy.num_beams > 1

        spec = get_decoder_spec(self._decoder_name)
        if not spec.is_plain_loop:
            if has_beams:
                raise UnsupportedError(
                    f"{self._decoder_name} does not show its beams; explain them under cached or naive"
                )
            return explain_choices(self._model, self._decoder, request, seed, candidates)

        model = self._model if spec.uses_cache else UncachedModel(self._model)
        if not has_beams:
            return explain_choices(model, None, request, seed, candidates)
        if candidates is not None:
            raise UsageError("beam search lists its beams, not candidates; omit the number of candidates")
        return explain_beams(model, request, seed)

    def suggest(self, text: str, k: int = 3) -> list[Suggestion]:
        """Return the `k` most likely next words, best first. If `text` ends inside a word, complete it."""
        if k < 1:
            raise UsageError(f"cannot suggest {k} words; ask for at least 1")
        return self._suggester.suggest(text, k)

    def perplexity(self, lines: str | Iterable[str]) -> float:
        """Return the perplexity per model token. Each non-blank line is scored alone, with its end token."""
        passages = [passage for text in _to_list(lines) for passage in split_passages(text)]
        if not passages:
            raise UsageError("there is no text to score; give lines that are not blank")
        likelihoods = self._suggester.compute_likelihoods(passages)
        return math.exp(-likelihoods.logprob.sum() / likelihoods.token_counts.sum())

    def _make_request(
        self, prompts: list[list[int]], new_tokens: int, ignore_eos: bool, keywords: dict[str, Any]
    ) -> GenerationRequest:
        strategy = Strategy.from_keywords(keywords)
        if new_tokens < 1:
            raise UsageError(f"cannot generate {new_tokens} tokens; ask for at least 1")
        check_call_size(len(prompts), strategy.rows_per_prompt, max(map(len, prompts)), new_tokens)
        request = GenerationRequest.from_prompts(
            self._model, prompts, new_tokens, strategy, stop_at_eos=not ignore_eos
        )
        request.check_length(self._model_name, self._model.info.max_positions)
        return request

    @cached_property
    def _suggester(self) -> Suggester:
        is_plain_loop = get_decoder_spec(self._decoder_name).is_plain_loop
        return make_suggester(self._decoder_name, self._model, None if is_plain_loop else self._decoder)

    @cached_property
    def _decoder(self) -> Decoder:
        """The decoder is created on first use, because it needs torch and n-gram suggestions do not."""
        return make_decoder(self._decoder_name, self._model)


def _to_name(source: str | os.PathLike[str]) -> str:
    """A path is made absolute, so that Path("lstm") means a directory and not the built-in model."""
    return source if isinstance(source, str) else str(expand_user(source).absolute())


def _to_list(texts: str | Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)
