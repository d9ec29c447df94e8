"""Reads text files, plain or compressed, with any line ending and an optional byte-order mark."""

import bz2
import gzip
import io
import json
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from nextword_bench.errors import UsageError

OPENERS_BY_SUFFIX: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
    ".zst": zstd.open,
}
# Rejected by suffix: some would decode as text, and the others would be reported as an encoding error.
_NON_TEXT_FORMATS = {
    **dict.fromkeys(
        (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"), "a workbook; save it as CSV UTF-8"
    ),
    **dict.fromkeys((".docx", ".doc", ".odt", ".rtf", ".pdf"), "a document; save it as plain text in UTF-8"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z"), "an archive; unpack it"),
    **dict.fromkeys((".parquet", ".arrow"), "a binary table; export it as JSON Lines or CSV"),
}
_BYTE_ORDER_MARK = "\ufeff"
# UTF-16 or UTF-32 that is decoded as a single-byte encoding is half NULs or more.
_MAX_NUL_FRACTION = 0.4
_BLOCK_CHARACTERS = 1 << 20


class EncodingError(UsageError):
    """A file cannot be decoded. Callers to which `--encoding` does not apply replace the message."""


def create_text_file(path: Path) -> TextIO:
    """Open `path` for writing in UTF-8, with the compression that its suffix names."""
    file: TextIO = _get_opener(path)(path, "wt", encoding="utf-8")
    return file


def measure_uncompressed_bytes(path: Path) -> int:
    """Return the uncompressed size of `path`, which requires reading a compressed file to its end."""
    with _translate_read_errors(path, None), _get_opener(path)(path, "rb") as file:
        return int(file.seek(0, os.SEEK_END))


def get_content_suffix(path: Path) -> str:
    """Return the suffix of `path`, ignoring a compression suffix and the .txt that Notepad appends."""
    return Path(_strip_compression_suffix(path).removesuffix(".txt")).suffix


def check_encoding(encoding: str) -> str:
    """Return `encoding` if it names a text codec."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError, ValueError:
        raise UsageError(f"unknown --encoding {encoding!r}; try utf-8, cp1252 or utf-16") from None
    return encoding


def check_size(path: Path, most_bytes: int, bytes_read: int = 0) -> None:
    """Raise if the size of `path`, or `bytes_read`, exceeds `max_bytes`."""
    size = max(bytes_read, path.stat().st_size if os.path.isfile(path) else 0)  # noqa: PTH113 (never raises)
    if size > most_bytes:
        raise UsageError(f"{path} exceeds the limit of {most_bytes / 1e6:,.0f} MB; give a part of it")


def read_text(path: str | Path, encoding: str | None = None, max_bytes: int | None = None) -> str:
    """Return the file's text, with `\\n` line endings, spaces for NULs, and no byte-order mark.

    Without `encoding`, the file is UTF-8, or the UTF-16 or UTF-32 that its first bytes indicate.
    """
    if max_bytes is None:
        return "".join(read_blocks(path, encoding))
    check_size(Path(path), max_bytes)
    with _open_text(Path(path), encoding) as file:
        text = file.read(max_bytes + 1)  # `stat` does not give the size of a pipe or a compressed file
        check_size(Path(path), max_bytes, len(text))
        return _normalize_text(text)


def read_blocks(path: str | Path, encoding: str | None = None) -> Iterator[str]:
    """Yield the text that `read_text` returns, in blocks of complete lines."""
    with _open_text(Path(path), encoding) as file:
        while block := file.read(_BLOCK_CHARACTERS) + file.readline():
            yield _normalize_text(block)


def read_prefix(path: Path, character_count: int, encoding: str | None = None) -> tuple[str, int]:
    """Return the first `character_count` characters that `read_text` gives, and their encoded size."""
    with _open_text(path, encoding) as file:
        text = file.read(character_count)
        return _normalize_text(text), len(text.encode(file.encoding, "replace"))


@contextmanager
def _open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    with _translate_read_errors(path, encoding), _get_opener(path)(path, "rb") as file:
        yield io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)))


def _get_opener(path: Path) -> Callable[..., Any]:
    return OPENERS_BY_SUFFIX.get(path.suffix.lower()) or open


def _strip_compression_suffix(path: Path) -> str:
    return (path.stem if path.suffix.lower() in OPENERS_BY_SUFFIX else path.name).lower()


def _normalize_text(text: str) -> str:
    """Replace NULs and remove byte-order marks, which concatenated files have at the start of any line."""
    if "\0" in text and text.count("\0") > _MAX_NUL_FRACTION * len(text):
        raise UnicodeError
    return text.removeprefix(_BYTE_ORDER_MARK).replace("\n" + _BYTE_ORDER_MARK, "\n").replace("\0", " ")


@contextmanager
def _translate_read_errors(path: Path, encoding: str | None) -> Iterator[None]:
    """Convert errors from opening, decompressing or decoding `path` into a `UsageError`."""
    suffix = Path(_strip_compression_suffix(path)).suffix
    if suffix in _NON_TEXT_FORMATS:
        raise UsageError(f"{path} is {_NON_TEXT_FORMATS[suffix]}")
    if encoding:
        check_encoding(encoding)
    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist; check the path") from None
    except UnicodeError:
        raise EncodingError(
            f"{path} is not {(encoding or 'utf-8').upper()} text; name its encoding, as in "
            "--encoding cp1252, or save it as UTF-8 (in Excel, as CSV UTF-8)"
        ) from None
    except (EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # gzip and bz2 raise an OSError without one
            raise UsageError(f"cannot read {path}: {error.strerror}; name a readable text file") from None
        raise UsageError(f"cannot decompress {path} ({error}); copy or compress it again") from None
