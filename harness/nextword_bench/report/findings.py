"""The conclusions that a report can state, as typed values without text. `messages` formats them."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import ClassVar, NamedTuple

from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.labels import CaseLabel
from nextword_bench.report.result_group import CaseResult, ResultGroup
from nextword_bench.results.schema import Run
from nextword_bench.results.verdicts import Comparison, HotspotDelta, Verdict


class Severity(StrEnum):
    """How a finding is highlighted. The values are CSS classes of `style.css`."""

    INFO = ""
    SUCCESS = "good"
    WARNING = "warn"
    ERROR = "bad"


class Statement(NamedTuple):
    """A formatted sentence, and how it is highlighted."""

    severity: Severity
    text: str


class SpeedupDirection(Enum):
    """What the confidence interval of a speed-up supports."""

    FASTER = auto()
    SLOWER = auto()
    NOT_SIGNIFICANT = auto()
    NO_INTERVAL = auto()


@dataclass(frozen=True)
class Speedup:
    """The speed of `result` relative to `baseline` on the same workload."""

    result: CaseResult
    baseline: CaseResult
    ratio: Estimate


def classify_speedup(ratio: Estimate) -> SpeedupDirection:
    """Compare the bounds of `ratio` with 1, at the two decimals with which they are shown."""
    if ratio.low is None or ratio.high is None:
        return SpeedupDirection.NO_INTERVAL
    if round(ratio.low, 2) > 1:
        return SpeedupDirection.FASTER
    if round(ratio.high, 2) < 1:
        return SpeedupDirection.SLOWER
    return SpeedupDirection.NOT_SIGNIFICANT


# Findings on the cases of one result group.


@dataclass(frozen=True)
class CaseNote:
    """Cases that have the same status and the same note."""

    group: ResultGroup
    results: list[CaseResult]

    @property
    def severity(self) -> Severity:
        is_error = self.results[0].record.status in ("failed", "mismatch")
        return Severity.ERROR if is_error else Severity.WARNING


@dataclass(frozen=True)
class CaseProblem:
    """The cases of one series that mismatched, failed or are unverified. All have the same status."""

    group: ResultGroup
    results: list[CaseResult]
    series_case_count: int

    @property
    def severity(self) -> Severity:
        return Severity.WARNING if self.results[0].record.status == "unverified" else Severity.ERROR


@dataclass(frozen=True)
class SpeedupFinding:
    """The speed-ups of one decoder over another. `result` is the first case, not the best one."""

    group: ResultGroup
    speedups: list[Speedup]
    # The decoder's other cases, by outcome.
    mismatch_count: int
    inexact_count: int
    unverified_count: int

    @property
    def result(self) -> CaseResult:
        return self.speedups[0].result

    @property
    def series(self) -> list[Speedup]:
        """The speed-ups of the cases that have the same decoder parameters as `result`."""
        label = self.result.decoder_label
        return [speedup for speedup in self.speedups if speedup.result.decoder_label == label]

    @property
    def severity(self) -> Severity:
        if self.mismatch_count or self.inexact_count or self.unverified_count or self.result.is_inexact:
            return Severity.WARNING
        is_faster = classify_speedup(self.speedups[0].ratio) is SpeedupDirection.FASTER
        return Severity.SUCCESS if is_faster else Severity.INFO


@dataclass(frozen=True)
class LatencyFinding:
    """The latency of one case, for a group that has nothing to compare."""

    severity: ClassVar = Severity.INFO
    group: ResultGroup
    result: CaseResult


@dataclass(frozen=True)
class SpeculationFinding:
    """The draft acceptance rate and the extra memory of a decoder that trades memory for speed."""

    severity: ClassVar = Severity.INFO
    group: ResultGroup
    result: CaseResult


@dataclass(frozen=True)
class TranslationFinding:
    """The case with the highest BLEU score, and the fastest or else the next best alternative."""

    severity: ClassVar = Severity.INFO
    group: ResultGroup
    candidates: ResultGroup
    result: CaseResult
    alternative: CaseResult | None
    is_alternative_fastest: bool
    is_significant: bool  # whether `result` scores significantly higher than `alternative`


@dataclass(frozen=True)
class AccuracyFinding:
    """The case with the highest top-3 accuracy, the next best model, and the fastest case."""

    severity: ClassVar = Severity.INFO
    group: ResultGroup
    result: CaseResult
    next_best: CaseResult | None
    difference: Estimate | None  # `result` minus `next_best`, paired by text block
    is_significant: bool
    fastest: CaseResult


@dataclass(frozen=True)
class DivergenceFinding:
    """A decoder's divergence from the float32 model at its longest context, and its cost there."""

    severity: ClassVar = Severity.INFO
    group: ResultGroup
    result: CaseResult
    baseline: CaseResult | None  # another decoder on the same workload


