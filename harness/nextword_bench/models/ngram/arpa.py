"""Reading and writing ARPA files.

A file is read with `whitespace` tokens, as in KenLM. A file written from a `words` model records its
tokenizer and surface forms in comments before the data, so that reading it restores the same model.
"""

import math
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import batched, chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from nextword_bench.config.input_limits import MAX_ARPA_BYTES
from nextword_bench.data.files import EncodingError, check_size, create_text_file, read_blocks
from nextword_bench.data.segmentation import normalize_word
from nextword_bench.errors import UsageError
from nextword_bench.models.ngram.trie import LOG_MISSING_UNKNOWN, LOG_ZERO, NgramArrays, NgramTrie, build_trie
from nextword_bench.models.tokenization import TrainedTokenizer
from nextword_bench.models.vocabulary import BEGIN, END, SPECIAL_TOKENS, UNKNOWN, Vocabulary
from nextword_bench.system.filesystem import replace_atomically, translate_write_errors

_LN_10 = math.log(10)  # converts ARPA's base-10 logarithms to nats
_WORDS_COMMENT = "# nextword-bench tokenizer: words"
_SURFACE_FORMS_COMMENT = "# nextword-bench spellings:"
_SUBWORDS_COMMENT = "# nextword-bench tokenizer: characters or sub-words"
_SURFACE_FORMS_PER_LINE = 10
# An ordinary token that matches this pattern is escaped with one more leading backslash.
_SPECIAL_TOKEN_PATTERN = re.compile(r"\\*(<unk>|<UNK>|</?s>)")
_WHITESPACE_PATTERN = re.compile(r"[\0\t-\r ]")
_IN_TOKEN_WHITESPACE_PATTERN = re.compile(
    r"[\v\f]"
)  # `lmplz` does not split at these; text from PDFs has them
_COUNT_PATTERN = re.compile(rb"ngram\s+\d+\s*=\s*(\d+)")
# The first line of IRSTLM's intermediate and quantized formats. They parse as ARPA, with other probabilities.
_IRSTLM_HEADER_PATTERN = re.compile(rb"(?:iARPA|qARPA|iqARPA|qiARPA)\b")
_BLOCK_LINES = 1 << 12
_MAX_BACKOFF_SUM = math.log(sys.float_info.max)  # a larger sum would overflow when exponentiated
_FORMAT_ADVICE = "name an ARPA file in text form, or a model directory"


def write_arpa(path: Path, trie: NgramTrie, tokenizer: TrainedTokenizer) -> None:
    """Write a model to `path` atomically. The suffix of `path` selects the compression."""
    escaped_tokens = map(_escape_token, tokenizer.tokens[len(SPECIAL_TOKENS) :])
    with (
        translate_write_errors(path, ", or name another --arpa"),
        replace_atomically(path) as staging_path,
        create_text_file(staging_path) as file,
    ):
        if isinstance(tokenizer, Vocabulary) and tokenizer.kind == "words":
            _write_surface_forms(file, tokenizer)
        elif not tokenizer.has_word_tokens:
            print(_SUBWORDS_COMMENT, file=file)
        _write_ngrams(file, trie, [*SPECIAL_TOKENS, *escaped_tokens])


def _write_surface_forms(file: TextIO, vocabulary: Vocabulary) -> None:
    print(_WORDS_COMMENT, file=file)
    forms_and_tokens = zip(vocabulary.surface_forms, vocabulary.tokens, strict=True)
    unnormalized_forms = (surface_form for surface_form, token in forms_and_tokens if surface_form != token)
    for surface_forms in batched(unnormalized_forms, _SURFACE_FORMS_PER_LINE, strict=False):
        print(_SURFACE_FORMS_COMMENT, *surface_forms, file=file)


def _write_ngrams(file: TextIO, trie: NgramTrie, tokens: list[str]) -> None:
    token_array = np.array(tokens, object)
    counts = trie.ngram_counts
    if trie.order == 1:  # KenLM rejects a file without a 2-gram section
        counts = [*counts, 0]
    file.write("\\data\\\n" + "".join(f"ngram {order}={count}\n" for order, count in enumerate(counts, 1)))
    for order in range(1, trie.order + 1):
        file.write(f"\n\\{order}-grams:\n")
        line_format = "%.8g\t" + " ".join(["%s"] * order) + ("\t%.8g\n" if order < trie.order else "\n")
        order_stop = trie.order_starts[order]
        for start in range(trie.order_starts[order - 1], order_stop, _BLOCK_LINES):
            entries = np.arange(start, min(start + _BLOCK_LINES, order_stop), dtype=np.uint32)
            # BEGIN is never predicted; KenLM writes 0 for it.
            columns = [np.where(entries == BEGIN, 0, trie.logprobs[entries] / np.float64(_LN_10))]
            if order < trie.order:
                columns.append(trie.backoffs[entries] / np.float64(_LN_10))
            for _ in range(order):  # from each entry up to its root
                columns.insert(1, token_array[trie.words[entries]])
                entries = (np.searchsorted(trie.children, entries, "right") - 1).astype(np.uint32)
            rows = zip(*(column.tolist() for column in columns), strict=True)
            file.writelines(map(line_format.__mod__, rows))
    if trie.order == 1:
        file.write("\n\\2-grams:\n")
    file.write("\n\\end\\\n")


