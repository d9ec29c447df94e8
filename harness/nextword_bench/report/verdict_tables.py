"""The tables of `guard` and `compare`: the verdicts of each case, and the hotspots of a slowdown."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from nextword_bench.config.metrics import TIME_METRICS
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.findings import Severity, Statement
from nextword_bench.report.formatting import format_amount, format_number
from nextword_bench.report.labels import get_metric_label
from nextword_bench.report.tables import Column, drop_empty_columns
from nextword_bench.report.verdict_messages import format_change, format_sample_size
from nextword_bench.report.verdicts import get_verdict_severity, group_verdicts_by_case, label_verdict_cases
from nextword_bench.results.verdicts import STATUS_METRIC, Comparison, Verdict

_MAX_NOTE_LENGTH = 70  # characters; the case's alert has the full text
_MIN_PLOTTED_RATIO = 1.25  # the plot spans at least this factor each way, so that noise looks small


@dataclass(frozen=True)
class VerdictTable:
    """A row for each case, the most severe first."""

    columns: list[Column]
    # Each change in latency on a shared log axis from 0 to 1, on which 0.5 is no change.
    latency_positions: list[Estimate | None]


def build_verdict_table(comparison: Comparison) -> VerdictTable:
    """Return each case's most severe verdict, its changes in time, and its other notable verdicts."""
    rows = group_verdicts_by_case(comparison)
    labels_by_id = label_verdict_cases(comparison)
    labels = [labels_by_id[verdicts[0].case] for verdicts in rows]
    severities = [get_verdict_severity(verdicts[0]) for verdicts in rows]
    columns = [
        Column(
            "case",
            [label.name for label in labels],
            is_label=True,
            details=[label.settings for label in labels],
            severities=severities,
        ),
        Column("verdict", [verdicts[0].verdict for verdicts in rows], severities=severities),
        *(_build_time_column(rows, metric) for metric in TIME_METRICS),
        _build_other_column(rows),
        Column("timed per side", list(map(_format_timed_calls, rows)), optional=True),
    ]
    return VerdictTable(drop_empty_columns(columns), _scale_latency_ratios(rows))


def build_hotspot_columns(comparison: Comparison) -> list[Column]:
    """Return a row for each function or operator that became slower."""
    deltas = comparison.hotspot_deltas
    labels = label_verdict_cases(comparison)
    increases = [f"+{format_number(delta.new_ms - delta.base_ms)}" for delta in deltas]
    times = [f"{format_number(delta.base_ms)} to {format_number(delta.new_ms)}" for delta in deltas]
    calls = [f"{format_amount(delta.base_calls)} to {format_amount(delta.new_calls)}" for delta in deltas]
    columns = [
        Column("hotspot", [delta.name for delta in deltas], is_label=True),
        Column("kind", [delta.kind for delta in deltas]),
        Column("added ms", increases, numeric=True),
        Column("ms per call", times, numeric=True),
        Column("executions per call", calls, numeric=True),
        Column("case", [labels[delta.case].text if len(labels) > 1 else "" for delta in deltas]),
    ]
    return drop_empty_columns(columns)


def _find_verdict(verdicts: Sequence[Verdict], metric: str) -> Verdict | None:
    return next((verdict for verdict in verdicts if verdict.metric == metric), None)


def _build_time_column(rows: Sequence[Sequence[Verdict]], metric: str) -> Column:
    """Return the changes of `metric`. A verdict other than `ok` is named, so that color is not needed."""
    column = Column(get_metric_label(metric), [], optional=metric != "latency_ms", metric=metric)
    for verdicts in rows:
        verdict = _find_verdict(verdicts, metric)
        change = format_change(verdict.ratio) if verdict else ""
        kind = verdict.verdict if verdict and verdict.verdict != "ok" else ""
        bounds = [format_change(verdict.low), format_change(verdict.high)] if verdict else []
        column.cells.append(" ".join(filter(None, [change, kind])))
        adjustment = "adjusted" if verdict and verdict.is_adjusted else ""
        column.details.append(", ".join(filter(None, [" to ".join(filter(None, bounds)), adjustment])))
        column.severities.append(get_verdict_severity(verdict) if verdict and kind else Severity.INFO)
    return column


def _build_other_column(rows: Sequence[Sequence[Verdict]]) -> Column:
    statements = list(map(_describe_other_verdicts, rows))
    return Column(
        "other checks",
        [statement.text for statement in statements],
        severities=[statement.severity for statement in statements],
    )


def _describe_other_verdicts(verdicts: Sequence[Verdict]) -> Statement:
    """State the most severe verdict that is not on a time, and how many more are not `ok`."""
    others = [verdict for verdict in verdicts if verdict.metric not in TIME_METRICS]
    notable = [verdict for verdict in others if verdict.verdict not in ("ok", "unchanged")]
    if not notable:
        return Statement(Severity.INFO, "ok" if any(verdict.verdict == "ok" for verdict in others) else "")
    worst = notable[0]
    if worst.metric == STATUS_METRIC:
        text = textwrap.shorten(worst.note, _MAX_NOTE_LENGTH, placeholder="…") or worst.verdict
    else:
        budget = f"{worst.base:g}" if worst.is_budget else ""
        parts = [get_metric_label(worst.metric), budget, format_change(worst.ratio), worst.verdict]
        text = " ".join(filter(None, parts))
    if notable[1:]:
        text += f", and {len(notable) - 1} more"
    return Statement(get_verdict_severity(worst), text)


def _format_timed_calls(verdicts: Sequence[Verdict]) -> str:
    if any(verdict.verdict == "unchanged" for verdict in verdicts):
        return "not timed"
    latency = _find_verdict(verdicts, "latency_ms")
    return format_sample_size(latency) if latency else ""


def _scale_latency_ratios(rows: Sequence[Sequence[Verdict]]) -> list[Estimate | None]:
    verdicts = [_find_verdict(verdicts, "latency_ms") for verdicts in rows]
    ratios = [
        Estimate(verdict.ratio, verdict.low or verdict.ratio, verdict.high or verdict.ratio)
        if verdict and verdict.ratio
        else None
        for verdict in verdicts
    ]
    bounds = [bound for ratio in ratios if ratio for bound in (ratio.low, ratio.high) if bound]
    half_span = max(abs(math.log(bound)) for bound in [_MIN_PLOTTED_RATIO, *bounds])
    return [ratio and ratio.map(lambda value: 0.5 + math.log(value) / half_span / 2) for ratio in ratios]
