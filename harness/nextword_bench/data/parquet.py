"""Reads the rows of a Parquet file."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

lazy import pyarrow
lazy from pyarrow.parquet import ParquetFile

from nextword_bench.data.files import check_size
from nextword_bench.errors import UsageError

_BATCH_ROWS = 1024


def is_parquet_file(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def read_parquet_rows(
    path: Path, column_names: Collection[str], max_bytes: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield every row of `path` with its location for errors.

    Only the columns whose lower-case name is in `column_names` are decoded, and the others are None. They may
    have `max_bytes` in total after decompression.
    """
    check_size(path, max_bytes)
    try:
        with path.open("rb") as stream, ParquetFile(stream) as file:
            null_row = dict.fromkeys(file.schema_arrow.names)
            columns = [name for name in null_row if name.strip().lower() in column_names]
            byte_count = row_count = 0
            for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                byte_count += batch.nbytes
                check_size(path, max_bytes, byte_count)
                for row in batch.to_pylist():
                    row_count += 1
                    yield f"row {row_count}", null_row | row
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist; check the path") from None
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"cannot read {path} as Parquet ({cause}); copy or export it again") from None
