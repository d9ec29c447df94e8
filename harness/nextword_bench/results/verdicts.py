"""The schema of `verdicts.json`, and the rules by which `guard` and `compare` reach their verdicts."""

import math
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from nextword_bench.config.case import Case
from nextword_bench.config.metrics import (
    DEFAULT_TIME_THRESHOLD,
    REGRESSION_RULES,
    TIME_METRICS,
    is_recorded_metric,
)
from nextword_bench.config.thresholds import RegressionLimits
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.results.schema import FORMAT_VERSION, CaseRecord, RedactedText, StoredModel, get_timestamp

# In descending order of severity.
VerdictKind = Literal[
    "regressed", "base_failed", "missing", "inconclusive", "accepted", "new", "improved", "ok", "unchanged"
]
MetricValues = Mapping[str, float]

STATUS_METRIC = "status"  # the metric of a verdict on a case's status
# The stored metric of a verdict on a budget is the metric's name followed by one of these.
_MIN_BUDGET_SUFFIX = " at least"
_MAX_BUDGET_SUFFIX = " at most"
_RATIO_TOLERANCE = 0.001  # the precision with which a change is shown

_OptionalCount = Annotated[int | None, Field(exclude_if=lambda count: count is None)]


class Verdict(StoredModel, validate_assignment=True):
    """The result of comparing one metric of one case with the base, or with a budget."""

    case: str
    metric: str
    base: float | None = None
    new: float | None = None
    ratio: float | None = None  # new / base, unless `is_adjusted`
    low: float | None = None
    high: float | None = None
    verdict: VerdictKind
    note: RedactedText = ""
    broken: bool = False  # the new revision fails or mismatches, regardless of the base
    # The base has the case, and the new revision no longer runs it.
    is_removed: bool = Field(default=False, exclude_if=lambda is_removed: not is_removed)
    # The distinct prompts and the timed calls of each revision on which a time verdict rests.
    prompt_count: _OptionalCount = None
    call_count: _OptionalCount = None
    trial_count: _OptionalCount = None  # the pairs of processes that made those calls

    @property
    def is_budget(self) -> bool:
        """Whether `base` is a budget from the suite rather than the base revision's value."""
        return self.metric.endswith((_MIN_BUDGET_SUFFIX, _MAX_BUDGET_SUFFIX))

    @property
    def is_adjusted(self) -> bool:
        """Whether `ratio` is corrected for machine drift, and so is not that of `new` to `base`."""
        if not (self.ratio and self.base and self.new):
            return False
        return abs(self.new / self.base - self.ratio) > _RATIO_TOLERANCE

    def is_failure(self, strict: bool) -> bool:
        """Return whether this verdict fails the comparison. With `strict`, undecided verdicts fail too."""
        if self.is_removed:
            return self.verdict != "accepted"
        is_undecided = self.verdict in ("base_failed", "missing", "inconclusive")
        return self.broken or self.verdict == "regressed" or (strict and is_undecided)


class HotspotDelta(StoredModel):
    """A function or operator whose time increased in a regressed case. Values are per profiled call."""

    case: str
    kind: Literal["function", "operator"]
    name: RedactedText  # for example `check (mine.py)` or `aten::sort`
    base_ms: float  # 0, like `base_calls`, if the base never runs it
    new_ms: float
    base_calls: float
    new_calls: float


class Comparison(StoredModel, BaseModel, validate_assignment=True):
    """The contents of `verdicts.json`."""

    format: int = FORMAT_VERSION
    finished: datetime = Field(default_factory=get_timestamp)
    base: str
    new: str
    command: str = ""  # the command line that repeats the comparison
    strict: bool
    verdicts: list[Verdict]
    # The settings of the cases by id, from which a report derives their labels.
    cases: dict[str, Case] = Field(default={}, exclude_if=lambda cases: not cases)
    notes: Annotated[list[RedactedText], Field(alias="remarks")] = []
    # For every case, its functions and then its operators, both in descending order of their increase.
    hotspot_deltas: Annotated[list[HotspotDelta], Field(alias="growth")] = []
    # The machine and the library versions of "base" and "new".
    environments: Annotated[dict[str, dict[str, str | int]], Field(alias="facts")] = {}
    imported: dict[str, list[str]] = {}  # the files that "base" and "new" imported from their checkouts

    @property
    def compared_case_count(self) -> int:
        """The number of cases in which a metric was compared with the base, or whose status regressed."""
        case_ids = {
            verdict.case
            for verdict in self.verdicts
            if verdict.verdict in ("ok", "improved", "regressed", "accepted")
            and not verdict.is_removed
            and verdict.metric in (STATUS_METRIC, *REGRESSION_RULES)
        }
        return len(case_ids)

    @property
    def has_checked_case(self) -> bool:
        """Whether at least one case was compared with the base, or is known to be unchanged."""
        is_any_unchanged = any(verdict.verdict == "unchanged" for verdict in self.verdicts)
        return self.compared_case_count > 0 or is_any_unchanged

    @property
    def passed(self) -> bool:
        """Whether at least one case was checked and no verdict is a failure."""
        has_failure = any(verdict.is_failure(self.strict) for verdict in self.verdicts)
        return self.has_checked_case and not has_failure


