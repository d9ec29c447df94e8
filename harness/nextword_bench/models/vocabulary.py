"""The vocabulary of a trained model, in one of three kinds.

- words: a token is a normalized word or a punctuation mark. Its most frequent surface form is stored.
- whitespace: a token is the exact text between ASCII white space, as in KenLM.
- chars: a token is a character.

Ids 0 to 2 are the special tokens. A literal `<s>` or `</s>` in the text is an ordinary token. So is `<unk>`,
except under `words`, where it maps to UNKNOWN so that its statistics apply to out-of-vocabulary words.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, count, repeat
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nextword_bench.data.corpus import batch_passages
from nextword_bench.data.segmentation import (
    MASKED_WORD,
    is_word,
    normalize_word,
    split_words_and_punctuation,
    starts_sentence,
)

UNKNOWN, BEGIN, END = 0, 1, 2
SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
VOCABULARY_KINDS = ("words", "whitespace", "chars")

# With more distinct words than this, words that occur once map to UNKNOWN. The model then learns the
# out-of-vocabulary rate, and loses only words that it would rarely suggest.
SMALL_VOCABULARY_SIZE = 10_000

TokenStream = NDArray[np.int32]  # concatenated passages, each as BEGIN, its tokens, END

_BLOCK_TOKENS = 1 << 16
_BEGIN_SENTINEL, _END_SENTINEL = b"\xfe", b"\xff"  # bytes that never occur in UTF-8
_CAPITALIZING_PUNCTUATION = (*'.!?…:"“‘•—', "'")  # a capital letter after these is due to its position
_NO_SPACE_BEFORE, _NO_SPACE_AFTER = frozenset(".,;:!?%)]}”…-—/"), frozenset("([{“$-—/")


class Vocabulary:
    """A `Tokenizer` with a fixed list of tokens.

    The special tokens come first, then other non-word tokens, then from `first_word_id` the words sorted by
    their normalized form. The completions of a partial word are therefore a contiguous range of ids.
    """

    end_tokens = (END,)
    pad_token = END

    def __init__(self, kind: str, surface_forms: list[str], first_word_id: int) -> None:
        self.kind = kind
        self.surface_forms = surface_forms
        self.first_word_id = first_word_id
        self.tokens = list(map(normalize_word, surface_forms)) if kind == "words" else surface_forms
        self._ids_by_token = dict(zip(self.tokens[len(SPECIAL_TOKENS) :], count(len(SPECIAL_TOKENS))))

    @classmethod
    def from_surface_forms(cls, kind: str, surface_forms: Sequence[str]) -> Self:
        """Assign ids to `surface_forms`, which must be distinct and exclude the special tokens."""
        words: list[str] = []
        non_words: list[str] = []
        for surface_form in sorted(surface_forms):
            if kind != "chars" and is_word(surface_form):
                words.append(surface_form)
            else:
                non_words.append(surface_form)
        first_word_id = len(SPECIAL_TOKENS) + len(non_words)
        return cls(kind, [*SPECIAL_TOKENS, *non_words, *sorted(words, key=normalize_word)], first_word_id)

    def __len__(self) -> int:
        return len(self.surface_forms)

    @property
    def has_word_tokens(self) -> bool:
        """Whether each word is a single token."""
        return self.kind != "chars"

    @cached_property
    def size_bytes(self) -> int:
        return len("\n".join(self.surface_forms).encode())

    @cached_property
    def _is_single_case(self) -> bool:
        """Whether the words are all upper case or all lower case, as in a speech recognition model."""
        text = "".join(self.tokens[self.first_word_id :])
        return self.kind == "whitespace" and (text.isupper() or text.islower())

    def lookup_ids(self, token_texts: Sequence[str]) -> list[int]:
        """Return the id of each element of `token_texts`, or UNKNOWN if it is out of vocabulary."""
        keys = map(normalize_word, token_texts) if self.kind == "words" else token_texts
        return list(map(self._ids_by_token.get, keys, repeat(UNKNOWN)))

    def lookup_ignoring_case(self, token_text: str) -> int:
        """Return the id of `token_text`, preferring an exact match, then lower case, then any other case."""
        normalized = normalize_word(token_text)
        exact_id, lower_case_id = self.lookup_ids([token_text, normalized])
        if exact_id != UNKNOWN:
            return exact_id
        if lower_case_id != UNKNOWN:
            return lower_case_id
        index = bisect_left(self.tokens, normalized, self.first_word_id, key=normalize_word)
        return index if index < len(self) and normalize_word(self.tokens[index]) == normalized else UNKNOWN

    def split_line(self, line: str) -> list[str]:
        """Return the text of each token in `line`."""
        if self.kind == "whitespace":
            return [chunk.decode() for chunk in encode_utf8(line).split()]
        return split_words_and_punctuation(line) if self.kind == "words" else list(line)

    def encode(self, text: str) -> list[int]:
        """Return BEGIN followed by the ids of `text`.

        A line break is encoded as END, which resets a model's context as BEGIN does.
        """
        tokens = [BEGIN]
        for line in text.split("\n"):
            token_texts = self.split_line(line)
            if self._is_single_case:
                tokens += map(self.lookup_ignoring_case, token_texts)
            else:
                tokens += self.lookup_ids(token_texts)
            tokens.append(END)
        return tokens[:-1]

    def encode_lines(self, lines: Sequence[str]) -> TokenStream:
        """Return the concatenated ids of `lines`, each between BEGIN and END."""
        if len(lines) == 1:  # deduplication is faster only when tokens repeat
            return np.array([BEGIN, *self.lookup_ids(self.split_line(lines[0])), END], np.int32)
        token_texts, indices = _index_token_texts(self.kind, lines)
        return np.array([UNKNOWN, BEGIN, END, *self.lookup_ids(token_texts)], np.int32)[indices]

    def decode(self, tokens: Sequence[int], prefix: Sequence[int] = ()) -> str:
        context = "".join(self._format_token("", token) for token in prefix[-4:])
        text = ""
        for token in tokens:
            token_text = self._format_token(context, token)
            text += token_text
            context = (context + token_text)[-16:]
        return text

    def _format_token(self, context: str, token: int) -> str:
        """Return the text of `token`, with the space and capitalization that it needs after `context`."""
        if token in (BEGIN, END):
            return "\n" if token == END else ""
        surface_form = self.surface_forms[token]
        if self.kind == "chars":
            return "\N{REPLACEMENT CHARACTER}" if token == UNKNOWN else surface_form
        omit_space = context[-1:] in ("", "\n")
        if self.kind == "words":
            omit_space = omit_space or surface_form in _NO_SPACE_BEFORE or context[-1] in _NO_SPACE_AFTER
            if starts_sentence(context):
                surface_form = capitalize_word(surface_form)
        return surface_form if omit_space else " " + surface_form


def capitalize_word(word: str) -> str:
    """Capitalize `word`, unless it already has a capital letter ("iPhone") or its normalized form changes."""
    capitalized = word[0].title() + word[1:]
    return capitalized if word.islower() and normalize_word(capitalized) == normalize_word(word) else word


def build_vocabulary(
    kind: str, passages: Sequence[str], min_count: int | None = None, max_size: int | None = None
) -> tuple[Vocabulary, TokenStream]:
    """Return the vocabulary of `passages`, and the passages encoded with it.

    Tokens that occur fewer than `min_count` times, or are not among the `max_size` most frequent, map to
    UNKNOWN. By default every token is included, except under `words` (see SMALL_VOCABULARY_SIZE).
    """
    token_texts, indices = _index_token_texts(kind, passages)
    counts = np.bincount(indices)[len(SPECIAL_TOKENS) :]
    if kind == "words":
        surface_forms, counts = _merge_surface_forms(token_texts, counts, indices)
    else:
        surface_forms = token_texts
    if min_count is None:
        min_count = 2 if kind == "words" and len(surface_forms) > SMALL_VOCABULARY_SIZE else 1
    most_frequent = np.argsort(-counts, kind="stable")[:max_size]
    included = most_frequent[counts[most_frequent] >= min_count]
    vocabulary = Vocabulary.from_surface_forms(kind, [surface_forms[index] for index in included])
    return vocabulary, np.array([UNKNOWN, BEGIN, END, *vocabulary.lookup_ids(token_texts)], np.int32)[indices]


def _merge_surface_forms(
    token_texts: list[str], counts: NDArray[np.intp], indices: TokenStream
) -> tuple[list[str], NDArray[np.intp]]:
    """Return each normalized token's most frequent mid-sentence surface form, and its total count."""
    capitalizes_next = np.array(
        [False, True, False, *(token_text in _CAPITALIZING_PUNCTUATION for token_text in token_texts)]
    )
    initial_counts = np.bincount(indices[1:][capitalizes_next[indices[:-1]]], minlength=len(capitalizes_next))
    mid_sentence_counts = counts - initial_counts[len(SPECIAL_TOKENS) :]
    forms_by_token: dict[str, str] = {}
    counts_by_token: defaultdict[str, int] = defaultdict(int)
    for index in np.lexsort((-counts, -mid_sentence_counts)).tolist():
        token = normalize_word(token_texts[index])
        forms_by_token.setdefault(token, token_texts[index])
        counts_by_token[token] += int(counts[index])
    forms_by_token.pop(MASKED_WORD, None)
    total_counts = np.array([counts_by_token[token] for token in forms_by_token], np.intp)
    return list(forms_by_token.values()), total_counts


