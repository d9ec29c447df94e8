"""Reading and validating the files of a result directory."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel, ValidationError

from nextword_bench.errors import UsageError
from nextword_bench.measurement.measurements import Measurement
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.results import csv_format
from nextword_bench.results.output_directory import SOURCES_FILE
from nextword_bench.results.schema import FORMAT_VERSION, CaseRecord, Run

_MACHINE_UNITS = {"cores": " cores", "memory_gb": " GB"}


class RunReader:
    """A run in a result directory. `samples.csv` is read on first use.

    `results` is the table in `results.csv`, and `estimates` has its overall values by case id and metric.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = read_run(path)
        self.results = _read_results(path, self.run)
        self._estimates_by_prompt_group = _index_estimates(self.results)
        self.estimates = self._estimates_by_prompt_group.get("", {})
        self.records = {record.id: record for record in self.run.cases}
        self.cases_by_workload = self.run.group_cases(lambda case: case.workload_key)
        missing_ids = {
            record.id for record in self.run.cases if record.status == "ok"
        } - self.estimates.keys()
        if missing_ids:
            raise _make_corrupt_file_error(path / "results.csv", f"it lacks the case {min(missing_ids)}")

    @cached_property
    def digest(self) -> str:
        """The digest of `run.json`, which is equal for all copies of the run."""
        return compute_run_digest((self.path / "run.json").read_bytes())

    @cached_property
    def machine(self) -> str:
        """A description of the machine. It identifies the machine, because a run stores no host name."""
        return ", ".join(f"{value}{_MACHINE_UNITS.get(key, '')}" for key, value in self.run.machine.items())

    @property
    def origin(self) -> dict[str, str]:
        """The values of the columns that distinguish this run's rows from those of other runs."""
        commit = self.run.git_commit or ""
        if commit and self.run.git_dirty:
            commit += "-dirty"  # as in `git describe`
        values = self.machine, commit, self.run.started.isoformat()
        return dict(zip(csv_format.ORIGIN_COLUMNS, values, strict=True))

    @cached_property
    def samples(self) -> pd.DataFrame:
        """The rows of `samples.csv` that belong to finished cases."""
        return _read_sample_table(self.path, self.run)

    def read_sample_bytes(self) -> bytes:
        """Return the committed part of `samples.csv`, or raise UsageError if the file is truncated."""
        return read_committed_samples(self.path, self.run)

    def select_measurements(self, record: CaseRecord, metric: str) -> pd.DataFrame:
        """Return the rows of `samples` for `metric` from which the metrics of `record` were derived."""
        return self.samples.take(self._row_indices.get((record.group_index, record.id, metric), []))

    def get_sample_values(self, group_index: int | None, case_id: str, metric: str) -> dict[int, float]:
        """Return the values, by sample index, of a `metric` that has one per sample, such as the latency."""
        row_indices = self._row_indices.get((group_index, case_id, metric), [])
        sample_indices = self._column_arrays["sample"][row_indices].tolist()
        values = self._column_arrays["value"][row_indices].tolist()
        return dict(zip(map(int, sample_indices), values, strict=True))

    def get_prompt_group_estimates(self, record: CaseRecord, prompt_group: str) -> dict[str, Estimate]:
        """Return the estimates, by metric, from the samples of `record` that are in `prompt_group`."""
        return self._estimates_by_prompt_group.get(prompt_group, {}).get(record.id, {})

    def get_case_values(self, record: CaseRecord) -> dict[str, float]:
        """Return the measurements, by metric, that were taken once for the case rather than per sample."""
        return self._case_values.get((record.group_index, record.id), {})

    def get_metric_values(self, record: CaseRecord) -> dict[str, float]:
        """Return the per-case measurements and the point estimates of the derived metrics, by metric."""
        point_estimates = {metric: estimate.value for metric, estimate in self.estimates[record.id].items()}
        return self.get_case_values(record) | point_estimates

    @cached_property
    def _row_indices(self) -> dict[Any, Any]:
        return self.samples.groupby([csv_format.GROUP_COLUMN, "case", "metric"], observed=True).indices

    @cached_property
    def _column_arrays(self) -> dict[str, Any]:
        return {name: self.samples[name].to_numpy() for name in ("sample", "value")}

    @cached_property
    def _case_values(self) -> dict[tuple[int | None, str], dict[str, float]]:
        values: dict[tuple[int | None, str], dict[str, float]] = {}
        rows = self.samples.loc[
            self.samples["sample"].isna(), [csv_format.GROUP_COLUMN, "case", "metric", "value"]
        ]
        for group_index, case_id, metric, value in rows.to_numpy().tolist():
            values.setdefault((group_index, case_id), {})[metric] = value
        return values


def compute_run_digest(run_json: bytes) -> str:
    """Return a short digest of the contents of a `run.json`."""
    return hashlib.sha256(run_json).hexdigest()[:16]


