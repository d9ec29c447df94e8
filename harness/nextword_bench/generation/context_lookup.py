"""Guesses at the next tokens of a sequence, from what followed an earlier occurrence of its last ones."""

from collections.abc import Iterable
from typing import NamedTuple

MAX_MATCH_LENGTH = 8


class ContextMatch(NamedTuple):
    length: int  # of the repeated suffix, at most MAX_MATCH_LENGTH
    continuation: list[int]


def pack_tokens(tokens: Iterable[int]) -> str:
    """Return a string with one character per token, since a string has a native substring search."""
    return "".join(map(chr, tokens))


def find_context_match(text: str, max_continuation_length: int) -> ContextMatch:
    """Find the longest suffix of `text` that also occurs earlier, and continue its latest occurrence.

    `text` is the result of `pack_tokens`.
    """
    length, stop = 0, len(text)
    while length < MAX_MATCH_LENGTH and (start := text.rfind(text[-length - 1 :], 0, -1)) >= 0:
        length += 1
        stop = start + length
    period = text[stop:]  # a continuation that reaches the end of `text` repeats itself
    count = max_continuation_length if period else 0
    return ContextMatch(length, [ord(period[index % len(period)]) for index in range(count)])
