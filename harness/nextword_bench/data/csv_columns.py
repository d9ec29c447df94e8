"""Reads named columns of a CSV or TSV file."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from nextword_bench.data.csv_header import ColumnNames, find_header, normalize_cells
from nextword_bench.errors import UsageError

_QUOTED_TSV_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])')
_MAX_CELL_CHARACTERS = 2**31 - 1  # the csv module's default limit is below the length of a long prompt


def read_columns(path: Path, text: str, columns: ColumnNames) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells in `columns` of every non-blank row of `text`.

    `path` is used only in error messages.
    """
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    header = find_header(path, text, columns)
    body = "".join(text.split("\n", header.line_number)[header.line_number :])
    is_tsv = header.delimiter == "\t"
    uses_quoting = not is_tsv or header.line.startswith('"') or _has_quoted_cells(body)
    reader = csv.reader(
        io.StringIO(body),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if uses_quoting else csv.QUOTE_NONE,
        strict=True,
        skipinitialspace=header.skip_initial_space,
    )
    try:
        for row in reader:
            line_number = header.line_number + reader.line_num
            if any(row[len(header.names) :]):
                raise csv.Error(f"{len(row)} cells under {len(header.names)} headings")
            is_repeated_header = normalize_cells(row) == header.names  # in concatenated files
            if is_repeated_header or not "".join(row).strip():
                continue
            missing_names = [header.names[index] for index in header.column_indices if index >= len(row)]
            if missing_names:
                raise UsageError(
                    f"{path}, line {line_number} has no {missing_names[0]}; fill it in, or delete the row"
                )
            yield line_number, [row[index] for index in header.column_indices]
    except csv.Error as error:
        advice = 'put the text in double quotes, and write a quote inside it as ""'
        if is_tsv:
            advice = "use tabs only between cells"
        raise UsageError(f"{path}, line {header.line_number + reader.line_num}: {error}; {advice}") from None


def _has_quoted_cells(tsv: str) -> bool:
    """Return whether quotes in `tsv` delimit cells, as a spreadsheet writes them, or are literal text.

    A spreadsheet leaves no quote outside a quoted cell, and an escaped quote inside one is conclusive.
    Otherwise every quoted cell must contain a character that forces quoting: a line break, or a comma or
    semicolon that occurs in no unquoted cell.
    """
    unquoted_text = _QUOTED_TSV_CELL.sub("", tsv)
    if '"' in unquoted_text:
        return False
    cells = [cell[1:-1] for cell in _QUOTED_TSV_CELL.findall(tsv)]
    if any('"' in cell for cell in cells):
        return True
    forcing_characters = set("\n,;") - set(unquoted_text.replace("\n", ""))
    return all(set(cell) & forcing_characters and "\t" not in cell for cell in cells if cell)
