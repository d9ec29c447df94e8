"""The tables of a profile, for the terminal and the page."""

from collections.abc import Sequence
from typing import get_args

from nextword_bench.profiling.schema import (
    PHASE_SUM_TOLERANCE,
    CostKind,
    FunctionMemory,
    MemoryProfile,
    Phase,
    PhaseBreakdown,
)
from nextword_bench.profiling.summary import PHASE_LABELS, LabeledProfile, format_ms, list_cost_changes
from nextword_bench.report.formatting import format_amount
from nextword_bench.report.tables import Column
from nextword_bench.system.percent import format_percent

_MIN_INCREMENT_MB = 0.1  # a smaller one is within the interpreter's own allocations
_MAX_LISTED_FUNCTIONS = 8  # of the user's, and again of the others


def build_phase_table(cases: Sequence[LabeledProfile]) -> list[Column]:
    """Return a column of phase times for every case that has phases, or no columns if none has."""
    cases = [labeled for labeled in cases if labeled.breakdown.phases_ms]
    if not cases:
        return []
    phases = list_measured_phases(cases)
    check_labels = [
        "sum",
        "uninstrumented call",
        "difference",
        "95% interval",
        f"within {PHASE_SUM_TOLERANCE:.0%}",
    ]
    columns = [Column("ms per call", [*(PHASE_LABELS[phase] for phase in phases), *check_labels])]
    for labeled in cases:
        columns.append(Column(labeled.label, _format_phase_cells(labeled.breakdown, phases), numeric=True))
    return columns


def list_measured_phases(cases: Sequence[LabeledProfile]) -> list[Phase]:
    """Return the phases that occur in any of `cases`, in display order."""
    return [
        phase for phase in get_args(Phase) if any(phase in labeled.breakdown.phases_ms for labeled in cases)
    ]


def build_cost_table(kind: CostKind, labeled: LabeledProfile, max_rows: int) -> list[Column]:
    """Return the operators or functions with the highest self time."""
    costs = labeled.profile.costs[kind]
    names = list(costs)[:max_rows]
    rows = [costs[name] for name in names]
    total_ms = sum(cost.self_ms for cost in costs.values())
    return [
        Column("self ms", [format_ms(cost.self_ms) for cost in rows], numeric=True),
        Column("fraction", [f"{format_percent(cost.self_ms / total_ms)}%" for cost in rows], numeric=True),
        Column("total ms", [format_ms(cost.total_ms) for cost in rows], numeric=True, optional=True),
        Column("calls", [format_amount(cost.call_count) for cost in rows], numeric=True),
        Column(kind, names, is_label=True),
    ]


def build_difference_table(
    kind: CostKind, baseline: LabeledProfile, other: LabeledProfile, max_rows: int | None = None
) -> list[Column]:
    """Return the operators or functions whose self time differs most between `baseline` and `other`."""
    changes = list_cost_changes(kind, baseline, other)[:max_rows]
    significant_names = other.profile.significant_names
    call_counts = [
        f"{format_amount(change.baseline.call_count)} to {format_amount(change.other.call_count)}"
        for change in changes
    ]
    return [
        Column("change ms", [_format_signed_ms(change.difference_ms) for change in changes], numeric=True),
        Column(kind, [change.name for change in changes], is_label=True),
        Column("significant", ["yes" if change.name in significant_names else "no" for change in changes]),
        Column(
            f"{baseline.label} ms", [format_ms(change.baseline.self_ms) for change in changes], numeric=True
        ),
        Column(f"{other.label} ms", [format_ms(change.other.self_ms) for change in changes], numeric=True),
        Column("calls", call_counts, numeric=True),
    ]


def select_memory_listings(memory: MemoryProfile) -> list[FunctionMemory]:
    """Return the user's functions with all their lines, then other functions with only allocating lines."""
    user_functions, other_functions = [], []
    for function in memory.functions:
        allocating_lines = [line for line in function.lines if line.increment_mb >= _MIN_INCREMENT_MB]
        if function.is_user_code:
            user_functions.append(function)
        elif allocating_lines:
            other_functions.append(function.model_copy(update={"lines": allocating_lines}))
    return user_functions[:_MAX_LISTED_FUNCTIONS] + other_functions[:_MAX_LISTED_FUNCTIONS]


def _format_phase_cells(breakdown: PhaseBreakdown, phases: Sequence[Phase]) -> list[str]:
    """Return a cell for every one of `phases`, followed by those of the check of their sum."""
    total_ms = sum(breakdown.phases_ms.values())
    durations_ms = [breakdown.phases_ms.get(phase, 0) for phase in phases]
    interval = "" if breakdown.gap_low is None else f"{breakdown.gap_low:+.1%} to {breakdown.gap_high:+.1%}"
    check_result = "yes" if breakdown.is_within_tolerance else "no"
    return [
        *(
            f"{format_ms(duration_ms)} ({format_percent(duration_ms / total_ms)}%)"
            for duration_ms in durations_ms
        ),
        format_ms(total_ms),
        format_ms(breakdown.latency_ms),
        f"{breakdown.gap:+.1%}",
        interval,
        check_result if breakdown.is_conclusive else f"{check_result}, inconclusive",
    ]


def _format_signed_ms(value_ms: float) -> str:
    return f"{'+' if value_ms > 0 else ''}{format_ms(value_ms)}"