def _index_token_texts(kind: str, lines: Sequence[str]) -> tuple[list[str], TokenStream]:
    """Return the distinct unnormalized token texts in `lines`, and the lines as a stream of their indices.

    The indices are offset by the number of special tokens.
    """
    if kind == "chars":
        characters, indices = _factorize_items(
            chain((_BEGIN_SENTINEL,), line, (_END_SENTINEL,)) for line in lines
        )
        return list(map(str, characters)), indices
    separator = b" %b %b " % (_END_SENTINEL, _BEGIN_SENTINEL)
    chunks, indices = _factorize_items(
        [_BEGIN_SENTINEL, *separator.join(map(encode_utf8, batch)).split(), _END_SENTINEL]
        for batch in batch_passages(lines)
    )
    chunk_texts = [chunk.decode() for chunk in chunks]
    if kind == "whitespace":
        return chunk_texts, indices
    # No word contains a space, so the slow word splitter runs only once per distinct chunk.
    split_chunks = list(map(split_words_and_punctuation, chunk_texts))
    token_texts, token_indices = _factorize_items([chain.from_iterable(split_chunks)])
    replacements = np.concatenate([np.arange(len(SPECIAL_TOKENS), dtype=np.int32), token_indices])
    lengths = np.array([1] * len(SPECIAL_TOKENS) + list(map(len, split_chunks)), np.int32)
    return token_texts, _expand_indices(indices, replacements, lengths)


