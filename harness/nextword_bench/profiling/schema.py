"""The schema of `profile.json`, whose parts are also what the profiling workers return."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from nextword_bench.results.schema import FORMAT_VERSION, CaseRecord, StoredModel, get_timestamp

# "pick" is token selection: logits processing and sampling. "tensor" is other work on large tensors.
Phase = Literal["prefill", "forward", "draft", "pick", "cache", "tensor", "python"]
OPTIONAL_PHASES: tuple[Phase, ...] = ("draft", "tensor")  # omitted if no time is spent in them
CostKind = Literal["operator", "function"]

PHASE_SUM_TOLERANCE = 0.05  # relative difference between the sum of the phases and the latency
MAX_TRACED_TOKENS = 128  # under torch.profiler, which stores about 2,000 events per token
MAX_TRACED_LINES = 20_000  # line events per function; tracing a loop over the vocabulary would take minutes


def get_token_limit(kind: CostKind, new_tokens: int) -> int | None:
    """Return the number of tokens to generate under the profiler for `kind`, or None for all `new_tokens`."""
    return MAX_TRACED_TOKENS if kind == "operator" and new_tokens > MAX_TRACED_TOKENS else None


class Cost(StoredModel):
    """The cost of one operator or function in one call of the decoder."""

    call_count: Annotated[float, Field(alias="calls")] = 0
    self_ms: Annotated[float, Field(alias="own_ms")] = 0  # without the operators or Python functions it calls
    total_ms: float = 0
    # Equal to `self_ms`, except that a guard adds the time in library code to its non-library caller.
    attributed_ms: Annotated[float, Field(alias="charged_ms")] = 0


Costs = dict[str, Cost]  # by the name of the operator or function


class PhaseBreakdown(StoredModel):
    """The phases of instrumented calls, and the latency of as many uninstrumented calls."""

    phases_ms: dict[Phase, float]  # empty if the model's forward passes cannot be detected
    latency_ms: Annotated[float, Field(alias="whole_ms")]
    latency_samples_ms: Annotated[list[float], Field(alias="calls_ms")]
    gap_low: float | None = None  # the 95% confidence interval of `gap`
    gap_high: float | None = None

    @property
    def gap(self) -> float:
        """The relative difference between the sum of the phases and the latency."""
        return sum(self.phases_ms.values()) / self.latency_ms - 1

    @property
    def is_within_tolerance(self) -> bool:
        return abs(self.gap) <= PHASE_SUM_TOLERANCE

    @property
    def is_conclusive(self) -> bool:
        """Whether the confidence interval of `gap` lies entirely inside or outside the tolerance."""
        if self.gap_low is None or self.gap_high is None:
            return False
        bounds = (-PHASE_SUM_TOLERANCE, PHASE_SUM_TOLERANCE)
        return not any(self.gap_low <= bound <= self.gap_high for bound in bounds)


class LineMemory(StoredModel):
    """The change in resident memory at one source line."""

    number: int
    source: str
    hit_count: Annotated[int, Field(alias="hits")]
    # The maximum over the line's executions, including the functions that it calls.
    increment_mb: Annotated[float, Field(alias="rise_mb")]
    # The maximum after the line, relative to the start of the call.
    max_resident_mb: Annotated[float, Field(alias="highest_mb")]


class FunctionMemory(StoredModel):
    """The line-by-line memory profile of one function."""

    function: str
    lines: list[LineMemory]  # only those that were executed
    is_user_code: Annotated[bool, Field(alias="users")]  # neither in this package nor in a library
    is_truncated: Annotated[bool, Field(alias="cut_short")]  # it exceeded `MAX_TRACED_LINES`


class MemoryProfile(StoredModel):
    """The memory usage of one call of the decoder."""

    # These two are measured as under `run`. If they are None, `note` has the reason.
    model_mb: float | None
    peak_mb: float | None
    timeline: list[tuple[float, float]]  # ms since the start of the call, and resident MB relative to it
    functions: Annotated[list[FunctionMemory], Field(alias="listings")]
    note: str = ""

    @property
    def total_mb(self) -> float | None:
        """The memory of the loaded model and decoder, plus the peak of a call."""
        return None if self.model_mb is None or self.peak_mb is None else self.model_mb + self.peak_mb


class CaseProfile(StoredModel):
    """The profile of one case. Only `record` is set if the case failed or was skipped."""

    record: CaseRecord
    breakdown: Annotated[PhaseBreakdown | None, Field(alias="split")] = None
    costs: dict[CostKind, Costs] = Field(default_factory=dict)
    # The operators and functions whose cost differs significantly from the first decoder's on the workload.
    significant_names: Annotated[list[str], Field(alias="clear")] = Field(default_factory=list)
    memory: MemoryProfile | None = None
    trace_file: Annotated[str, Field(alias="trace")] = ""
    is_compiled: Annotated[bool, Field(alias="compiled")] = False  # by torch.compile


class Profile(StoredModel):
    """The contents of `profile.json`."""

    format: int = FORMAT_VERSION
    finished: datetime = Field(default_factory=get_timestamp)
    command: str
    environment: Annotated[dict[str, str | int], Field(alias="facts")]  # the machine and library versions
    cases: list[CaseProfile]
