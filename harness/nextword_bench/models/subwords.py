"""A Hugging Face tokenizer adapted for n-gram and LSTM models."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import Self

import numpy as np
lazy from tokenizers import Tokenizer
lazy from transformers import AutoTokenizer

from nextword_bench.data.corpus import batch_passages
from nextword_bench.errors import make_unknown_name_error
from nextword_bench.models.vocabulary import (
    BEGIN,
    END,
    SPECIAL_TOKENS,
    UNKNOWN,
    VOCABULARY_KINDS,
    TokenStream,
)

_ID_OFFSET = len(SPECIAL_TOKENS)
_SPECIAL_TOKEN_TEXT = {UNKNOWN: SPECIAL_TOKENS[UNKNOWN], BEGIN: "", END: "\n"}


class SubwordTokenizer:
    """A `Tokenizer` whose ids are `Vocabulary`'s special tokens, then the Hugging Face tokenizer's ids."""

    kind = "subwords"
    end_tokens = (END,)
    pad_token = END
    has_word_tokens = False

    def __init__(self, definition: str) -> None:
        """Build the tokenizer from `definition`, the contents of a tokenizer.json file."""
        self.definition = definition
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            return cls(tokenizer.backend_tokenizer.to_str())
        except (OSError, ValueError, AttributeError) as error:
            raise make_unknown_name_error(
                "tokenizer", name, VOCABULARY_KINDS, ", or a Hugging Face id that can be loaded"
            ) from error

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def tokens(self) -> list[str]:
        id_count = max(self._tokenizer.get_vocab().values()) + 1
        subwords = (self._tokenizer.id_to_token(index) or f"<unused{index}>" for index in range(id_count))
        return [*SPECIAL_TOKENS, *subwords]

    @cached_property
    def size_bytes(self) -> int:
        return len("\n".join(self.tokens).encode())

    def encode(self, text: str) -> list[int]:
        """Return BEGIN followed by the ids of `text`. A line break is encoded as END."""
        tokens: list[int] = self.encode_lines(text.split("\n")).tolist()
        return [BEGIN, *(token for token in tokens[:-1] if token != BEGIN)]

    def encode_lines(self, lines: Sequence[str]) -> TokenStream:
        """Return the concatenated ids of `lines`, each between BEGIN and END."""
        rows = (
            (BEGIN - _ID_OFFSET, *encoding.ids, END - _ID_OFFSET)
            for batch in batch_passages(lines)
            for encoding in self._tokenizer.encode_batch_fast(list(batch), add_special_tokens=False)
        )
        return np.fromiter(chain.from_iterable(rows), np.int32) + np.int32(_ID_OFFSET)

    def decode(self, tokens: Sequence[int], prefix: Sequence[int] = ()) -> str:
        # A prompt's tokens end on a character boundary, so its text is a prefix of the full text.
        return self._decode_sequence([*prefix, *tokens])[len(self._decode_sequence(prefix)) :]

    def _decode_sequence(self, tokens: Sequence[int]) -> str:
        texts: list[str] = []
        for is_special, group in groupby(tokens, _SPECIAL_TOKEN_TEXT.__contains__):
            if is_special:
                texts += (_SPECIAL_TOKEN_TEXT[token] for token in group)
            else:
                backend_ids = [token - _ID_OFFSET for token in group]
                texts.append(self._tokenizer.decode(backend_ids, skip_special_tokens=False))
        return "".join(texts)
