"""Handles the page's requests for one model, in that model's process."""

import math
import os
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from nextword_bench.data.segmentation import split_partial_word
from nextword_bench.decoders.specs import DEFAULT_DECODER, PLAYGROUND_DECODER
from nextword_bench.errors import UnsupportedError
from nextword_bench.models.loader import load_model
from nextword_bench.models.names import is_custom_model, is_local_model, is_trained_model
from nextword_bench.models.protocol import Model, ModelInfo
from nextword_bench.playground.spacing import get_number_pattern, get_separator
from nextword_bench.suggestion.factory import load_packed_model, make_suggester
from nextword_bench.suggestion.protocol import Suggester
from nextword_bench.system.resources import limit_default_threads

# These import torch, which reads OMP_NUM_THREADS on import.
lazy from nextword_bench.playground.incremental_scorer import IncrementalScorer
lazy from nextword_bench.suggestion.packed import make_packed_suggester
lazy from nextword_bench.suggestion.subword import SubwordSuggester

type Message = dict[str, Any]  # JSON for the page

SUGGESTION_COUNT = 10  # per model, and therefore the maximum of top-k
# Near a word's end few completions are left, and searching sub-words for a tenth one would take seconds.
_COMPLETION_MARGIN = math.log(1000)


class ModelService:
    """Loads the model `name`, and answers requests with messages for the page.

    `tokenizer` applies only if `name` is a custom model.
    """

    def __init__(self, name: str, device: str, tokenizer: str | None = None) -> None:
        if is_trained_model(name):
            # Such models are small. A second thread would only wait for a core that a large model is using.
            os.environ.setdefault("OMP_NUM_THREADS", "1")
            device = "cpu"
        else:
            # Its threads occupy every core, and must not delay the small models.
            _lower_priority()
        limit_default_threads()
        model = load_model(name, device, "float32", tokenizer if is_custom_model(name) else None)
        suggester, model = _select_runtime(name, model)
        self._suggest = self._complete = suggester.suggest
        if isinstance(suggester, SubwordSuggester):
            self._complete = partial(suggester.suggest, margin=_COMPLETION_MARGIN)
        self._scorer = IncrementalScorer(model)
        self._description = _describe_model(name, model.info)
        for text in ("", "Thank ", "Thank you for y"):  # warm-up, so that no latency includes compilation
            self.suggest_words(text)
            self.score_text(text)
        suggester.clear_cache()

    def suggest_words(self, text: str) -> Message:
        """Return suggestions for `text`. The page replaces `prefix` with a `separator` and its `word`."""
        separator = get_separator(text)
        _, prefix = split_partial_word(text + separator)
        suggest = self._complete if prefix else self._suggest
        start_time = time.perf_counter()
        suggestions = [(item, separator) for item in suggest(text + separator, SUGGESTION_COUNT)]
        if number_pattern := get_number_pattern(text):
            # Digits continue the number, so their probabilities are those without the space.
            suggestions = [pair for pair in suggestions if not number_pattern.fullmatch(pair[0].word)]
            suggestions += [
                (item, "") for item in suggest(text, SUGGESTION_COUNT) if number_pattern.fullmatch(item.word)
            ]
            suggestions.sort(key=lambda pair: -pair[0].probability)
        return {
            "latency_ms": 1000 * (time.perf_counter() - start_time),
            "words": [
                item._asdict() | {"separator": space} for item, space in suggestions[:SUGGESTION_COUNT]
            ],
            "prefix": prefix,
            "description": self._description,
        }

    def score_text(self, text: str) -> Message:
        """Return the score of the complete words: a partial word would count as unknown or unlikely."""
        context, _ = split_partial_word(text + get_separator(text))
        return {"score": self._scorer(context)._asdict()}


def _select_runtime(name: str, model: Model) -> tuple[Suggester, Model]:
    """Return the suggester and the model that scores text: on the CPU kernels, if they support `model`."""
    if not is_local_model(name):  # asking the decoder would import transformers
        with suppress(UnsupportedError):
            packed_model = load_packed_model(PLAYGROUND_DECODER, model)
            return make_packed_suggester(packed_model), packed_model
    return make_suggester(DEFAULT_DECODER, model), model


def _describe_model(name: str, info: ModelInfo) -> str:
    if is_trained_model(name):
        kind = f"{info.order}-gram" if info.order else "LSTM"
    else:
        kind = "Custom model" if is_custom_model(name) else "Hugging Face"
    return f"{kind}, vocabulary {info.vocabulary_size:,}"


def _lower_priority() -> None:
    if sys.platform == "win32":
        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(10)
