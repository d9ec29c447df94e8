"""Reads one text field from the records of a JSON, JSON Lines, CSV or TSV file."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from nextword_bench.data.csv_columns import read_columns
from nextword_bench.data.csv_header import find_column_index, format_names
from nextword_bench.data.files import get_content_suffix
from nextword_bench.errors import UsageError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
NON_STREAMING_SUFFIXES = (*_TABLE_SUFFIXES, ".json")  # formats that are parsed in one piece
_MAX_SEARCHED_LINES = 10  # for a tab-separated header in a .txt file
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_DOCUMENT_START = re.compile(r"\s*(?:\[|\{[ \t]*\n)")  # an array, or an indented object


def has_records(path: Path, first_block: str, field_names: Sequence[str]) -> bool:
    """Return whether `path` has a record suffix, or a tab-separated header, as a spreadsheet's .txt has."""
    rows = (line.split("\t") for line in first_block.split("\n", _MAX_SEARCHED_LINES)[:_MAX_SEARCHED_LINES])
    return get_content_suffix(path) in _JSON_SUFFIXES + _TABLE_SUFFIXES or any(
        sum(map(bool, row)) > 1 and find_column_index(field_names, row) is not None for row in rows
    )


def is_json_file(path: Path) -> bool:
    return get_content_suffix(path) in _JSON_SUFFIXES


def read_record_texts(path: Path, blocks: Iterable[str], field_names: Sequence[str]) -> Iterator[str]:
    """Yield the text of every record in `blocks`, from the first of `field_names` that it has."""
    if not is_json_file(path):
        return (cell for _, (cell,) in read_columns(path, "".join(blocks), [field_names]))
    return (
        text
        for location, value in read_json_values(path, iter(blocks))
        for text in extract_texts(f"{path}, {location}", value, field_names)
    )


def read_json_values(path: Path, blocks: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Yield the elements of a JSON array or the values of JSON Lines, with their locations for errors."""
    first_block = next(blocks, "")
    if _JSON_DOCUMENT_START.match(first_block):
        document = _parse_json(path, first_block + "".join(blocks), line_number=1)
        for number, value in enumerate(document if isinstance(document, list) else [document], 1):
            yield f"item {number}", value
        return
    lines = (line for block in chain([first_block], blocks) for line in block.removesuffix("\n").split("\n"))
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"line {number}", _parse_json(path, line, number)


def _parse_json(path: Path, text: str, line_number: int) -> Any:
    try:
        return json.loads(text, parse_int=float)  # `int` refuses over 4,300 digits
    except json.JSONDecodeError as error:
        cause, line_number = error.msg, line_number + error.lineno - 1
    except RecursionError:
        cause = "it is nested too deeply"
    raise UsageError(f"{path}, line {line_number}: {cause}; write one JSON array, or one JSON object a line")


def extract_texts(location: str, value: Any, field_names: Sequence[str]) -> list[str]:
    """Return the strings of `value`: itself, or its field. A plural key such as "prompts" may be a list."""
    keys = list(value) if isinstance(value, dict) else []
    index = find_column_index(field_names, keys)
    if index is None:
        texts = [value]
        detail = f" (its keys are {format_names(keys)})" if keys else ""
    else:
        key = keys[index]
        is_list_field = isinstance(value[key], list) and key.lower().endswith("s")
        texts = value[key] if is_list_field else [value[key]]
        detail = f" (its {key!r} is not a string)"
    for text in texts:
        if not isinstance(text, str):
            name = field_names[0]
            raise UsageError(f'{location} has no {name}{detail}; write it as {{"{name}": "..."}}')
        check_surrogates(location, text)
    return texts


def check_surrogates(location: str, text: str) -> str:
    """Return `text` if it has no unpaired surrogate, as truncating a JavaScript string leaves."""
    surrogate = _LONE_SURROGATE.search(text)
    if surrogate:
        raise UsageError(f"{location}: {surrogate[0]!a} is an unpaired surrogate; delete it")
    return text
