"""`nb.read` and `nb.read_samples`, which load saved runs as DataFrames."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import pandas as pd

from nextword_bench.errors import UsageError
from nextword_bench.results.csv_format import ORIGIN_COLUMNS, SETTING_COLUMNS
from nextword_bench.results.output_directory import resolve_run_directory
from nextword_bench.results.reader import RunReader, is_multi_run_report, read_results_table
from nextword_bench.system.paths import PathLike, expand_user

RunDirectories = PathLike | Iterable[PathLike] | Mapping[str, PathLike]

_CASE_COLUMNS = ["case", *SETTING_COLUMNS, "data", "status"]
_WIDE_SUFFIXES = {"value": "", "low": "_low", "high": "_high"}  # by column of results.csv


def read(folder: RunDirectories, *other_directories: PathLike, wide: bool = False) -> pd.DataFrame:
    """Return the `results.csv` of the result directory `folder`, with one row per case and metric.

    Several directories, a list of them or a dict from names to them give one table with the additional
    columns `run`, `machine`, `commit` and `started`. With `wide`, there is one row per run and case, and one
    column per metric, with its interval in the columns that end in `_low` and `_high`.

    With `group_by`, each prompt group has its own rows; `prompt_group` is empty in the overall rows.
    """
    table = _load_tables(folder, other_directories, _load_results)
    return _pivot_to_wide(table) if wide else table


def read_samples(folder: RunDirectories, *other_directories: PathLike) -> pd.DataFrame:
    """Return `samples.csv`, with one row per raw measurement, its case's settings and its prompt group.

    Directories are given as for `read`.
    """
    return _load_tables(folder, other_directories, _load_samples)


def _load_tables(
    directories: RunDirectories,
    other_directories: tuple[PathLike, ...],
    load_table: Callable[[Path, bool], pd.DataFrame],
) -> pd.DataFrame:
    """Concatenate `load_table(directory, with_origin)` over all directories."""
    if isinstance(directories, str | os.PathLike):
        if not other_directories:
            path = resolve_run_directory(directories)
            table = load_table(path, False)
            table.attrs["folder"] = str(path.absolute())
            return table
        directories = [directories]
    if isinstance(directories, Mapping):
        paths_by_name = {**directories, **_assign_run_names(other_directories)}
    else:
        paths_by_name = _assign_run_names([*directories, *other_directories])
    if not paths_by_name:
        raise UsageError("no directory was given; name at least one that `run` wrote")
    tables = []
    for name, directory in paths_by_name.items():
        table = load_table(resolve_run_directory(directory), True)
        table.insert(0, "run", pd.Series(name, index=table.index, dtype="str"))
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def _assign_run_names(directories: Iterable[PathLike]) -> dict[str, Path]:
    """Deduplicate `directories`, and name them by the fewest trailing path components that are unique."""
    unique_paths: dict[Path, Path] = {}
    for directory in directories:
        unique_paths.setdefault(resolve_run_directory(directory).resolve(), expand_user(directory).absolute())
    depth = 1
    while True:
        paths_by_name = {Path(*path.parts[-depth:]).as_posix(): path for path in unique_paths.values()}
        if len(paths_by_name) == len(unique_paths):
            return paths_by_name
        depth += 1


def _load_results(directory: Path, with_origin: bool) -> pd.DataFrame:
    if with_origin and not is_multi_run_report(directory):  # such a report already has the origin columns
        reader = RunReader(directory)
        return _parse_start_times(reader.results.assign(**reader.origin))
    return _parse_start_times(read_results_table(directory))


def _load_samples(directory: Path, with_origin: bool) -> pd.DataFrame:
    if is_multi_run_report(directory):
        raise UsageError(
            f"{directory} is a report of several runs, without their samples; name the run directories"
        )
    reader = RunReader(directory)
    cases = reader.results[_CASE_COLUMNS].drop_duplicates("case")
    samples = reader.samples.astype({"case": "str", "metric": "str", "sample": "Int64", "step": "Int64"})
    table = cases.merge(samples, on="case")
    table["prompt_group"] = pd.Series("", index=table.index, dtype="str")
    for record in reader.run.cases:
        if record.prompt_groups:
            # A value that was measured once for the case has no sample, and is in no prompt group.
            sample_indices = table["sample"][table["case"] == record.id].dropna()
            table.loc[sample_indices.index, "prompt_group"] = sample_indices.map(record.get_prompt_group)
    return _parse_start_times(table.assign(**reader.origin)) if with_origin else table


def _parse_start_times(table: pd.DataFrame) -> pd.DataFrame:
    if "started" in table:
        table["started"] = pd.to_datetime(table["started"], utc=True, format="ISO8601").dt.as_unit("us")
    return table


def _pivot_to_wide(table: pd.DataFrame) -> pd.DataFrame:
    """Pivot the metrics of `table` into columns.

    The key has the case id, because pandas would drop every row that has an empty setting in its key.
    """
    keys = [name for name in ("run", *ORIGIN_COLUMNS, "case", "prompt_group") if name in table]
    long_table = table.assign(row=table.groupby(keys, sort=False).ngroup())
    # The note of a missing metric has the reason before the case's note, so the shortest note is the case's.
    by_note_length = long_table.sort_values("note", key=lambda notes: notes.str.len(), kind="stable")
    cases = by_note_length.drop_duplicates("row").set_index("row").sort_index()
    values = long_table.pivot(index="row", columns="metric", values=list(_WIDE_SUFFIXES))
    metric_columns = {
        f"{metric}{suffix}": values[column, metric]
        for metric in long_table["metric"].unique()
        for column, suffix in _WIDE_SUFFIXES.items()
    }
    cases = cases.drop(columns=["metric", "unit", *_WIDE_SUFFIXES])
    wide_table = cases.join(pd.DataFrame(metric_columns)).reset_index(drop=True)
    wide_table.attrs = table.attrs
    return wide_table