def is_multi_run_report(directory: Path) -> bool:
    """Return whether `report` built `directory` from several runs, so that it has no `run.json`."""
    return (directory / SOURCES_FILE).exists() and not (directory / "run.json").exists()


def read_json[M: BaseModel](model_class: type[M], path: Path) -> M:
    """Parse the JSON file at `path` as `model_class`.

    Its `format` key is checked first, because the rest of a later release's file may have any structure.
    """
    with _translate_read_errors(path):
        data = json.loads(path.read_bytes())
        format_version = data.get("format", FORMAT_VERSION)
        if format_version <= FORMAT_VERSION:
            return model_class.model_validate(data)
    raise UsageError(
        f"{path} has format {format_version}, and this release reads up to {FORMAT_VERSION}; "
        "upgrade nextword-bench"
    )


def read_run(directory: Path) -> Run:
    """Parse the `run.json` in `directory`."""
    if not (directory / "run.json").is_file():
        raise UsageError(f"{directory} holds no run (it has no run.json); name a directory that `run` wrote")
    return read_json(Run, directory / "run.json")


def read_results_table(directory: Path) -> pd.DataFrame:
    """Parse the `results.csv` in `directory`. In a report of several runs it includes the origin columns."""
    return _read_results(directory, None if is_multi_run_report(directory) else read_run(directory))


def read_committed_samples(directory: Path, run: Run) -> bytes:
    """Return the prefix of the `samples.csv` in `directory` that belongs to the finished cases of `run`."""
    path = directory / "samples.csv"
    with _translate_read_errors(path):
        data = path.read_bytes()
    if data.startswith(csv_format.SAMPLES_HEADER.replace(b"\n", b"\r\n")):  # checked out by git on Windows
        data = data.replace(b"\r\n", b"\n")
    if run.samples_bytes and not data.startswith(b"\n", run.samples_bytes - 1):
        raise _make_corrupt_file_error(path, "it is truncated, or was edited")
    return data[: run.samples_bytes]


def read_measurements(directory: Path, run: Run) -> dict[tuple[int | None, str], list[Measurement]]:
    """Return the measurements of the finished cases of `run`, by group index and case id."""
    table = _read_sample_table(directory, run)
    columns = (table[name].tolist() for name in csv_format.SAMPLE_COLUMNS)
    measurements: dict[tuple[int | None, str], list[Measurement]] = {}
    with _translate_read_errors(directory / "samples.csv"):
        for group_index, case_id, sample, step, metric, value in zip(*columns, strict=True):
            measurement = Measurement(metric, value, _parse_index(sample), _parse_index(step))
            measurements.setdefault((group_index, case_id), []).append(measurement)
    return measurements


def _parse_index(value: float) -> int | None:
    return None if math.isnan(value) else int(value)


def _read_sample_table(directory: Path, run: Run) -> pd.DataFrame:
    data = read_committed_samples(directory, run)
    with _translate_read_errors(directory / "samples.csv"):
        return csv_format.parse_sample_table(data)


def _read_results(directory: Path, run: Run | None) -> pd.DataFrame:
    """Parse `results.csv` and check it against `run`, which is None for a report of several runs."""
    path = directory / "results.csv"
    with _translate_read_errors(path):
        if path.read_bytes().endswith(b"\n"):
            table = csv_format.parse_results(path, () if run else csv_format.ORIGIN_COLUMNS)
            if run is None or _has_all_rows(table, run):
                return table
    raise _make_corrupt_file_error(path, "it is truncated")


def _has_all_rows(results: pd.DataFrame, run: Run) -> bool:
    finished_count = sum(record.status is not None for record in run.cases)
    return len(results) >= run.results_rows and results.case.nunique() >= finished_count


def _index_estimates(results: pd.DataFrame) -> dict[str, dict[str, dict[str, Estimate]]]:
    """Return the values in `results` by prompt group, case id and metric."""
    estimates: dict[str, dict[str, dict[str, Estimate]]] = {}
    columns = (results[name].tolist() for name in ("prompt_group", "case", "metric", "value", "low", "high"))
    for prompt_group, case_id, metric, value, low, high in zip(*columns, strict=True):
        if not math.isnan(value):
            estimate = Estimate(value) if math.isnan(low) else Estimate(value, low, high)
            estimates.setdefault(prompt_group, {}).setdefault(case_id, {})[metric] = estimate
    return estimates


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Convert an error in reading or parsing the file at `path` into a UsageError."""
    try:
        yield
    except ValidationError as error:
        raise _make_corrupt_file_error(path, "{loc}: {msg}".format_map(error.errors()[0])) from None
    except OSError as error:
        raise _make_corrupt_file_error(path, error.strerror or str(error)) from None
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise _make_corrupt_file_error(path, str(error)) from None


def _make_corrupt_file_error(path: Path, cause: str) -> UsageError:
    first_line = cause.partition("\n")[0]
    return UsageError(f"{path} is corrupt ({first_line}); copy the directory again, or repeat the run")
