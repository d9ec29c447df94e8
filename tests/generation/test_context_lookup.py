"""Tests of the guesses that speculative decoding takes from the context."""

import pytest

from nextword_bench.generation.context_lookup import find_context_match, pack_tokens


@pytest.mark.parametrize(
    ("tokens", "length", "continuation"),
    [
        ([7], 0, []),
        ([1, 2, 3], 0, []),
        ([1, 2, 3, 4, 5, 1], 1, [2, 3, 4]),
        ([1, 2, 3, 4, 5, 2, 6, 1, 2], 2, [3, 4, 5]),  # the longest match, and not the latest
        ([1, 2, 1, 3, 4, 1], 1, [3, 4, 1]),  # the latest of equal matches
        ([9, 1, 2, 1], 1, [2, 1, 2]),
        ([0xD800, 200_000, 0xD800], 1, [200_000, 0xD800, 200_000]),
        ([5] * 20, 8, [5, 5, 5]),
    ],
)
def test_match_continues_the_longest_repeated_suffix(tokens, length, continuation):
    assert find_context_match(pack_tokens(tokens), 3) == (length, continuation)
