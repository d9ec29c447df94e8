"""Writing a run to its result directory.

A case is saved as soon as it finishes. `run.json` is written last and determines which rows are committed.
"""

import hashlib
import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from nextword_bench.errors import UsageError
from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.results import csv_format
from nextword_bench.results.aggregation import build_result_rows
from nextword_bench.results.output_directory import (
    REPORTS_DIRECTORY,
    check_result_directory,
    create_result_directory,
    update_latest_link,
)
from nextword_bench.results.reader import read_committed_samples, read_measurements, read_run
from nextword_bench.results.schema import CaseRecord, Run
from nextword_bench.system.filesystem import check_writable, translate_write_errors, write_atomically

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_COPY_ADVICE = ", or copy it elsewhere and give that as --out"


def read_resumable_run(directory: Path) -> Run:
    """Return the run in `directory`, after checking that its samples are intact and that it is writable."""
    run = read_run(directory)
    read_committed_samples(directory, run)
    check_writable(directory, _COPY_ADVICE)
    return run


class RunWriter:
    """A context manager that appends cases to a run. It locks the directory against concurrent runs.

    `samples` has the saved measurements by group index and case id.
    """

    def __init__(self, path: Path, run: Run) -> None:
        self.path = path
        self.run = run
        self.saved_case_count = 0
        self._cases_by_workload = run.group_cases(lambda case: case.workload_key)
        self._result_rows: dict[str, tuple[int, bytes]] = {}  # the row count and CSV text, by case id
        self._write_error: UsageError | None = None
        with ExitStack() as stack:
            self._acquire_lock(stack)
            committed_bytes = read_run(path).samples_bytes if (path / "run.json").exists() else 0
            if committed_bytes != run.samples_bytes:
                raise UsageError(f"another run has just written to {path}; try again")
            self.samples = read_measurements(path, run) if committed_bytes else {}
            sample_data = read_committed_samples(path, run) if committed_bytes else csv_format.SAMPLES_HEADER
            write_atomically(path / "samples.csv", sample_data)  # drops the rows of an interrupted commit
            self._samples_file = stack.enter_context((path / "samples.csv").open("ab", buffering=0))
            self._commit_changes(b"", run.cases)
            self._exit_stack = stack.pop_all()

    @classmethod
    def create(cls, path: Path | None, run: Run) -> Self:
        """Start `run` in `path`. For None, use a new dated directory and point `reports/latest` to it."""
        check_result_directory(path)
        run.source_digest = _compute_source_digest()
        with translate_write_errors(path or REPORTS_DIRECTORY):
            writer = cls(create_result_directory(path), run)
            if path is None:
                update_latest_link(writer.path)
        return writer

    @classmethod
    def resume(cls, path: Path, planned_run: Run) -> Self:
        """Reopen the run in `path`, and replace its unfinished and failed cases with `planned_run`'s."""
        run = read_run(path)
        planned_run.source_digest = _compute_source_digest()
        if conflict := run.find_resume_conflict(planned_run):
            raise UsageError(
                f"cannot resume {path}: {conflict}; undo that, or start a new run in another --out"
            )
        planned_records = {record.id: record for record in planned_run.cases}
        retry_ids = _find_cases_to_retry(run)
        run.cases = [planned_records[record.id] if record.id in retry_ids else record for record in run.cases]
        for record in run.cases:
            record.case = planned_records[record.id].case  # it includes the fields that are not stored
        run.suite = planned_run.suite
        has_tree_changed = (run.git_commit, run.git_dirty) != (planned_run.git_commit, planned_run.git_dirty)
        if has_tree_changed and retry_ids and run.git_commit:
            run.git_dirty = True  # the retried cases are not measured on that commit's tree
        with translate_write_errors(path, _COPY_ADVICE):
            return cls(path, run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.close()

    def allocate_group_index(self) -> int:
        """Return a group index, counted from 1, that is above those of all saved samples."""
        return 1 + max((group_index or 0 for group_index, _ in self.samples), default=0)

    def save_case(self, group_index: int, record: CaseRecord, measurements: MeasurementSet) -> None:
        """Commit `record` and its `measurements`, and update the speedups of cases with the same workload."""
        if measurements.values:
            record.group_index = record.group_index or group_index
            self.samples[group_index, record.id] = measurements.values
        if record.case.has_private_text and not self.run.suite.save_text:
            record.omit_text()
        with self._stop_on_write_error():
            sample_rows = csv_format.format_samples(group_index, record.id, measurements.values)
            self._commit_changes(sample_rows, self._cases_by_workload[record.case.workload_key])

    def write_file(self, name: str, data: bytes) -> None:
        """Write `data` atomically to the file `name` in the run's directory."""
        with self._stop_on_write_error():
            write_atomically(self.path / name, data)

    @contextmanager
    def _stop_on_write_error(self) -> Iterator[None]:
        """Translate a write error, and raise it again on every later write.

        After an error `samples.csv` may end in a partial row, which a later commit would count as valid.
        """
        if self._write_error is not None:
            raise self._write_error
        advice = f", then continue with: nextword-bench run --resume --out {shlex.quote(str(self.path))}"
        try:
            with translate_write_errors(self.path, advice):
                yield
        except UsageError as error:
            self._write_error = error
            raise

    def _acquire_lock(self, stack: ExitStack) -> None:
        lock_path = self.path / ".lock"
        try:
            stack.enter_context(FileLock(lock_path, timeout=0))
        except Timeout:
            raise UsageError(f"another run is writing to {self.path}; wait for it, or stop it") from None
        stack.callback(_remove_lock_file, lock_path)

    def _commit_changes(self, sample_rows: bytes, changed_records: list[CaseRecord]) -> None:
        """Append `sample_rows`, derive the metrics of `changed_records`, and rewrite the other two files."""
        while sample_rows:
            written_bytes = self._samples_file.write(sample_rows)
            sample_rows = sample_rows[written_bytes:]
        os.fsync(self._samples_file.fileno())
        self.run.samples_bytes = self._samples_file.tell()

        for record in changed_records:
            if record.status:
                workload_records = self._cases_by_workload[record.case.workload_key]
                baseline = self.run.get_baseline_decoder(record.case)
                rows = build_result_rows(record, workload_records, baseline, self.samples)
                self._result_rows[record.id] = len(rows), csv_format.format_results(rows)
        finished = [
            self._result_rows[record.id] for record in self.run.cases if record.id in self._result_rows
        ]
        self.run.results_rows = sum(row_count for row_count, _ in finished)
        results_text = csv_format.format_results_header() + b"".join(text for _, text in finished)
        write_atomically(self.path / "results.csv", results_text)
        write_atomically(self.path / "run.json", self.run.to_json())
        self.saved_case_count = len(finished)


def _find_cases_to_retry(run: Run) -> set[str]:
    """Return the ids of the unfinished and failed cases, and of the cases whose baseline failed."""
    workloads_without_baseline = {
        record.case.workload_key
        for record in run.cases
        if record.status == "failed" and record.case.decoder == run.get_baseline_decoder(record.case)
    }
    return {
        record.id
        for record in run.cases
        if record.status in (None, "failed")
        or (record.status == "ok" and record.case.workload_key in workloads_without_baseline)
    }


def _compute_source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _remove_lock_file(path: Path) -> None:
    with suppress(OSError):  # Windows cannot remove a locked file; there, filelock removes it on release
        path.unlink()
