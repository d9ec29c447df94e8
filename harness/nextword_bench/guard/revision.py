"""The two source revisions that a guard compares, and the results of one revision in one case."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from nextword_bench.benchmark.reference import ReferenceClient
from nextword_bench.benchmark.session import WorkerSession
from nextword_bench.measurement.case_runner import CaseRunner
from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.results.aggregation import derive_metric_values
from nextword_bench.results.schema import CaseRecord
from nextword_bench.tasks.loader import create_runner
from nextword_bench.tasks.protocol import CaseContext, Workload
from nextword_bench.workers.pool import WorkerPool
from nextword_bench.workers.source_checkout import SourceCheckout

type RevisionName = Literal["base", "new"]


@dataclass(frozen=True)
class Revision:
    """One version of the code under test: its source files, and the workers of its Python environment."""

    name: RevisionName
    checkout: SourceCheckout
    pool: WorkerPool

    def strip_checkout_path(self, text: str) -> str:
        """Return `text` with the paths inside the checkout made relative to it."""
        return text.replace(f"{self.checkout.directory}{os.sep}", "")


class RevisionFailedError(Exception):
    """A revision failed in a case. Its `CaseRecord` holds the cause."""


class RevisionRun:
    """One case on one revision: its worker session, and the results of all its trials."""

    def __init__(self, revision: Revision, record: CaseRecord, workload: Workload, timeout: float) -> None:
        self.revision = revision
        self.record = record  # has a status once the case has failed or has been verified
        self.workload = workload
        self.timeout = timeout
        self.session: WorkerSession[CaseRunner] = WorkerSession(
            revision.pool,
            partial(create_runner, record.case, revision.checkout),
            record,
            timeout,
            workload.memory_input,
        )
        self.outputs: dict[int, Any] = {}  # by sample
        self.times_ms: dict[str, list[float]] = {}  # by metric
        self.min_values: dict[str, float] = {}  # of the metrics that are measured once per worker
        self.scores = MeasurementSet()
        self.imported_files: list[str] = []

    def start_worker(self, for_memory_pass: bool = False) -> None:
        """Start a fresh worker, which loads the model and makes the first call."""
        with self.abort_on_failure():
            try:
                self.add_measurements(self.session.start(for_memory_pass))
            finally:
                self.record.revision = self.session.revision or self.record.revision
            self.imported_files = self.imported_files or self.session.runner.list_checkout_files()

    @contextmanager
    def abort_on_failure(self) -> Iterator[None]:
        """Record a failed worker call in `record`, and raise `RevisionFailedError` instead."""
        with self.session.record_failure():
            yield
        if self.session.has_failed:
            self.record.note = self.revision.strip_checkout_path(self.record.note)
            raise RevisionFailedError

    def create_context(self, reference: ReferenceClient) -> CaseContext:
        """Return what a task's driver needs to score and to verify this run."""
        return CaseContext(
            case=self.record.case,
            workload=self.workload,
            reference=reference.proxy,
            timeout=self.timeout,
            open_worker=self.session.open_worker,
            close_worker=self.session.close,
        )

    def add_measurements(self, measurements: MeasurementSet) -> None:
        """Keep the minimum of every metric over all workers, and the reasons for missing metrics."""
        self.record.missing = self.record.missing | measurements.missing
        for measurement in measurements.values:
            previous_minimum = self.min_values.get(measurement.metric, measurement.value)
            self.min_values[measurement.metric] = min(measurement.value, previous_minimum)

    def derive_metric_values(self) -> dict[str, float]:
        values = derive_metric_values(self.record.case, self.min_values, self.scores.values, self.times_ms)
        return values | {name: sums.mean for name, sums in self.session.diagnostics.recorded_sums.items()}

    def list_notes(self) -> list[str]:
        """Return the diagnostics of the timed calls, labeled with the case and the revision."""
        notes = self.session.diagnostics.to_measurements(self.record.case.threads).notes
        if self.revision.name == "new" and self.workload.note:  # both revisions have the same workload
            notes.append(self.workload.note)
        return [f"{self.record.id} ({self.revision.name}): {note}" for note in notes]
