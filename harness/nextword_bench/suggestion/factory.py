"""Creation of a suggester from a decoder's name and a model.

The imports are lazy, because an n-gram model of whole words must work without torch.
"""

from collections.abc import Sequence

from nextword_bench.decoders.specs import SUGGESTION_DECODERS, get_decoder_spec
from nextword_bench.errors import UnsupportedError
lazy from nextword_bench.decoders.factory import make_decoder
lazy from nextword_bench.decoders.loop_decoder import LoopDecoder
lazy from nextword_bench.generation.request import Decoder
lazy from nextword_bench.models.custom.model import CustomModel
lazy from nextword_bench.models.lstm.model import LstmModel
lazy from nextword_bench.models.ngram.model import NgramModel
lazy from nextword_bench.models.protocol import Model
lazy from nextword_bench.models.seq2seq import Seq2SeqModel
lazy from nextword_bench.models.tokenization import Likelihoods
lazy from nextword_bench.models.vocabulary import Vocabulary
lazy from nextword_bench.runtime.cpu_model import PackedModel
lazy from nextword_bench.suggestion.custom import CustomNodeEvaluator
lazy from nextword_bench.suggestion.lstm import LstmNodeEvaluator, LstmSuggester
lazy from nextword_bench.suggestion.ngram import NgramSuggester
lazy from nextword_bench.suggestion.ngram_subword import NgramSubwordSuggester
lazy from nextword_bench.suggestion.packed import make_packed_suggester
lazy from nextword_bench.suggestion.protocol import Suggester, Suggestion, SuggestionHit
lazy from nextword_bench.suggestion.subword import SubwordSuggester
lazy from nextword_bench.suggestion.word_model import WordModelSuggester


def make_suggester(decoder: str, model: Model, instance: Decoder | None = None) -> Suggester:
    """Create the suggester of `model`. The spec of `decoder` determines its runtime and whether it caches.

    `instance` is that decoder for `model`, if it exists already. Its runtime's weights are then shared.
    """
    spec = get_decoder_spec(decoder)
    if not spec.suggests_words:
        alternatives = ", ".join(SUGGESTION_DECODERS)
        raise UnsupportedError(
            f"{decoder} continues prompts, and suggests no words; use one of {alternatives}"
        )
    if not spec.is_plain_loop:
        return make_packed_suggester(load_packed_model(decoder, model, instance))
    if not isinstance(model, NgramModel) and isinstance(model, CustomModel):
        return _make_custom_suggester(model, spec.uses_cache)
    suggester = _make_cached_suggester(model)
    return suggester if spec.uses_cache else _UncachedSuggester(suggester, suggester)


def load_packed_model(decoder: str, model: Model, instance: Decoder | None = None) -> PackedModel:
    """Return `model` on the CPU kernels of `decoder`, or raise `UnsupportedError` if they cannot run it."""
    if model.device != "cpu":
        raise UnsupportedError(f"{decoder} suggests words only on a CPU; use cached on {model.device}")
    instance = instance or make_decoder(decoder, model)
    assert isinstance(instance, LoopDecoder)
    assert isinstance(instance.model, PackedModel)
    return instance.model


def _make_custom_suggester(model: CustomModel, uses_cache: bool) -> Suggester:
    """Without `uses_cache`, no suggestion depends on the module's state, so they can verify it."""
    if uses_cache:
        return _make_cached_suggester(model)
    suggester = _make_cached_suggester(model.make_variant(has_state=False))
    if not model.adapter.has_exact_state:
        return _UncachedSuggester(suggester, suggester)
    return _UncachedSuggester(suggester, _make_cached_suggester(model.make_variant(has_state=True)))


def _make_cached_suggester(model: Model) -> Suggester:
    tokenizer = model.tokenizer
    word_vocabulary = tokenizer if isinstance(tokenizer, Vocabulary) and tokenizer.has_word_tokens else None
    if isinstance(model, NgramModel):
        if word_vocabulary is not None:
            return NgramSuggester(model.trie, word_vocabulary)
        return NgramSubwordSuggester(model, model.trie, model.tokenizer)
    if isinstance(model, CustomModel):
        if word_vocabulary is not None:
            return WordModelSuggester(model, word_vocabulary, model.info.max_positions)
        return SubwordSuggester(model, CustomNodeEvaluator(model))
    if isinstance(model, LstmModel):
        if word_vocabulary is not None:
            return LstmSuggester(model, model.network, word_vocabulary)
        return SubwordSuggester(model, LstmNodeEvaluator(model.network))
    if isinstance(model, Seq2SeqModel):
        raise UnsupportedError("an encoder-decoder suggests no words; choose a model like gpt2")
    return SubwordSuggester(model)


class _UncachedSuggester:
    """A suggester wrapper that encodes the whole line again for every prediction. `scorer` is not timed."""

    def __init__(self, suggester: Suggester, scorer: Suggester) -> None:
        self._suggester = suggester
        self._scorer = scorer

    def suggest(self, text: str, k: int) -> list[Suggestion]:
        self.clear_cache()
        return self._suggester.suggest(text, k)

    def clear_cache(self) -> None:
        self._suggester.clear_cache()

    def compute_hits(self, lines: Sequence[str]) -> list[list[SuggestionHit]]:
        return self._scorer.compute_hits(lines)

    def compute_likelihoods(self, lines: Sequence[str]) -> Likelihoods:
        return self._scorer.compute_likelihoods(lines)
