"""Fallback fonts for characters that matplotlib's font lacks, such as Chinese. Only PNG output needs them."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

DEFAULT_FAMILY = "DejaVu Sans"


def find_missing_glyphs(text: str) -> frozenset[str]:
    """Return the printable characters of `text` that `DEFAULT_FAMILY` has no glyph for."""
    font = font_manager.get_font(font_manager.findfont(DEFAULT_FAMILY))
    return frozenset(
        character
        for character in set(text)
        if character.isprintable() and not font.get_char_index(ord(character))
    )


@cache
def find_fallback_fonts(characters: frozenset[str]) -> tuple[list[str], frozenset[str]]:
    """Return the installed font families that cover `characters`, and the characters that none covers."""
    families = []
    # The files are searched, since matplotlib's cache omits fonts that were installed after its first use.
    for path in sorted(font_manager.findSystemFonts(), key=_rank_font_file):
        with suppress(OSError, RuntimeError, ValueError):  # a bitmap font, such as emoji, cannot be scaled
            font = FT2Font(path)
            covered = {character for character in characters if font.get_char_index(ord(character))}
            has_only_placeholders = "lastresort" in font.family_name.replace(" ", "").lower()
            if covered and not has_only_placeholders:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                characters -= covered
        if not characters:
            break
    return families, characters


def _rank_font_file(path: str) -> tuple[bool, bool, str]:
    """Return a sort key that prefers fonts without serifs and with a regular weight."""
    name = path.lower()
    return "serif" in name, "regular" not in name, name
