"""Determines whether a space separates the text before the cursor from a suggested word."""

import regex

from nextword_bench.data.segmentation import split_partial_word

_QUOTES = r"""["'`*_\p{Pi}\p{Pf}]"""  # with the Markdown delimiters, which also come in pairs
_OPENING_QUOTES = regex.compile(rf"(?r)(?:^|[\s\p{{Ps}}])(?![”»\u203a]){_QUOTES}+")
_CLOSING_PUNCTUATION = regex.compile(
    rf"""(?rx) [.,;:!?…%‰°،؛؟।\p{{Pe}}\p{{So}}\p{{Emoji_Modifier}}] \p{{M}}*
        | {_QUOTES}
        | \d\p{{Sc}} | \p{{L}}(?:\#|\+\+)  # 50€, C# and C++
        | \s[&/\p{{Sm}}\p{{Pd}}]+  # an operator or a dash that has a space before it"""
)
_QUOTE_AFTER_CONNECTOR = regex.compile(r'(?r)[\p{Pd}:=/]"')
_OPEN_SINGLE_QUOTE = regex.compile(r"(?r)(?<![\p{L}\p{N}])['‘](?=\w)(?:[^'‘’\n]|\b['’]\b)*")
_PLURAL_NOUN = regex.compile(r"\w{2,}s")
_CONTRACTION_STEM = regex.compile(
    r"(?i)i|you|he|she|it|we|they|that|there|here|what|who|let"
    r"|(?:ca|wo|do|does|did|is|are|was|were|has|have|had|would|could|should|must|need|ai)n"
)
_DIGITS_BY_SEPARATOR = {".": r"\d.*", ",": r"\d{3}", ":": r"[0-5]\d(?:[ap]m)?"}


def get_separator(text: str) -> str:
    """Return the space that belongs between `text` and a new word, or "" if none does."""
    context, partial_word = split_partial_word(text)
    if partial_word:
        needs_space = partial_word.endswith(("'", "’")) and _is_final_apostrophe(context, partial_word[:-1])
    elif _QUOTE_AFTER_CONNECTOR.match(text):
        needs_space = text.rpartition("\n")[2].count('"') % 2 == 0
    else:
        needs_space = bool(_CLOSING_PUNCTUATION.match(text)) and not _OPENING_QUOTES.match(text)
    return " " if needs_space else ""


def get_number_pattern(text: str) -> regex.Pattern[str] | None:
    """Return the pattern of the words that continue a number at the end of `text`: 3.5, $1,000 or 10:30.

    Return None unless `text` ends with a digit and a decimal point, a comma or a colon.
    """
    if text[-2:-1].isdecimal() and text[-1] in _DIGITS_BY_SEPARATOR:
        return regex.compile(_DIGITS_BY_SEPARATOR[text[-1]])
    return None


def _is_final_apostrophe(context: str, stem: str) -> bool:
    """Return whether the apostrophe after `stem` is a closing quote or a plural possessive."""
    if _CONTRACTION_STEM.fullmatch(stem):
        return False
    return bool(_PLURAL_NOUN.fullmatch(stem) or _OPEN_SINGLE_QUOTE.match(context + stem))
