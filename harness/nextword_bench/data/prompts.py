"""Reads prompts from a text file with one per line, from JSON, from Parquet, or from a CSV column."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nextword_bench.config.input_limits import MAX_PROMPT_CHARACTERS, MAX_PROMPT_GROUPS, MAX_TABLE_BYTES
from nextword_bench.data.chat import CHAT_KEYS, Message, extract_messages, normalize_fields
from nextword_bench.data.csv_columns import read_columns
from nextword_bench.data.csv_header import find_column_index, format_names
from nextword_bench.data.files import read_text
from nextword_bench.data.parquet import is_parquet_file, read_parquet_rows
from nextword_bench.data.records import (
    check_surrogates,
    extract_texts,
    has_records,
    is_json_file,
    read_json_values,
)
from nextword_bench.errors import UsageError

UNLABELED_GROUP = "(none)"  # of the rows without a value for `group_key`

_FIELD_NAMES = ("prompt", "prompts", "text")
_MAX_GROUP_CHARACTERS = 100

type _Records = Iterable[tuple[str, Any]]  # each value with its location in the file


@dataclass(frozen=True)
class Prompt:
    """A plain prompt, which has `text`, or a chat prompt, which has `messages`."""

    text: str = ""
    messages: tuple[Message, ...] | None = None  # up to the first assistant turn
    group: str = ""  # empty without a `group_key`

    @property
    def plain_text(self) -> str:
        """The text, or the messages' contents as paragraphs."""
        if self.messages is None:
            return self.text
        return "\n\n".join(message.content for message in self.messages)

    @property
    def is_blank(self) -> bool:
        """Whether it has no text or, as a chat, no user message."""
        if self.messages is None:
            return not self.text.strip()
        return all(message.role != "user" for message in self.messages)


def read_prompts(path: Path, encoding: str | None = None, group_key: str | None = None) -> list[Prompt]:
    """Return the prompts in `path`, each in the group that its value for `group_key` names.

    A record with a blank prompt is included, so that the indices are those of the file's records. Blank lines
    are not records.
    """
    group_key = group_key and group_key.strip().lower()
    records = list(_read_records(path, encoding, group_key))
    prompts = [
        prompt
        for location, value in records
        for prompt in _extract_prompts(f"{path}, {location}", value, group_key)
    ]
    if all(prompt.is_blank for prompt in prompts):
        if any(prompt.messages is not None for prompt in prompts):
            raise UsageError(f"{path} contains no prompt; put a user message before the first assistant turn")
        raise UsageError(f"{path} contains no prompt; write one per line")
    max_length = max(len(prompt.plain_text) for prompt in prompts)
    if max_length > MAX_PROMPT_CHARACTERS:
        raise UsageError(
            f"{path} has a prompt of {max_length:,} characters, above the limit of "
            f"{MAX_PROMPT_CHARACTERS:,}; write one prompt per line"
        )
    if group_key:
        _check_groups(path, records, group_key, {prompt.group for prompt in prompts})
    return prompts


def _read_records(path: Path, encoding: str | None, group_key: str | None) -> _Records:
    group_keys = [group_key] if group_key else []
    if is_parquet_file(path):
        return read_parquet_rows(path, {*_FIELD_NAMES, *CHAT_KEYS, *group_keys}, MAX_TABLE_BYTES)
    text = read_text(path, encoding, max_bytes=MAX_TABLE_BYTES)
    if is_json_file(path):
        return read_json_values(path, iter([text]))
    if has_records(path, text, _FIELD_NAMES):
        rows = read_columns(path, text, [_FIELD_NAMES, *([key] for key in group_keys)])
        keys = ["prompt", *group_keys]
        return ((f"line {number}", dict(zip(keys, cells, strict=True))) for number, cells in rows)
    lines = _split_lines(path, text)
    return ((f"line {number}", line) for number, line in enumerate(lines, 1) if line.strip())


def _extract_prompts(location: str, value: Any, group_key: str | None) -> Iterator[Prompt]:
    fields = normalize_fields(value)
    group = _format_group(location, group_key, fields.get(group_key)) if group_key else ""
    messages = extract_messages(location, fields)
    if messages is None:
        yield from (Prompt(text, group=group) for text in extract_texts(location, value, _FIELD_NAMES))
    else:
        yield Prompt(messages=messages, group=group)


def _format_group(location: str, group_key: str, value: object) -> str:
    """Return the name of the group for a record's `value` of `group_key`."""
    if isinstance(value, list | dict):
        raise UsageError(f"{location}: its {group_key!r} is not a single value; group by another key")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    name = "" if value is None else " ".join(check_surrogates(location, str(value)).split())
    if len(name) > _MAX_GROUP_CHARACTERS:
        raise UsageError(
            f"{location}: its {group_key!r} exceeds {_MAX_GROUP_CHARACTERS} characters; group by another key"
        )
    return name or UNLABELED_GROUP


def _check_groups(path: Path, records: _Records, group_key: str, groups: set[str]) -> None:
    """Raise UsageError unless `group_key` is a label. Its values are stored, so it must not be a prompt."""
    if group_key in (*_FIELD_NAMES, *CHAT_KEYS):
        raise UsageError(f"--group-by {group_key} names the prompt's text; name a label, such as category")
    if groups == {UNLABELED_GROUP}:
        keys = list(dict.fromkeys(key for _, value in records if isinstance(value, dict) for key in value))
        advice = f"name one of {format_names(keys)}" if keys else "use JSON Lines, CSV or Parquet"
        raise UsageError(f"--group-by {group_key}: no row of {path} has a value for that key; {advice}")
    if len(groups) > MAX_PROMPT_GROUPS:
        raise UsageError(
            f"--group-by {group_key}: {path} has {len(groups):,} values for it, above the limit of "
            f"{MAX_PROMPT_GROUPS}; name a key with fewer values"
        )


def _split_lines(path: Path, text: str) -> list[str]:
    """Return the lines of `text`, unless the first may be a CSV header, which is ambiguous."""
    lines = text.split("\n")
    first_line = next(filter(str.strip, lines), "")
    if (
        re.fullmatch(r"\w+(?:[,;]\w*)*", first_line)
        and find_column_index(_FIELD_NAMES, re.split("[,;]", first_line)) is not None
    ):
        raise UsageError(
            f"{path} starts with {first_line!r}, which may be a heading or a prompt; "
            "name the file .csv, or move that line down"
        )
    return lines
