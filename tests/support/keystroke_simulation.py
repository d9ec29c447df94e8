"""The reference for `Suggester.compute_hits`: a call to `suggest` at every keystroke."""

from nextword_bench.data.segmentation import find_word_spans, normalize_word
from nextword_bench.suggestion.protocol import SUGGESTION_COUNT, SuggestionHit


def simulate_keystrokes(suggester, line):
    """Type each word of `line` until `suggester` suggests it, and return the hits."""
    return [_simulate_word(suggester, line, start, end) for start, end in find_word_spans(line)]


def _simulate_word(suggester, line, start, end):
    word = normalize_word(line[start:end])
    for typed_count in range(end - start):
        suggestions = suggester.suggest(line[: start + typed_count], SUGGESTION_COUNT)
        suggested_words = [normalize_word(suggestion.word) for suggestion in suggestions]
        if word in suggested_words:
            return SuggestionHit(None if typed_count else suggested_words.index(word), typed_count)
    return SuggestionHit(None, None)