@dataclass(frozen=True)
class NoValidResult:
    """A group in which no case has both the status `ok` and a latency."""

    severity: ClassVar = Severity.ERROR


@dataclass(frozen=True)
class NothingMeasured:
    """A report without any other finding. `reason` is its most severe case note."""

    severity: ClassVar = Severity.WARNING
    reason: CaseNote | None


# Findings on the history of a result group.


@dataclass(frozen=True)
class MetricSeries:
    """One metric of one case across runs."""

    metric: str
    results: list[CaseResult]  # oldest first

    @property
    def relative_range(self) -> float:
        """The range divided by the maximum. It is only for ranking, since the runs were not interleaved."""
        values = [result[self.metric] for result in self.results]
        return 1 - min(values) / max(values) if max(values) > 0 else 0


@dataclass(frozen=True)
class SpeedupDecline:
    """The largest significant decrease of a speed-up from an earlier run to the latest."""

    severity: ClassVar = Severity.WARNING
    group: ResultGroup
    series: MetricSeries
    case_count: int  # cases with a significant decrease, including this one


@dataclass(frozen=True)
class Trend:
    """The series of speed-ups or latencies with the largest relative range."""

    severity: ClassVar = Severity.INFO
    group: ResultGroup
    series: MetricSeries
    case_count: int  # cases that have a series, including this one


# Findings on the runs that a report is built from. `run` is None if there is only one.


@dataclass(frozen=True)
class MissingShards:
    """A sharded run for which only some of the shards were provided."""

    severity: ClassVar = Severity.WARNING
    run: Run | None
    missing: list[int]
    present: list[int]
    shard_count: int


@dataclass(frozen=True)
class UnfinishedCases:
    """A run that ended before all of its cases had a status."""

    severity: ClassVar = Severity.WARNING
    run: Run | None
    unfinished_count: int
    case_count: int


@dataclass(frozen=True)
class MultipleMachines:
    """A report whose runs come from more than one machine."""

    severity: ClassVar = Severity.INFO
    machine_count: int


@dataclass(frozen=True)
class MergedShards:
    """A report of one run that was merged from its shards."""

    severity: ClassVar = Severity.INFO
    shard_count: int


@dataclass(frozen=True)
class MultipleRuns:
    """A report that combines more than one run."""

    severity: ClassVar = Severity.INFO
    run_count: int


# Findings on a comparison by `guard` or `compare`.


class ComparisonOutcome(Enum):
    """The overall result of a comparison, in order of precedence."""

    REGRESSED = auto()
    BASE_FAILED = auto()
    NOTHING_COMPARED = auto()
    CASE_FAILED = auto()
    REMOVED = auto()
    INCONCLUSIVE = auto()
    ALL_UNCHANGED = auto()
    NO_REGRESSION = auto()


@dataclass(frozen=True)
class ComparisonSummary:
    """The outcome of a comparison. `causes` has the verdicts behind a regression or a failure."""

    comparison: Comparison
    outcome: ComparisonOutcome
    causes: list[Verdict]

    @property
    def severity(self) -> Severity:
        has_base_failure = any(verdict.verdict == "base_failed" for verdict in self.comparison.verdicts)
        return Severity.INFO if self.comparison.passed and not has_base_failure else Severity.ERROR


@dataclass(frozen=True)
class VerdictAlert:
    """A verdict other than `ok` and `unchanged`."""

    verdict: Verdict
    case_label: CaseLabel
    severity: Severity


@dataclass(frozen=True)
class HotspotFinding:
    """The function and the operator whose time increased most in a case that became slower."""

    severity: ClassVar = Severity.ERROR
    case_label: CaseLabel
    deltas: list[HotspotDelta]


@dataclass(frozen=True)
class ComparisonNote:
    """A free-text note that is stored in `verdicts.json` and is shown unchanged."""

    severity: ClassVar = Severity.INFO
    note: str


type Highlight = (
    SpeedupFinding
    | LatencyFinding
    | SpeculationFinding
    | TranslationFinding
    | AccuracyFinding
    | DivergenceFinding
    | NoValidResult
)
type HistoryFinding = SpeedupDecline | Trend
type IncompleteRun = MissingShards | UnfinishedCases
type Notice = MultipleMachines | MergedShards | MultipleRuns | ComparisonNote
type ComparisonFinding = ComparisonSummary | VerdictAlert | HotspotFinding
type Finding = (
    Highlight
    | CaseNote
    | CaseProblem
    | NothingMeasured
    | HistoryFinding
    | IncompleteRun
    | Notice
    | ComparisonFinding
)
