"""Finds the header row of a CSV or TSV file, and with it the delimiter.

The required column names decide both. `csv.Sniffer` guesses from character frequencies instead, which fails
on prose: it takes a space or a comma inside the sentences for the delimiter.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from nextword_bench.errors import UsageError

type ColumnNames = Sequence[Sequence[str]]  # for every required column, the names that it may have

_SINGLE_COLUMN_DELIMITER = "\x1f"  # absent from text, so that commas in a one-column file stay in the cell
_DELIMITERS = (_SINGLE_COLUMN_DELIMITER, ",", ";", "\t")
_PADDING = ",; \t"  # a spreadsheet pads short rows with delimiters
_DATA_CELL = re.compile(r"[-+]?[\d.,]+|.*\s.*[.?!]")  # a number or a sentence, which few column names are
_COMMENT_LINE = re.compile(r"# \w|sep=")  # "#,query" is a header row
_MAX_LISTED_NAMES = 12
_MAX_NAME_CHARACTERS = 30
_MAX_SEARCHED_LINES = 1000
_MAX_TITLE_LINES = 5


class Header(NamedTuple):
    """A header row, and the dialect in which it parses."""

    line_number: int
    line: str
    delimiter: str
    skip_initial_space: bool
    names: list[str]  # stripped and in lower case
    column_indices: list[int]  # of the required columns

    @property
    def is_single_column(self) -> bool:
        return sum(map(bool, self.names)) == 1


def find_header(path: Path, text: str, columns: ColumnNames) -> Header:
    """Return the first line of `text` that names all `columns` and is neither a title nor a data row."""
    lines = text.split("\n", _MAX_SEARCHED_LINES)[:_MAX_SEARCHED_LINES]
    candidates = _find_candidates(lines, columns)
    header = next(candidates, None)
    if header and header.is_single_column:
        next_candidate = next(candidates, None)
        if next_candidate and _is_title(header, next_candidate, lines):
            header = next_candidate
    if header is None or _may_be_data_row(header, lines):
        raise _make_missing_column_error(path, lines, columns, header)
    for index in header.column_indices:
        name = header.names[index]
        if header.names.count(name) > 1:
            raise UsageError(f"{path} has several columns headed {name}; rename all but one")
    return header


def find_column_index(names: Sequence[str], cells: Sequence[str]) -> int | None:
    """Return the index in `cells` of the first of `names` that occurs there, ignoring case."""
    normalized = normalize_cells(cells)
    return next((normalized.index(name) for name in names if name in normalized), None)


def normalize_cells(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def format_names(names: Sequence[str]) -> str:
    """Format column names or keys for an error message, limited in number and length."""
    listed = [repr(name.strip()[:_MAX_NAME_CHARACTERS]) for name in names[:_MAX_LISTED_NAMES]]
    if len(names) > _MAX_LISTED_NAMES:
        listed.append("...")
    return ", ".join(listed)


def _find_candidates(lines: Sequence[str], columns: ColumnNames) -> Iterator[Header]:
    """Yield every line that some delimiter splits into cells that name all `columns`."""
    for line_number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            skip_initial_space = delimiter != "\t" and f"{delimiter} " in line
            cells = normalize_cells(_split_line(line, delimiter, skip_initial_space))
            matches = [find_column_index(names, cells) for names in columns]
            indices = [index for index in matches if index is not None]
            if len(indices) == len(columns):
                yield Header(line_number, line, delimiter, skip_initial_space, cells, indices)
                break


def _is_title(candidate: Header, next_candidate: Header, lines: Sequence[str]) -> bool:
    """Return whether the one-cell `candidate` is a title, such as "Prompts", above the real header."""
    if next_candidate.line_number - candidate.line_number > _MAX_TITLE_LINES:
        return False
    text_between = "".join(lines[candidate.line_number : next_candidate.line_number - 1]).strip(_PADDING)
    may_be_prose = next_candidate.is_single_column or next_candidate.skip_initial_space
    return not (text_between and may_be_prose)


def _may_be_data_row(header: Header, lines: Sequence[str]) -> bool:
    """Return whether `header` may be a data row that contains a column name, as a `type` cell of "text" does.

    It is accepted only if the lines above it cannot be rows of the same table.
    """
    lines_above, lines_below = lines[: header.line_number - 1], lines[header.line_number :]
    has_data_cell = any(map(_DATA_CELL.fullmatch, header.names))
    titles = [line for line in lines_above if not _is_blank(line)]
    if not titles:
        return has_data_cell and len(header.column_indices) == 1 and _has_name_in_data(header, lines_below)
    if all(map(_COMMENT_LINE.match, titles)) and not has_data_cell:
        return False
    if "".join(titles).count('"') % 2:  # the line is inside a quoted cell
        return True
    is_double_spaced = len(lines_below) > 1 and _is_blank(lines_below[0])
    is_separated = _is_blank(lines_above[-1]) and not is_double_spaced
    has_single_cell_titles = all(len(_split_into_most_cells(line)) == 1 for line in titles)
    if header.is_single_column:
        is_single_title = len(titles) == 1 and " " in titles[0].strip() and has_single_cell_titles
        return len(titles) > _MAX_TITLE_LINES or not (is_separated or is_single_title)
    return not has_single_cell_titles and (has_data_cell or not is_separated)


def _has_name_in_data(header: Header, lines: Sequence[str]) -> bool:
    """Return whether the name of the first required column recurs in that column in a data row."""
    index = header.column_indices[0]
    rows = (normalize_cells(_split_line(line, header.delimiter)) for line in lines)
    return any(row != header.names and row[index : index + 1] == [header.names[index]] for row in rows)


def _make_missing_column_error(
    path: Path, lines: Sequence[str], columns: ColumnNames, rejected: Header | None
) -> UsageError:
    expected = " beside one headed ".join(names[0] for names in columns)
    rows = [_split_into_most_cells(line) for line in lines if not _is_blank(line)][: 4 * _MAX_TITLE_LINES]
    modal_width = mode(map(len, rows)) if rows else 0  # a title row is narrower
    first_row = next((row for row in rows if len(row) >= modal_width), [])
    actual = f" (its columns are {format_names(first_row)})" if first_row else ""
    advice = "rename a column, or add a header row"
    if rejected and rejected.line_number > 1:
        advice += f"; if line {rejected.line_number} is the header, delete the lines above it"
    return UsageError(f"{path} has no column headed {expected}{actual}; {advice}")


def _split_line(line: str, delimiter: str, skip_initial_space: bool = False) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=skip_initial_space), [])


def _split_into_most_cells(line: str) -> list[str]:
    """Split `line` at the delimiter that gives the most cells, ignoring trailing empty cells."""
    return max((_split_line(line.rstrip(_PADDING), delimiter) for delimiter in _DELIMITERS), key=len)


def _is_blank(line: str) -> bool:
    return not line.strip(_PADDING + '"')