def _factorize_items[Item](sequences: Iterable[Iterable[Item]]) -> tuple[list[Item], TokenStream]:
    """Return the distinct items in order of first occurrence, and the index of every item.

    The loop runs in C: no Python statement is executed per item.
    """
    indices_by_item: defaultdict[Any, int] = defaultdict(count(len(SPECIAL_TOKENS)).__next__)
    indices_by_item.update({_BEGIN_SENTINEL: BEGIN, _END_SENTINEL: END})
    indices = np.fromiter(map(indices_by_item.__getitem__, chain.from_iterable(sequences)), np.int32)
    return list(indices_by_item)[2:], indices


def _expand_indices(indices: TokenStream, replacements: TokenStream, lengths: TokenStream) -> TokenStream:
    """Replace each value i in `indices` by the i-th slice of `replacements`, of length `lengths[i]`."""
    ends = np.cumsum(lengths)
    expanded_blocks = []
    for block in np.array_split(indices, 1 + len(indices) // _BLOCK_TOKENS):
        block_lengths = lengths[block]
        offsets = np.repeat(ends[block] - np.cumsum(block_lengths), block_lengths)
        expanded_blocks.append(replacements[offsets + np.arange(len(offsets))])
    return np.concatenate(expanded_blocks)


def encode_utf8(line: str) -> bytes:
    """Encode `line` so that `bytes.split` splits it as KenLM does.

    That is at ASCII white space and NUL, but not at a no-break space.
    """
    return line.encode(errors="replace").replace(b"\0", b" ")
