"""Reads a suite's TOML file, and resolves the paths in it."""

import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from nextword_bench.config.input_limits import MAX_SUITE_BYTES
from nextword_bench.data.files import EncodingError, read_text
from nextword_bench.errors import UsageError
from nextword_bench.system.paths import expand_user

_BACKSLASH_ADVICE = "a backslash in double quotes starts an escape: write the path with /"


def read_toml(path: Path, content_path: Path | None = None) -> dict[str, Any]:
    """Parse `path`, or `content_path` if given, such as the same file in another commit."""
    try:
        text = read_text(content_path or path, max_bytes=MAX_SUITE_BYTES)
        return tomllib.loads(text)
    except EncodingError:
        raise UsageError(f"{path} is not UTF-8 text, as TOML must be; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}{_format_syntax_advice(text, error)}") from None


def resolve_relative_path(file: Path, name: str) -> str:
    """Resolve `name`, with either kind of slash, against the directory of `file`, as a POSIX path."""
    if re.search(r"[\b\t\n\f\r]", name):
        raise UsageError(f"{file}: {name!r} contains a control character; {_BACKSLASH_ADVICE}")
    return Path(os.path.normpath(file.parent / expand_user(name.replace("\\", "/")))).as_posix()


def _format_syntax_advice(text: str, error: tomllib.TOMLDecodeError) -> str:
    if error.pos >= len(text):
        return ""
    line = text.split("\n")[error.lineno - 1]
    character = text[error.pos]
    if not character.isascii():
        return f"; {character!r} is a {unicodedata.name(character, 'stray character')}: type a plain one"
    if re.search(r'"[^"]*\\', line):
        return f"; {_BACKSLASH_ADVICE}"
    return f"; fix `{line.strip()[:80]}`"
