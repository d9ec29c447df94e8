"""A compiled `Vocabulary.encode_lines` for `whitespace` tokens, which creates no Python object per word."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nextword_bench.models.vocabulary import (
    BEGIN,
    END,
    SPECIAL_TOKENS,
    UNKNOWN,
    TokenStream,
    Vocabulary,
    encode_utf8,
)
from nextword_bench.system.numba_cache import cached_njit

ByteArray = NDArray[np.uint8]

_TERMINATOR = 0xFF  # a byte that never occurs in UTF-8
_IS_DELIMITER = np.array([bytes([byte]).isspace() or byte == _TERMINATOR for byte in range(256)])
_FNV_OFFSET, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_FIRST_ORDINARY_ID = len(SPECIAL_TOKENS)  # text never encodes to a special token


class TokenHashTable:
    """A hash table from token bytes to ids, with linear probing.

    The load factor is at most 1/4, and UNKNOWN marks an empty slot.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._token_bytes = _join_with_terminators(vocabulary.tokens)
        self._offsets = np.append(0, np.flatnonzero(self._token_bytes == _TERMINATOR) + 1).astype(np.uint32)
        self._slots = np.full(4 << len(vocabulary).bit_length(), UNKNOWN, np.uint32)
        _insert_tokens(self._slots, self._token_bytes, self._offsets)

    def encode_lines(self, lines: Sequence[str]) -> TokenStream:
        text = _join_with_terminators(lines)
        return _encode_text(text, len(lines), self._slots, self._token_bytes, self._offsets)


def _join_with_terminators(strings: Sequence[str]) -> ByteArray:
    return np.frombuffer(bytes([_TERMINATOR]).join([*map(encode_utf8, strings), b""]), np.uint8)


@cached_njit(inline="always")
def _scan_token(text: ByteArray, position: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return the end and the hash of the token that starts at `position`.

    Indices are unsigned so that numba omits its check for negative indices.
    """
    hash_value = _FNV_OFFSET
    while not _IS_DELIMITER[text[position]]:
        hash_value = (hash_value ^ text[position]) * _FNV_PRIME
        position += np.uint64(1)
    return position, hash_value ^ (hash_value >> np.uint64(32))


@cached_njit()
def _insert_tokens(slots: NDArray[np.uint32], token_bytes: ByteArray, offsets: NDArray[np.uint32]) -> None:
    mask = np.uint64(len(slots) - 1)
    for token in range(_FIRST_ORDINARY_ID, len(offsets) - 1):
        slot = _scan_token(token_bytes, np.uint64(offsets[token]))[1]
        while slots[slot & mask] != UNKNOWN:
            slot += np.uint64(1)
        slots[slot & mask] = token


@cached_njit()
def _encode_text(
    text: ByteArray,
    line_count: int,
    slots: NDArray[np.uint32],
    token_bytes: ByteArray,
    offsets: NDArray[np.uint32],
) -> TokenStream:
    stream = np.empty(len(text) // 2 + 2 * line_count + 1, np.int32)
    mask, one = np.uint64(len(slots) - 1), np.uint64(1)
    stream[0], stream_length, start = BEGIN, 1, np.uint64(0)
    while start < len(text):
        end, slot = _scan_token(text, start)
        if end > start:
            while slots[slot & mask] != UNKNOWN:
                text_index, token_index = start, np.uint64(offsets[slots[slot & mask]])
                while text_index < end and text[text_index] == token_bytes[token_index]:
                    text_index += one
                    token_index += one
                if text_index == end and token_bytes[token_index] == _TERMINATOR:
                    break
                slot += one
            stream[stream_length] = slots[slot & mask]
            stream_length += 1
        if text[end] == _TERMINATOR:
            stream[stream_length], stream[stream_length + 1] = END, BEGIN
            stream_length += 2
        start = end + one
    return stream[: stream_length - 1]
