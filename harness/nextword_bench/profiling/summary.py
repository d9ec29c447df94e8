"""The sentences that summarize a profile, in the terminal and on the page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple, get_args

from nextword_bench.config.case import Case
from nextword_bench.config.metrics import REGRESSION_RULES
from nextword_bench.decoders.specs import DECODERS
from nextword_bench.profiling.schema import (
    MAX_TRACED_TOKENS,
    PHASE_SUM_TOLERANCE,
    CaseProfile,
    Cost,
    CostKind,
    MemoryProfile,
    Phase,
    PhaseBreakdown,
    Profile,
)
from nextword_bench.report.findings import Severity, SpeedupDirection, Statement
from nextword_bench.report.formatting import format_count, format_number
from nextword_bench.report.labels import (
    DECODER_SETTINGS,
    SETTINGS,
    label_cases,
    omit_private_text,
    shorten_decoder_names,
)
from nextword_bench.report.time_comparison import compare_paired_latencies
from nextword_bench.system.percent import format_percent

PHASE_LABELS: dict[Phase, str] = {
    "prefill": "prefill",
    "forward": "forward",
    "draft": "draft passes",
    "pick": "token selection",
    "cache": "cache handling",
    "tensor": "other tensor work",
    "python": "Python overhead",
}
_SUMMARY_SETTINGS = (
    *("task", "model", "strategy", "device", "dtype"),
    *("threads", "batch", "prompt_tokens", "new_tokens"),
)
_MAX_SUMMARIZED_PHASES = 3
_MAX_STATUS_CASES = 3  # more would push the charts off a phone's first screen


class CostChange(NamedTuple):
    """The cost of one operator or function under the baseline and under another decoder."""

    name: str
    baseline: Cost
    other: Cost

    @property
    def difference_ms(self) -> float:
        return self.other.self_ms - self.baseline.self_ms


@dataclass(frozen=True)
class LabeledProfile:
    """A successfully profiled case, with a label that distinguishes it from the others."""

    label: str
    profile: CaseProfile
    breakdown: PhaseBreakdown
    memory: MemoryProfile

    @property
    def case(self) -> Case:
        return self.profile.record.case

    @property
    def operation(self) -> str:
        """The noun for what one latency measures, such as "call" or "prediction"."""
        return self.case.task_spec.operation

    @property
    def phase_fractions(self) -> dict[Phase, float]:
        """The fraction of the time that each phase takes, in descending order."""
        phases_ms = self.breakdown.phases_ms
        phases = sorted(phases_ms, key=lambda phase: -phases_ms[phase])
        return {phase: phases_ms[phase] / sum(phases_ms.values()) for phase in phases}


def label_profiles(profile: Profile) -> list[LabeledProfile]:
    """Return the profiled cases, labeled with their decoder and with the settings in which they differ."""
    cases = [item.record.case for item in profile.cases if item.breakdown and item.memory]
    varying_settings = [
        name
        for name in Case.model_fields
        if name not in ("decoder", "is_local_model") and len({getattr(case, name) for case in cases}) > 1
    ]
    decoder_names = shorten_decoder_names(case.decoder for case in cases)

    def format_label(case: Case) -> str:
        values = {name: case.get_setting(name) for name in varying_settings}
        settings = [_format_setting(name, value) for name, value in values.items() if value is not None]
        return ", ".join([decoder_names[case.decoder], *settings])

    return [
        LabeledProfile(format_label(omit_private_text(item.record.case)), item, item.breakdown, item.memory)
        for item in profile.cases
        if item.breakdown and item.memory
    ]


def pair_with_baselines(cases: Sequence[LabeledProfile]) -> list[tuple[LabeledProfile, LabeledProfile]]:
    """Return (baseline, other) pairs. The baseline is the first of `cases` with the same workload."""
    baselines: dict[Case, LabeledProfile] = {}
    pairs = []
    for labeled in cases:
        baseline = baselines.setdefault(labeled.case.workload_key, labeled)
        if baseline is not labeled:
            pairs.append((baseline, labeled))
    return pairs


def list_cost_changes(kind: CostKind, baseline: LabeledProfile, other: LabeledProfile) -> list[CostChange]:
    """Return all operators or functions of both cases, by descending absolute difference in self time."""
    baseline_costs, other_costs = baseline.profile.costs[kind], other.profile.costs[kind]
    changes = [
        CostChange(name, baseline_costs.get(name, Cost()), other_costs.get(name, Cost()))
        for name in baseline_costs | other_costs
    ]
    return sorted(changes, key=lambda change: -abs(change.difference_ms))


def describe_common_settings(cases: Sequence[LabeledProfile]) -> str:
    descriptions = []
    for name in _SUMMARY_SETTINGS:
        values = {labeled.case.get_setting(name) for labeled in cases}
        if len(values) == 1 and None not in values:
            descriptions.append(_format_setting(name, values.pop()))
    return ", ".join(descriptions)


def describe_decoders(cases: Sequence[LabeledProfile]) -> dict[str, str]:
    """Return the description of each built-in decoder of `cases`, by name."""
    return {
        labeled.case.decoder: DECODERS[labeled.case.decoder].description
        for labeled in cases
        if labeled.case.decoder in DECODERS
    }


def list_status_lines(profile: Profile, cases: Sequence[LabeledProfile]) -> list[Statement]:
    """Return the count of any failures, the answer with its cases' totals, and any failed phase check.

    The answer compares the first baseline with the fastest other decoder, or else describes the first case.
    """
    if pairs := pair_with_baselines(cases):
        baseline = pairs[0][0]
        others = [other for other_baseline, other in pairs if other_baseline is baseline]
        fastest = min(others, key=lambda labeled: labeled.breakdown.latency_ms)
        texts = [compare_totals(baseline, fastest), _describe_totals(baseline), _describe_totals(fastest)]
    else:
        texts = [_describe_totals(cases[0]) + _describe_largest_phase(cases[0])]
        texts += map(_describe_totals, cases[1:_MAX_STATUS_CASES])
    lines = [Statement(Severity.INFO, text) for text in texts]
    breakdowns = [labeled.breakdown for labeled in cases if labeled.breakdown.phases_ms]
    if mismatch_count := sum(not breakdown.is_within_tolerance for breakdown in breakdowns):
        text = f"The phases do not add up to the latency in {format_count(mismatch_count, 'case')}"
        lines.append(Statement(Severity.WARNING, text))
    if failure_count := sum(item.record.status == "failed" for item in profile.cases):
        lines.insert(0, Statement(Severity.ERROR, f"{format_count(failure_count, 'case')} failed"))
    return lines


def list_statements(profile: Profile, cases: Sequence[LabeledProfile]) -> list[Statement]:
    """Return the summary of each case and of each difference, then the notices."""
    texts = [*map(summarize_case, cases), *starmap(summarize_difference, pair_with_baselines(cases))]
    return [*(Statement(Severity.INFO, text) for text in texts), *list_notices(profile, cases)]


def summarize_case(labeled: LabeledProfile) -> str:
    """State the latency, the memory, and the largest phases or else the most expensive function."""
    if not labeled.breakdown.phases_ms:
        function_name = next(iter(labeled.profile.costs["function"]))
        return f"{_describe_totals(labeled)}; its most expensive function is {function_name}."
    largest_phases = list(labeled.phase_fractions.items())[:_MAX_SUMMARIZED_PHASES]
    fractions = [
        f"{format_percent(fraction, 0)}% {PHASE_LABELS[phase]}" for phase, fraction in largest_phases
    ]
    return f"{_describe_totals(labeled)}; its time is {', '.join(fractions)}."


def compare_totals(baseline: LabeledProfile, other: LabeledProfile) -> str:
    """State which case is faster, and which needs more memory in total."""
    other_ms, baseline_ms = (dict(enumerate(item.breakdown.latency_samples_ms)) for item in (other, baseline))
    direction = compare_paired_latencies(other_ms, baseline_ms)
    if direction in (SpeedupDirection.FASTER, SpeedupDirection.SLOWER):
        relation = "less" if direction is SpeedupDirection.FASTER else "more"
        text = f"{other.label} takes {relation} time than {baseline.label}"
    else:
        text = f"{other.label} shows no clear difference in time from {baseline.label}"
    if baseline.memory.total_mb is not None and other.memory.total_mb is not None:
        extra_mb = other.memory.total_mb - baseline.memory.total_mb
        if abs(extra_mb) > REGRESSION_RULES["model_memory_mb"].noise_floor:
            text += (
                f", and needs {format_number(abs(extra_mb))} MB {'more' if extra_mb > 0 else 'less'} memory"
            )
    return text


def summarize_difference(baseline: LabeledProfile, other: LabeledProfile) -> str:
    """Return `compare_totals`, followed by the largest significant changes in cost."""
    sentences = [f"{compare_totals(baseline, other)}."]
    for kind in get_args(CostKind):
        for change in list_cost_changes(kind, baseline, other):
            if change.name in other.profile.significant_names:
                sentences.append(
                    f"The largest significant change among {kind}s is in {change.name}: "
                    f"{format_ms(change.other.self_ms)} ms against {format_ms(change.baseline.self_ms)}."
                )
                break
    return " ".join(sentences)


def list_notices(profile: Profile, cases: Sequence[LabeledProfile]) -> list[Statement]:
    """Return a notice for every failed or skipped case of `profile`, then the limitations of `cases`."""
    notices = []
    cases_by_id = {item.record.id: item.record.case for item in profile.cases}
    labels = label_cases(cases_by_id, cases_by_id)
    for case_profile in profile.cases:
        record = case_profile.record
        if record.status != "ok":
            severity = Severity.ERROR if record.status == "failed" else Severity.WARNING
            notices.append(Statement(severity, f"{record.status}: {labels[record.id].text}: {record.note}"))
    for labeled in cases:
        notices += _find_limitations(labeled)
    return notices


def format_ms(value_ms: float) -> str:
    return format_number(round(value_ms, 4))


def _describe_totals(labeled: LabeledProfile) -> str:
    text = f"{labeled.label} takes {format_number(labeled.breakdown.latency_ms)} ms a {labeled.operation}"
    total_mb = labeled.memory.total_mb
    return text if total_mb is None else f"{text} and {format_number(total_mb)} MB"


def _describe_largest_phase(labeled: LabeledProfile) -> str:
    if not labeled.phase_fractions:
        return ""
    phase, fraction = next(iter(labeled.phase_fractions.items()))
    return f"; {PHASE_LABELS[phase]} is {format_percent(fraction, 0)}% of its time"


def _find_limitations(labeled: LabeledProfile) -> Iterator[Statement]:
    label, breakdown = labeled.label, labeled.breakdown
    if breakdown.phases_ms and not breakdown.is_within_tolerance:
        cause = (
            "the instrumentation changes its time"
            if breakdown.is_conclusive
            else "the machine is too noisy; try again"
        )
        yield Statement(
            Severity.ERROR,
            f"{label}: the sum of its phases differs from its latency by {breakdown.gap:+.1%}, "
            f"over the {PHASE_SUM_TOLERANCE:.0%} allowed: {cause}.",
        )
    if not breakdown.phases_ms and labeled.case.task_spec.generates_tokens:
        yield Statement(Severity.WARNING, f"{label} runs no model that torch can see, so it has no phases.")
    for note in (labeled.profile.record.note, labeled.memory.note):
        if note:
            yield Statement(Severity.WARNING, f"{label}: {note}.")
    if labeled.profile.is_compiled:
        yield Statement(
            Severity.INFO, f"{label} is compiled, so its cache's work counts with the model's passes."
        )
    if labeled.case.new_tokens > MAX_TRACED_TOKENS:
        yield Statement(
            Severity.INFO, f"{label}: operators and trace cover its first {MAX_TRACED_TOKENS} tokens."
        )


def _format_setting(name: str, value: object) -> str:
    if setting_format := (SETTINGS | DECODER_SETTINGS).get(name):
        return setting_format.format_value(value)
    return value if isinstance(value, str) else f"{name.replace('_', ' ')} {value}"
