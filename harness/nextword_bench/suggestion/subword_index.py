"""An index of the bytes of each token, and of the tokens that can continue or end a word.

Tokens are represented as bytes, because a byte-level tokenizer can split a character.
"""

import codecs
import sys
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from nextword_bench.data.segmentation import is_word, normalize_word, split_partial_word
from nextword_bench.models.protocol import Tokenizer

type TokenIds = NDArray[np.intp]

_REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_UNASSIGNED_CHARACTERS = regex.compile(r"[\p{Cn}\p{Co}]+")
_SENTENCEPIECE_BYTE_TOKEN = regex.compile(r"<0x([0-9A-F]{2})>")
# In a byte-level vocabulary, a printable byte maps to its own code point, and the others to U+0100 onwards.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(0x100)) - set(_PRINTABLE_BYTES))
_BYTE_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(code_point): byte for code_point, byte in enumerate(_OTHER_BYTES, 0x100)
}


class WordPrefix(NamedTuple):
    """The first bytes of a word."""

    text: str  # the complete characters
    key: str  # the search key of `text`
    pending_bytes: bytes  # those of an incomplete last character
    is_word: bool  # `text` is a valid word by itself


class SubwordIndex:
    """Lookup of tokens by the search key of their text.

    Attributes:
        token_bytes: The bytes of each token. They are empty for logits beyond the tokenizer's vocabulary.
        ends_word: A mask of the tokens that end the preceding word.
        has_space_prefixed_words: Some token consists of a space and a word.
        fragment_tokens: The tokens that contain an incomplete character.
    """

    def __init__(self, token_bytes: Sequence[bytes], vocabulary_size: int) -> None:
        self.token_bytes = [*token_bytes[:vocabulary_size], *[b""] * (vocabulary_size - len(token_bytes))]
        texts = [data.decode(errors="replace") for data in self.token_bytes]
        self.ends_word = np.array(list(map(_is_word_boundary, texts)))
        self.has_space_prefixed_words = any(text[:1] == " " and is_word(text[1:]) for text in texts)
        self.fragment_tokens: TokenIds = np.flatnonzero([_REPLACEMENT_CHARACTER in text for text in texts])
        entries = sorted(
            (make_search_key(text), token)
            for token, text in enumerate(texts)
            if text and _REPLACEMENT_CHARACTER not in text
        )
        self._sorted_keys = [key for key, _ in entries]
        self._sorted_tokens = np.array([token for _, token in entries], np.intp)
        inner_tokens = [token for _, token in entries if not split_partial_word("a" + texts[token])[0]]
        self._continuation_tokens = np.concatenate([np.array(inner_tokens, np.intp), self.fragment_tokens])
        self.find_candidates = lru_cache(1 << 12)(self._find_candidates)

    def _find_candidates(self, remaining_key: str, allows_longer: bool) -> TokenIds:
        """Return the tokens that may match a prefix of `remaining_key` or, if `allows_longer`, extend it."""
        if allows_longer and not remaining_key:
            return self._continuation_tokens
        groups = [self.fragment_tokens]
        for length in range(1, len(remaining_key) + 1):
            first_key = last_key = remaining_key[:length]
            if allows_longer and length == len(remaining_key):
                last_key += chr(sys.maxunicode)
            start, stop = bisect_left(self._sorted_keys, first_key), bisect_right(self._sorted_keys, last_key)
            groups.append(self._sorted_tokens[start:stop])
        return np.concatenate(groups)


def make_search_key(text: str) -> str:
    """Normalize `text` and decompose its accents, so that a word's key concatenates its tokens' keys."""
    return unicodedata.normalize("NFD", normalize_word(text))


@lru_cache(1 << 14)
def parse_word_prefix(data: bytes) -> WordPrefix | None:
    """Decode `data` as the start of a word. Return None if no word starts with these bytes."""
    try:
        text, consumed_count = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return None
    if split_partial_word(text)[0]:
        return None
    return WordPrefix(text, make_search_key(text), data[consumed_count:], is_word(text))


def is_compatible_prefix(prefix: WordPrefix, typed_key: str) -> bool:
    """Return whether `prefix` can be extended to a word whose key starts with `typed_key`."""
    if not (prefix.key.startswith(typed_key) or typed_key.startswith(prefix.key)):
        return False
    if not prefix.pending_bytes:
        return True
    if len(typed_key) > len(prefix.key):
        return typed_key[len(prefix.key)] in _find_key_initials(prefix.pending_bytes)
    return _can_be_word_character(prefix.pending_bytes, bool(prefix.text))


def decode_token_bytes(tokenizer: Tokenizer, token_names: Sequence[str | None]) -> list[bytes]:
    """Return the bytes that each token adds to a text. `token_names` are the raw vocabulary entries."""
    context = tokenizer.encode("a")
    return [
        _recover_bytes(tokenizer.decode([token], context), name) if name else b""
        for token, name in enumerate(token_names)
    ]


def _recover_bytes(text: str, token_name: str) -> bytes:
    """Return the bytes of a token from its decoded `text` or, if that is lossy, from `token_name`."""
    if _REPLACEMENT_CHARACTER in text:
        match = _SENTENCEPIECE_BYTE_TOKEN.fullmatch(token_name)
        if match:
            return bytes.fromhex(match[1])
        if _BYTE_BY_CHARACTER.keys() >= set(token_name):
            return bytes(_BYTE_BY_CHARACTER[character] for character in token_name)
    return text.encode(errors="replace")


def _is_word_boundary(text: str) -> bool:
    """Return whether `text` ends the preceding word. A lone apostrophe or a partial character does not."""
    return not (
        text.startswith(_REPLACEMENT_CHARACTER) or is_word("a" + text[:1]) or is_word(f"a{text}a"[:3])
    )


@cache
def _find_key_initials(pending_bytes: bytes) -> frozenset[str]:
    """Return the first key character of every character that starts with `pending_bytes`."""
    # There may be 100,000 characters, so they are normalized in one call.
    keys = make_search_key(" ".join(_list_characters(pending_bytes))).split()
    return frozenset(key[0] for key in keys)


@cache
def _can_be_word_character(pending_bytes: bytes, is_inside_word: bool) -> bool:
    """Return whether a character that starts with `pending_bytes` can start or continue a word."""
    preceding_text = "a" if is_inside_word else ""
    return any(is_word(f"{preceding_text}{character}a") for character in _list_characters(pending_bytes))


def _list_characters(pending_bytes: bytes) -> list[str]:
    """Return the assigned characters whose UTF-8 encoding starts with `pending_bytes`."""
    encoded_length = 2 + (pending_bytes[0] >= 0xE0) + (pending_bytes[0] >= 0xF0)
    high_bits = pending_bytes[0] & (0x7F >> encoded_length)
    for byte in pending_bytes[1:]:
        high_bits = high_bits << 6 | byte & 0x3F
    missing_bit_count = 6 * (encoded_length - len(pending_bytes))
    min_code_point = (0x80, 0x800, 0x10000)[encoded_length - 2]
    start = max(high_bits << missing_bit_count, min_code_point)
    stop = min((high_bits + 1) << missing_bit_count, sys.maxunicode + 1)
    characters = np.arange(start, stop, dtype="<u4").tobytes().decode("utf-32-le", "ignore")
    return list(_UNASSIGNED_CHARACTERS.sub("", characters))
