"""The formats of `results.csv` and `samples.csv`, with escaping against spreadsheet formulas."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd

from nextword_bench.measurement.measurements import Measurement

SETTING_COLUMNS = [
    *("task", "model", "decoder", "param", "strategy", "device", "dtype"),
    *("threads", "batch", "prompt_tokens", "new_tokens", "seed"),
]
# Earlier releases did not write these. They come last, so that the other columns keep their positions.
_OPTIONAL_COLUMNS = ("param", "prompt_group")
RESULT_COLUMNS = [
    "case",
    *(column for column in SETTING_COLUMNS if column not in _OPTIONAL_COLUMNS),
    "data",
    "status",
    "note",
    "metric",
    "value",
    "low",
    "high",
    "unit",
    *_OPTIONAL_COLUMNS,
]
ORIGIN_COLUMNS = ("machine", "commit", "started")  # they distinguish the rows of several runs

GROUP_COLUMN = "heat"  # the stored name of the group index
SAMPLE_COLUMNS = (GROUP_COLUMN, "case", "sample", "step", "metric", "value")
SAMPLES_HEADER = ",".join(SAMPLE_COLUMNS).encode() + b"\n"

_INTEGER_COLUMNS = ["threads", "batch", "prompt_tokens", "new_tokens", "seed"]
_FLOAT_COLUMNS = ["value", "low", "high"]
_TEXT_COLUMNS = [column for column in RESULT_COLUMNS if column not in _INTEGER_COLUMNS + _FLOAT_COLUMNS]

# A spreadsheet would evaluate a matching cell, so it is written with a leading apostrophe, which is removed
# on reading. The last four characters are the full-width forms.
_FORMULA_PATTERN = re.compile("'*(?:[\t\r\n]| *[-=+@\uff0d\uff1d\uff0b\uff20])")
# The group index and the remainder of a row of `samples.csv`. A quoted case id may span lines.
_SAMPLE_ROW_PATTERN = re.compile(rb'(\d+)(,(?:"[^"]*")*[^\n]*\n)')


def format_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    """Return `rows` as UTF-8 CSV with LF line endings and escaped formulas."""
    lines: list[str] = []
    # The writer quotes only the characters of its line terminator, and an unquoted \r would start a new row.
    writer = csv.writer(SimpleNamespace(write=lines.append), lineterminator="\r\n")
    writer.writerows(map(_escape_formula, row) for row in rows)
    return "".join(f"{line[:-2]}\n" for line in lines).encode(errors="backslashreplace")


def format_samples(group_index: int, case_id: str, measurements: Iterable[Measurement]) -> bytes:
    """Return the rows of `samples.csv` for the `measurements` of one case in one group."""
    return format_csv(
        [group_index, case_id, measurement.sample, measurement.step, measurement.metric, measurement.value]
        for measurement in measurements
    )


def parse_sample_table(data: bytes) -> pd.DataFrame:
    """Parse the contents of `samples.csv`. `sample` and `step` are floats, with NaN for an empty cell."""
    dtypes = {
        GROUP_COLUMN: "int64",
        **dict.fromkeys(("sample", "step", "value"), "float"),
        **dict.fromkeys(("case", "metric"), "category"),
    }
    return pd.read_csv(io.BytesIO(data or SAMPLES_HEADER), usecols=list(dtypes), dtype=dtypes)


def renumber_groups(data: bytes, offset: int) -> tuple[bytes, int]:
    """Add `offset` to the group indices in `data`, the contents of `samples.csv`.

    Return the rows without the header, and the highest group index, which is `offset` if there are no rows.
    """
    max_group_index = offset

    def renumber_row(match: re.Match[bytes]) -> bytes:
        nonlocal max_group_index
        group_index = offset + int(match[1])
        max_group_index = max(max_group_index, group_index)
        return b"%d%s" % (group_index, match[2])

    rows = _SAMPLE_ROW_PATTERN.sub(renumber_row, data.partition(b"\n")[2])
    return rows, max_group_index


def format_results_header() -> bytes:
    """Return the header line of `results.csv`."""
    return format_csv([RESULT_COLUMNS])


def format_results(rows: Iterable[Mapping[str, Any]]) -> bytes:
    """Return the lines of `results.csv` for `rows`, which map column names to values."""
    return format_csv([row.get(column) for column in RESULT_COLUMNS] for row in rows)


def parse_results(path: Path, extra_columns: Sequence[str] = ()) -> pd.DataFrame:
    """Parse the `results.csv` at `path`, including the text columns in `extra_columns`."""
    text_columns = [*_TEXT_COLUMNS, *extra_columns]
    columns = [*RESULT_COLUMNS, *extra_columns]
    table = pd.read_csv(
        path,
        usecols=lambda column: column in columns,
        dtype=dict.fromkeys(text_columns, "str")
        | dict.fromkeys(_INTEGER_COLUMNS, "Int64")
        | dict.fromkeys(_FLOAT_COLUMNS, "float"),
        keep_default_na=False,  # a model may be named "null"
        na_values={column: [""] for column in _INTEGER_COLUMNS + _FLOAT_COLUMNS},
    )
    for column in columns:
        if column in _OPTIONAL_COLUMNS and column not in table:
            table[column] = pd.Series("", index=table.index, dtype="str")
        elif column not in table:
            raise ValueError(f"it lacks the column {column}")
    table = table[columns]
    for column in text_columns:
        unescaped = {text: text[1:] for text in table[column].unique() if _is_escaped_formula(text)}
        if unescaped:
            table[column] = table[column].replace(unescaped)
    return table


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value


def _is_escaped_formula(text: object) -> bool:
    return isinstance(text, str) and text.startswith("'") and bool(_FORMULA_PATTERN.match(text))
