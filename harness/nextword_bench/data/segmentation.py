"""Word segmentation, which gives every model the same prediction positions whatever its tokenizer.

A word is a run of letters and digits of any script, with their combining marks and internal apostrophes:
"don't" is one word, "well-known" is two. A literal `<s>` or `</s>` is not a word. A literal `<unk>` is a
masked word, as in WikiText: it counts as a target, and no model can predict it.
"""

import unicodedata
from collections.abc import Sequence

import regex

from nextword_bench.errors import UsageError

APOSTROPHES = "'’‘`\N{ACUTE ACCENT}\N{MODIFIER LETTER APOSTROPHE}\N{FULLWIDTH APOSTROPHE}"

MASKED_WORD = "<unk>"

_ALPHANUMERIC_RUN = (
    r"[\p{L}\p{N}][\p{L}\p{M}\p{N}\u200c\u200d]*"  # the joiners are part of Persian and Indic spelling
)
_WORD = rf"{_ALPHANUMERIC_RUN}(?:[{APOSTROPHES}]{_ALPHANUMERIC_RUN})*"
_MARKER = rf"{MASKED_WORD}|</?s>"

_WORD_PATTERN = regex.compile(_WORD)
_WORD_OR_MARKER = regex.compile(rf"{_MARKER}|({_WORD})")
_WORD_OR_PUNCTUATION = regex.compile(rf"{_MARKER}|{_WORD}|[^\s\p{{Cc}}\p{{Cf}}]\p{{M}}*")
# (?r) matches backwards from the end, so the cost is independent of the length of the text.
_PARTIAL_WORD = regex.compile(rf"(?r){_WORD}[{APOSTROPHES}]?")
_SENTENCE_START = regex.compile(
    r"""(?rx) (?: ^ | \n | [!?…。] | (?<!\.\p{L})\.(?!(?<=\d\.)\Z) )  # but not "U.S." or "3."
        [\s"'\p{Pi}\p{Pf}\p{Ps}\p{Pe}¿¡]*"""
)
# Eight letters in a row, of a script that is written without spaces, are nearly always several words.
_UNSEGMENTED_RUN = regex.compile(
    r"(?:[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}](?<!\p{M})\p{M}*){8,}"
)
_MAX_UNSEGMENTED_FRACTION = 0.4  # of the characters
_SAMPLED_PASSAGES, _SAMPLED_CHARACTERS = 200, 1000
_APOSTROPHE_TABLE = str.maketrans(dict.fromkeys(APOSTROPHES, "'"))


def find_word_spans(line: str) -> list[tuple[int, int]]:
    """Return the start and end offsets of the words in `line`."""
    return [match.span() for match in _WORD_OR_MARKER.finditer(line) if match.lastindex]


def find_target_ends(line: str) -> list[int]:
    """Return the end offsets of the words and the masked words in `line`, which are the `suggest` targets."""
    return [
        match.end() for match in _WORD_OR_MARKER.finditer(line) if match.lastindex or match[0] == MASKED_WORD
    ]


def split_words_and_punctuation(text: str) -> list[str]:
    """Split `text` into words, with every other visible character as a token of its own."""
    tokens: list[str] = _WORD_OR_PUNCTUATION.findall(text)
    return tokens


def check_segmented(passages: Sequence[str], name: str, alternative: str = "") -> None:
    """Reject unsegmented text, such as raw Chinese, in which entire clauses would count as words.

    `name` describes the text in the message, and `alternative` extends the advice.
    """
    step = max(1, len(passages) // _SAMPLED_PASSAGES)
    sample = "\n".join(passage[:_SAMPLED_CHARACTERS] for passage in passages[::step])
    if sum(map(len, _UNSEGMENTED_RUN.findall(sample))) > _MAX_UNSEGMENTED_FRACTION * len(sample):
        raise UsageError(
            f"{name} has no spaces between its words, so whole clauses would count as words; "
            f"segment it first{alternative}"
        )


def is_word(text: str) -> bool:
    return _WORD_PATTERN.fullmatch(text) is not None


def normalize_word(word: str) -> str:
    """Return the form in which words are compared: case-folded, in NFC, with ASCII apostrophes."""
    if word.isascii():
        return word.lower().replace("`", "'")
    caseless = unicodedata.normalize("NFD", word).casefold()
    return unicodedata.normalize("NFC", caseless.translate(_APOSTROPHE_TABLE))


def split_partial_word(text: str) -> tuple[str, str]:
    """Return the context and the partial word. The latter is empty unless `text` ends inside a word."""
    match = _PARTIAL_WORD.match(text)
    return (text[: match.start()], match.group()) if match else (text, "")


def starts_sentence(context: str) -> bool:
    """Return whether a word that follows `context` is the first of a sentence."""
    return _SENTENCE_START.match(context) is not None


def get_common_prefix_length(*texts: str) -> int:
    """Return the length of the longest common prefix of `texts`."""
    for index, characters in enumerate(zip(*texts, strict=False)):
        if len(set(characters)) > 1:
            return index
    return min(map(len, texts))
