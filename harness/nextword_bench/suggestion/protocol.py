"""The interface of a word suggester. Importing this module does not import torch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from nextword_bench.models.tokenization import Likelihoods

SUGGESTION_COUNT = 3  # the number of words that a keyboard shows at once


class Suggestion(NamedTuple):
    """A suggested word and the probability that it comes next, before any of its characters is typed."""

    word: str
    probability: float


class SuggestionHit(NamedTuple):
    """The point at which one word of a text first appeared among the suggestions.

    Attributes:
        rank: Its zero-based rank before its first character was typed, or None if it was not shown then.
        typed_character_count: The characters typed when it first appeared, or None if it never did.
    """

    rank: int | None
    typed_character_count: int | None


class Suggester(Protocol):
    def suggest(self, text: str, k: int) -> list[Suggestion]:
        """Return the `k` most likely next words, best first. If `text` ends inside a word, complete it."""

    def clear_cache(self) -> None:
        """Discard the state of earlier calls, so that the next call encodes its whole line."""

    def compute_hits(self, lines: Sequence[str]) -> list[list[SuggestionHit]]:
        """Return a hit for each word of `lines`, as if `suggest` were called at every keystroke."""

    def compute_likelihoods(self, lines: Sequence[str]) -> Likelihoods:
        """Return the log-probability and the token counts of each of `lines`."""
