"""The interface between the commands and a task.

A task is a row in `config/tasks.py` and a module in this package. The module defines a `Workload`, a
`CaseRunner` and a `TaskDriver`, and assigns the driver class to `DRIVER`. The parent process imports it, so
it must import torch only lazily.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from nextword_bench.config.case import Case
from nextword_bench.measurement.case_runner import CaseRunner
from nextword_bench.measurement.measurements import Measurement, MeasurementSet, average_by_sample
from nextword_bench.measurement.statistics import DerivedMetric, Estimate, estimate_median, estimate_quantile
from nextword_bench.verification.schema import VerificationResult
lazy from nextword_bench.verification.reference_worker import ReferenceWorker
lazy from nextword_bench.workers.pool import Worker

MIN_SAMPLES_FOR_P95 = 20

# An alias, because a dataclass evaluates the types of its fields, which would import torch.
type ReferenceProxy = ReferenceWorker


def format_data_id(source_name: str, texts: Sequence[str]) -> str:
    """Return `source_name` followed by a short hash of `texts`."""
    digest = hashlib.sha256("\0".join(texts).encode(errors="replace"))
    return f"{source_name}#{digest.hexdigest()[:8]}"


def clip_to_fraction(estimate: Estimate) -> Estimate:
    """Clip the value and the interval of `estimate` to the range from 0 to 1."""
    return estimate.map(lambda value: min(1.0, max(0.0, value)))


@dataclass(frozen=True)
class Workload[I = Any](ABC):
    """The inputs that all decoders of a case share."""

    data_id: str  # see `format_data_id`
    revision: str  # of the model
    size_bytes: int  # of the model
    seed: int
    attention_implementation: str = field(default="", kw_only=True)  # of the model
    memory_input: I = field(kw_only=True)  # the input of the first call and of the memory pass
    note: str = field(default="", kw_only=True)  # a caveat about the inputs, for the case's note
    prompt_groups: tuple[str, ...] = field(default=(), kw_only=True)  # the samples cycle through these

    @abstractmethod
    def get_input(self, sample: int) -> I:
        """Return the input for the index `sample`, which has no upper bound."""

    @property
    def distinct_input_count(self) -> int | None:
        """The number of distinct prompts, for a task whose runner refuses to repeat one."""
        return None


class ChunkMapper(Protocol):
    def __call__[C, T](
        self, function: Callable[[ReferenceWorker, Case, C], T], chunks: Sequence[C], /
    ) -> list[T]:
        """Apply `function` to each chunk in the reference workers of all ranks, and keep the order."""


@dataclass(frozen=True, kw_only=True)
class CaseContext[W: Workload = Any, R: CaseRunner = Any]:
    """The resources that `run` and `guard` provide to a driver for one case."""

    case: Case
    workload: W
    reference: ReferenceProxy
    timeout: float  # in seconds, for one call
    # Provides the running worker for `case` itself, or a new worker for a variant of it.
    open_worker: Callable[[Case], AbstractContextManager[Worker[R]]]
    close_worker: Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class RunContext[W: Workload = Any, R: CaseRunner = Any](CaseContext[W, R]):
    """The additional resources that only `run` provides."""

    report_progress: Callable[[float], None]  # takes the completed fraction of the case's scoring
    map_across_ranks: ChunkMapper


class TaskDriver[W: Workload = Any, R: CaseRunner = Any, O = Any](ABC):
    """The steps of a task that the parent process executes, in the order of their definition.

    `W` is the task's workload, `R` its runner and `O` the output of one call. A command creates one driver
    for planning and one for each group of cases, so a driver may cache results between its method calls.
    """

    runner_class: type[R]

    def check_inputs(self, cases: Sequence[Case]) -> None:  # noqa: B027
        """Raise UsageError, before any worker starts, if the input files of `cases` are invalid."""

    def select_inputs(  # noqa: B027
        self, cases: Sequence[Case], suite_cases: Sequence[Case], reference: ReferenceWorker
    ) -> None:
        """Select inputs that several workloads share. `suite_cases` are the task's cases in all shards."""

    @abstractmethod
    def build_workload(self, case: Case, reference: ReferenceWorker, max_samples: int) -> W:
        """Build the inputs of up to `max_samples` samples. UnsupportedError skips the case."""

    def is_malformed(self, output: O) -> bool:
        """Return whether `output` is invalid regardless of the reference's output."""
        return False

    def complete_outputs(self, context: RunContext[W, R], outputs: list[O]) -> MeasurementSet:
        """Append the outputs of any untimed calls that `run` must make before the memory pass."""
        return MeasurementSet()

    @abstractmethod
    def verify_outputs(
        self, context: CaseContext[W, R], outputs: Mapping[int, O], reference_outputs: Mapping[int, O]
    ) -> VerificationResult:
        """Verify `outputs`, by sample. `reference_outputs` is empty unless the reference was timed too."""

    def evaluate_outputs(
        self,
        context: RunContext[W, R],
        outputs: Sequence[O],
        measurements: MeasurementSet,
        result: VerificationResult,
    ) -> VerificationResult:
        """Add the quality measurements and notes of `run` to `result`, after the case's worker has closed."""
        return result

    def score_decoder(self, context: CaseContext[W, R]) -> MeasurementSet:
        """Measure quality for `guard`, in the case's own worker, since each checkout scores its own code."""
        return MeasurementSet()

    def summarize_output(self, output: O) -> object:
        """Return the part of `output` that two equivalent checkouts reproduce exactly."""
        return output

    def derive_timing_metrics(self, measurements: Sequence[Measurement]) -> Iterable[DerivedMetric]:
        """Derive metrics from the timed samples."""
        latencies_ms = list(average_by_sample(measurements, "latency_ms").values())
        yield "latency_ms", estimate_median(latencies_ms)
        latencies_ms += [
            measurement.value for measurement in measurements if measurement.metric == "warmup_ms"
        ]
        if len(latencies_ms) >= MIN_SAMPLES_FOR_P95:
            yield "latency_p95_ms", estimate_quantile(latencies_ms, 0.95)

    def derive_score_metrics(self, measurements: Sequence[Measurement]) -> Iterable[DerivedMetric]:
        """Derive the quality metrics that both `run` and `guard` report."""
        return ()