def _escape_token(token: str) -> str:
    if _SPECIAL_TOKEN_PATTERN.fullmatch(token):
        return "\\" + token
    return _WHITESPACE_PATTERN.sub(_format_code_point, token)


def _format_code_point(match: re.Match[str]) -> str:
    return f"<U+{ord(match[0]):04X}>"


def read_arpa(path: Path) -> tuple[NgramTrie, Vocabulary]:
    """Read the ARPA file at `path`, which may be compressed. Raise UsageError if it is invalid."""
    check_size(path, MAX_ARPA_BYTES)
    # The text is parsed as bytes, since `bytes.split` does not split at a no-break space.
    blocks = (
        _IN_TOKEN_WHITESPACE_PATTERN.sub(_format_code_point, block).encode() for block in read_blocks(path)
    )
    lines = chain.from_iterable(map(bytes.strip, block.split(b"\n")) for block in blocks)
    try:
        return _parse_arpa(path, filter(None, lines))
    except EncodingError:
        raise UsageError(
            f"{path} is not UTF-8 text; {_FORMAT_ADVICE}, or convert it, as with `iconv -f latin1 -t utf-8`"
        ) from None
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"{path} is not a valid ARPA file: {error}; export or copy it again") from None


def _parse_arpa(path: Path, lines: Iterator[bytes]) -> tuple[NgramTrie, Vocabulary]:
    """Parse the stripped, non-empty `lines` of the file at `path`."""
    comments = _parse_comments(path, lines)
    counts = []
    while count_match := _COUNT_PATTERN.fullmatch(line := next(lines, b"")):
        counts.append(int(count_match[1]))
    if not counts:
        raise UsageError(f"{path} has no `\\data\\` line with counts of n-grams; {_FORMAT_ADVICE}")

    _expect_line(line, "\\1-grams:")
    unigram_lines = list(islice(lines, counts[0]))
    vocabulary, token_ids = _parse_vocabulary([row[1] for row in _split_rows(unigram_lines, 1)], comments)
    logprobs, backoffs = np.full(len(vocabulary), LOG_ZERO, np.float32), np.zeros(len(vocabulary), np.float32)
    logprobs[UNKNOWN] = LOG_MISSING_UNKNOWN  # SRILM omits <unk> by default
    tokens, *weights = _parse_section(iter(unigram_lines), 1, counts[0], token_ids)
    logprobs[tokens[:, 0]], backoffs[tokens[:, 0]] = weights
    logprobs[BEGIN] = LOG_ZERO
    all_ids = np.arange(len(vocabulary), dtype=np.int32)
    orders = [NgramArrays(np.zeros_like(all_ids), all_ids, logprobs, backoffs)]
    for order, count in enumerate(counts[1:], 2):
        _expect_line(next(lines, b""), f"\\{order}-grams:")
        orders.append(_sort_ngrams(orders, *_parse_section(lines, order, count, token_ids)))
    _expect_line(next(lines, b""), "\\end\\")
    if sum(float(ngrams.backoffs.max(initial=0)) for ngrams in orders) > _MAX_BACKOFF_SUM:
        raise ValueError("its back-off weights give probabilities far above 1")
    return build_trie(orders), vocabulary


def _parse_comments(path: Path, lines: Iterator[bytes]) -> list[str]:
    """Consume `lines` through the data marker and return those before it. Reject unsupported formats."""
    comments = []
    for line in lines:
        if line == b"\\data\\":
            break
        if header := _IRSTLM_HEADER_PATTERN.match(line):
            raise UsageError(
                f"{path} is in IRSTLM's {header[0].decode()} format, whose numbers are not ARPA's "
                "probabilities; convert it with `compile-lm --text=yes`"
            )
        comments.append(line.decode())
    if _SUBWORDS_COMMENT in comments:
        raise UsageError(
            f"{path} contains characters or sub-words, which would be misread as whole words; "
            "name the model's directory instead"
        )
    return comments


def _expect_line(line: bytes, expected: str) -> None:
    if line != expected.encode():
        raise ValueError(
            f"expected `{expected}`, found {_quote_text(line) if line else 'the end of the file'}"
        )


def _quote_text(text: bytes) -> str:
    return f"`{' '.join(text.decode().split())[:60]}`"