def classify_time_ratio(ratio: Estimate, threshold: float) -> VerdictKind:
    """Classify `ratio`, the new time over the base time. `threshold` is the tolerated relative slowdown."""
    if ratio.low is None or ratio.high is None:
        return "inconclusive"
    if ratio.value > 1 + threshold:
        return "regressed" if ratio.low > 1 else "inconclusive"
    if ratio.value < 1 / (1 + threshold) and ratio.high < 1:
        return "improved"
    return "ok" if ratio.high < 1 + 2 * threshold else "inconclusive"


def compare_statuses(base: CaseRecord | None, new: CaseRecord | None) -> Verdict | None:
    """Return the verdict on a case's status, where None stands for a record that is absent.

    Return None if both records are comparable, or if both were skipped.
    """
    base_status, new_status = _get_effective_status(base), _get_effective_status(new)
    if base_status == new_status and new_status in ("ok", "skipped"):
        return None
    is_broken = new_status in ("failed", "mismatch")
    kind: VerdictKind
    if new_status in (None, "skipped"):
        kind = "missing"
    elif base is not None and base_status in ("failed", "mismatch"):
        kind = "new" if base.is_decoder_missing else "base_failed"
    elif is_broken and base_status is not None:
        kind = "regressed" if base_status == "ok" else "missing"
    else:
        kind = "new"

    notes = []
    if new_status != "ok":
        notes.append(_describe_status(new, "now"))
    if base_status != "ok":
        notes.append(_describe_status(base, "at the base"))
    record = new or base
    assert record is not None
    return Verdict(
        case=record.id, metric=STATUS_METRIC, verdict=kind, note="; ".join(notes), broken=is_broken
    )


def check_verified(record: CaseRecord) -> Iterator[Verdict]:
    """Yield an inconclusive verdict if the case's output could not be verified."""
    if record.status == "unverified":
        note = _describe_status(record, "now")
        yield Verdict(case=record.id, metric=STATUS_METRIC, verdict="inconclusive", note=note)


def compare_metrics(
    case_id: str, base: MetricValues, new: MetricValues, limits: RegressionLimits
) -> Iterator[Verdict]:
    """Yield a verdict on every guarded metric except times. These are repeatable, so need no interval."""
    for metric, rule in REGRESSION_RULES.items():
        base_value, new_value = base.get(metric), new.get(metric)
        if metric in TIME_METRICS or (base_value is None and new_value is None):
            continue
        verdict = Verdict(case=case_id, metric=metric, base=base_value, new=new_value, verdict="ok")
        if base_value is None:
            verdict.verdict, verdict.note = "new", "it could not be read at the base"
        elif new_value is None:
            verdict.verdict, verdict.note = "missing", "it could not be read now"
        elif metric == "perplexity" and base.get("vocabulary_size") != new.get("vocabulary_size"):
            verdict.verdict, verdict.note = "inconclusive", "the vocabularies differ"
        else:
            verdict.ratio = new_value / base_value if base_value else None
            degradation = base_value - new_value if rule.higher_is_better else new_value - base_value
            noise_floor = _compute_agreement_noise(base, new) if metric == "agreement" else rule.noise_floor
            tolerance = limits.get_threshold(metric, DEFAULT_TIME_THRESHOLD) * base_value
            if abs(degradation) > max(noise_floor, tolerance, 1e-9 * base_value):
                verdict.verdict = "regressed" if degradation > 0 else "improved"
        yield verdict


def check_budgets(
    case_id: str, new: MetricValues, limits: RegressionLimits, missing: Mapping[str, str]
) -> Iterator[Verdict]:
    """Yield a verdict on every budget in `limits`.

    `missing` gives, by metric, why a measurement could not be taken. A budget on such a metric fails.
    """
    bounds = (_MIN_BUDGET_SUFFIX, -1, limits.at_least), (_MAX_BUDGET_SUFFIX, 1, limits.at_most)
    for suffix, sign, budgets in bounds:
        for metric, budget in budgets.items():
            value = new.get(metric)
            verdict = Verdict(case=case_id, metric=metric + suffix, base=budget, new=value, verdict="ok")
            if value is None and metric in missing:
                verdict.verdict, verdict.broken = "missing", True
                verdict.note = f"the budget cannot be checked: {missing[metric]}"
            elif value is None and is_recorded_metric(metric):
                verdict.verdict, verdict.broken = "missing", True
                verdict.note = f"the budget cannot be checked: no timed call recorded {metric!r}"
            elif value is None:
                verdict.verdict, verdict.note = "missing", "this case has no such measurement"
            elif sign * (value - budget) > 0:
                verdict.verdict, verdict.note = "regressed", "it breaks the suite's budget"
            yield verdict


def _get_effective_status(record: CaseRecord | None) -> str | None:
    """Return the status with `unverified` counted as `ok`, or None if the case is absent or unfinished."""
    if record is None:
        return None
    return "ok" if record.is_comparable else record.status


def _describe_status(record: CaseRecord | None, revision_label: str) -> str:
    if record is None:
        return f"absent {revision_label}"
    if record.is_decoder_missing:
        return f"absent {revision_label}: {record.note}"
    description = f"{record.status or 'unfinished'} {revision_label}"
    return f"{description}: {record.note}" if record.note else description


def _compute_agreement_noise(base: MetricValues, new: MetricValues) -> float:
    """Return two standard errors of the difference in agreement.

    It is zero unless the decoder is inexact, in which case the revisions may be checked on different prompts.
    """
    variance = sum(
        values["agreement"] * (1 - values["agreement"]) / values["tokens_checked"] for values in (base, new)
    )
    return 2 * math.sqrt(variance)