def _parse_vocabulary(raw_tokens: list[bytes], comments: list[str]) -> tuple[Vocabulary, dict[bytes, int]]:
    """Return the vocabulary, and the id of each of `raw_tokens`, which are the 1-grams as in the file."""
    if len(set(raw_tokens)) < len(raw_tokens):
        raise ValueError("a 1-gram is listed twice")
    special_ids = {b"<unk>" if b"<unk>" in raw_tokens else b"<UNK>": UNKNOWN, b"<s>": BEGIN, b"</s>": END}
    ordinary_tokens = [token for token in raw_tokens if token not in special_ids]
    tokens = [token.decode() for token in ordinary_tokens]
    tokens = [
        token.removeprefix("\\") if _SPECIAL_TOKEN_PATTERN.fullmatch(token) else token for token in tokens
    ]
    forms_by_token = {}
    for comment in comments:
        if comment.startswith(_SURFACE_FORMS_COMMENT):
            for surface_form in comment.split()[len(_SURFACE_FORMS_COMMENT.split()) :]:
                forms_by_token[normalize_word(surface_form)] = surface_form
    kind = "words" if _WORDS_COMMENT in comments else "whitespace"
    vocabulary = Vocabulary.from_surface_forms(kind, [forms_by_token.get(token, token) for token in tokens])
    return vocabulary, special_ids | dict(zip(ordinary_tokens, vocabulary.lookup_ids(tokens), strict=True))


def _split_rows(lines: Sequence[bytes], order: int) -> list[list[bytes]]:
    """Split each line into a log-probability, `order` tokens and an optional back-off weight."""
    rows = list(map(bytes.split, lines))
    for line, row in zip(lines, rows, strict=True):
        if not order < len(row) <= order + 2:
            raise ValueError(f"expected a {order}-gram, found {_quote_text(line)}")
    return rows


def _parse_section(
    lines: Iterator[bytes], order: int, count: int, token_ids: dict[bytes, int]
) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float32]]:
    """Parse `count` n-grams. Return their ids, [count, order], log-probabilities and back-off weights."""
    token_blocks, weight_blocks = [np.empty((0, order), np.int32)], [np.empty((2, 0), np.float32)]
    for start in range(0, count, _BLOCK_LINES):
        expected_count = min(_BLOCK_LINES, count - start)
        rows = _split_rows(list(islice(lines, expected_count)), order)
        if len(rows) < expected_count:
            raise ValueError(f"it ends after {start + len(rows):,} of its {count:,} {order}-grams")
        try:
            id_columns = [[token_ids[row[column]] for row in rows] for column in range(1, order + 1)]
        except KeyError as error:
            raise ValueError(
                f"{_quote_text(error.args[0])} is in a {order}-gram but is not a 1-gram"
            ) from None
        token_blocks.append(np.array(id_columns, np.int32).T)
        logprobs = [_parse_number(row[0]) for row in rows]
        backoffs = [_parse_number(row[-1]) if len(row) > order + 1 else 0.0 for row in rows]
        with np.errstate(over="ignore"):  # an infinite result is rejected below
            nats = np.array([logprobs, backoffs]) * _LN_10
            weight_blocks.append(np.maximum(nats, LOG_ZERO).astype(np.float32))
    weights = np.concatenate(weight_blocks, axis=1)
    if not np.isfinite(weights).all() or (weights[0] > 0).any():
        raise ValueError(f"a weight of a {order}-gram is not a number, or its probability is above 1")
    return np.concatenate(token_blocks), weights[0], weights[1]


def _parse_number(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{_quote_text(text)} is not a number") from None


def _sort_ngrams(
    lower_orders: Sequence[NgramArrays],
    tokens: NDArray[np.int32],
    logprobs: NDArray[np.float32],
    backoffs: NDArray[np.float32],
) -> NgramArrays:
    """Find the prefix of each n-gram of `tokens` in `lower_orders`, and sort by prefix and last word."""
    order = tokens.shape[1]
    prefixes = tokens[:, 0]
    for ngrams, words in zip(lower_orders[1:], tokens.T[1:], strict=False):
        stored_keys, query_keys = _pack_keys(ngrams.prefixes, ngrams.words), _pack_keys(prefixes, words)
        prefixes = np.searchsorted(stored_keys, query_keys).astype(np.int32)
        if (np.append(stored_keys, -1)[prefixes] != query_keys).any():
            raise ValueError(f"the context of a {order}-gram is not among the {order - 1}-grams")
    keys = _pack_keys(prefixes, tokens[:, -1])
    sort_order = np.argsort(keys)
    if (np.diff(keys[sort_order]) == 0).any():
        raise ValueError(f"a {order}-gram is listed twice")
    return NgramArrays(
        prefixes[sort_order], tokens[sort_order, -1], logprobs[sort_order], backoffs[sort_order]
    )


def _pack_keys(prefixes: NDArray[np.int32], words: NDArray[np.int32]) -> NDArray[np.int64]:
    return prefixes.astype(np.int64) << 32 | words
