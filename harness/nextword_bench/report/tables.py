"""The tables that the terminal, Markdown and HTML outputs share. Empty columns are omitted."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from nextword_bench.config.metrics import get_metric
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.findings import Severity
from nextword_bench.report.formatting import (
    format_commit,
    format_divergence,
    format_estimate,
    format_floored_estimate,
    format_floored_percentage,
    format_library_versions,
    format_number,
    format_percentage,
    format_point_difference,
    format_ratio,
    format_start_time,
)
from nextword_bench.report.grouping import group_by
from nextword_bench.report.labels import DECODER_SETTINGS, SETTINGS
from nextword_bench.report.result_group import CaseResult, ResultGroup
from nextword_bench.results.merge import MergedRun
from nextword_bench.results.microbenchmarks import MicrobenchmarkFile

_COUNT_UNITS = ("calls", "tokens", "words")
_DIVERGENCE_METRICS = ("kl_divergence", "kl_divergence_p99")


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[str]
    numeric: bool = False
    optional: bool = False  # may be omitted in a narrow terminal
    metric: str = ""  # the metric that it shows, if any
    is_label: bool = False  # it names each row
    # Each of these lists is empty, or has an element for every cell.
    details: list[str] = field(default_factory=list)  # secondary text, such as an interval
    severities: list[Severity] = field(default_factory=list)  # those of a label column apply to the rows
    values: list[float | None] = field(default_factory=list)  # the sort keys of a numeric column

    @property
    def texts(self) -> list[str]:
        """The cells with their details, for an output that has one line per row."""
        details = self.details or [""] * len(self.cells)
        return [
            f"{cell} ({detail})" if cell and detail else cell or detail
            for cell, detail in zip(self.cells, details, strict=True)
        ]


def build_summary_columns(group: ResultGroup) -> list[Column]:
    """Return the table with one row for each case of `group`."""
    columns = [_build_setting_column(group, name) for name in group.workload_settings]
    if group.task.series_setting == "model":
        columns.append(Column("model", [result.label for result in group.results], is_label=True))
        columns += _build_model_columns(group)
    else:
        columns += _build_decoder_label_columns(group)
        columns += (
            _build_quality_columns(group) if group.task.forces_tokens else _build_decoder_columns(group)
        )
    columns += [build_metric_column(group, metric) for metric in group.recorded_metrics]
    return drop_empty_columns(columns)


def build_metric_column(group: ResultGroup, metric: str) -> Column:
    """Return a column for any `metric`, with its heading and its format derived from its unit."""
    unit = get_metric(metric).unit
    if unit == "share":
        return _build_column(group, metric, f"{metric} (%)", format_percentage)
    if metric in _DIVERGENCE_METRICS:
        return _build_column(group, metric, f"{metric} ({unit})", format_divergence)
    if unit in _COUNT_UNITS:
        return _build_column(group, metric, f"{metric} ({unit})", lambda count: f"{count.value:,.0f}")
    return _build_column(group, metric, f"{metric} ({unit})" if unit else metric, format_estimate)


def format_agreement(result: CaseResult) -> str:
    """Format the agreement and the verified token count, with the status or level unless it is `same`."""
    record = result.record
    qualifier = record.agreement_level if record.status == "ok" else record.status
    if "agreement" not in result.metrics:
        return qualifier or ""
    if result.is_reference and qualifier == "same" and record.checks:
        return "reference"
    text = format_floored_percentage(result["agreement"])
    if "verified_tokens" in result.metrics:
        text += f" of {result['verified_tokens']:,.0f}"
    return text if qualifier in ("same", None) else f"{text} ({qualifier})"


def build_microbenchmark_columns(microbenchmarks: MicrobenchmarkFile | None) -> list[Column]:
    if microbenchmarks is None:
        return []
    benchmarks = microbenchmarks.benchmarks
    all_stats = [benchmark.stats for benchmark in benchmarks]
    times_us = [Estimate(1e6 * stats.median, 1e6 * stats.q1, 1e6 * stats.q3) for stats in all_stats]
    return [
        Column("micro-benchmark", [benchmark.name for benchmark in benchmarks]),
        Column("median µs (quartiles)", [format_estimate(time_us) for time_us in times_us], numeric=True),
        Column("rounds", [f"{stats.rounds:,}" for stats in all_stats], numeric=True),
    ]


def build_run_columns(runs: Sequence[MergedRun]) -> list[Column]:
    """Return the table with one row for each run directory."""
    readers = [reader for merged_run in runs for reader in merged_run.readers]

    def format_shards(shards: list[tuple[int, int]]) -> str:
        return ", ".join(f"{number}/{count}" for number, count in shards)

    columns = [
        Column("run", [f"#{number}" for number in range(1, len(readers) + 1)]),
        Column("started", [format_start_time(reader.run) for reader in readers]),
        Column("commit", [format_commit(reader.run) for reader in readers]),
        Column("shard", [format_shards(reader.run.shards) for reader in readers]),
        Column("cases", [str(len(reader.run.cases)) for reader in readers], numeric=True),
        Column("machine", [reader.machine for reader in readers]),
        Column("libraries", [format_library_versions(reader.run) for reader in readers]),
    ]
    return drop_empty_columns(columns)


def _build_decoder_label_columns(group: ResultGroup) -> list[Column]:
    """Return a column for each part of `CaseResult.decoder_label`."""
    cases = [result.case for result in group.results]
    columns = [Column("decoder", [case.name or case.decoder for case in cases], is_label=True)]
    if len({case.draft_model for case in cases} - {None}) > 1:
        columns.append(
            Column(DECODER_SETTINGS["draft_model"].heading, [case.draft_model or "" for case in cases])
        )
    return [*columns, Column(DECODER_SETTINGS["param"].heading, [case.param or "" for case in cases])]


def _build_decoder_columns(group: ResultGroup) -> list[Column]:
    """Return the metric columns of a task that compares decoders."""
    columns = [
        _build_column(group, "bleu", "BLEU", format_estimate),
        _build_column(group, "chrf", "chrF", format_estimate),
        _build_column(group, "latency_ms", "latency ms", format_estimate),
        *_build_first_token_columns(group),
        _build_column(group, "tokens_per_s", "tokens/s", optional=True),
        _build_speedup_column(group),
        _build_agreement_column(group),
        Column("checked", [_format_check_kinds(result) for result in group.results]),
        _build_column(group, "model_memory_mb", "model MB"),
        _build_column(group, "decode_memory_mb", "decode MB", lambda memory: f"{memory.value:,.1f}"),
        _build_column(group, "draft_acceptance", "draft acceptance %", format_percentage, optional=True),
    ]
    if any(result.decoder_spec.trades_memory_for_speed for result in group.results):
        columns.append(
            _build_column(
                group, "extra_memory_mb", "extra MB", lambda memory: f"{memory.value:+,.1f}", optional=True
            )
        )
    return columns


def _build_quality_columns(group: ResultGroup) -> list[Column]:
    """Return the metric columns of a task that forces tokens through its decoders."""
    statuses = [result.record.status for result in group.results]
    return [
        _build_column(group, "kl_divergence", "KL", format_divergence),
        _build_column(group, "kl_divergence_p99", "KL p99", format_divergence, optional=True),
        _build_column(group, "top1_agreement", "top-1 agreement %", format_floored_estimate),
        _build_column(group, "perplexity", "perplexity", optional=True),
        _build_column(
            group,
            "perplexity_ratio",
            "perplexity ratio",
            lambda ratio: format_estimate(ratio, "{:.3f}".format),
        ),
        _build_column(group, "latency_ms", "latency ms", format_estimate),
        _build_column(group, "tpot_ms", "TPOT ms", optional=True),
        _build_column(group, "model_memory_mb", "model MB"),
        _build_column(
            group, "post_prefill_memory_mb", "post-prefill MB", lambda memory: f"{memory.value:,.1f}"
        ),
        Column("status", ["" if status == "ok" else str(status) for status in statuses]),
    ]


def _build_model_columns(group: ResultGroup) -> list[Column]:
    """Return the metric columns of a task that compares models."""

    def format_without_interval(fraction: Estimate) -> str:
        return format_percentage(Estimate(fraction.value))

    perplexity_column = _build_column(group, "perplexity", "perplexity/vocabulary", optional=True)
    columns = [
        _build_column(group, "top1", "top-1 %", format_without_interval),
        _build_column(group, "top3", "top-3 %", format_percentage),
        _build_difference_column(group),
        _build_column(group, "keystroke_savings", "keystrokes saved %", format_without_interval),
        _build_column(group, "latency_ms", "latency ms"),
        _build_column(group, "latency_p95_ms", "p95 ms", optional=True),
        _build_column(group, "model_size_mb", "size MB", optional=True),
        _build_column(group, "model_memory_mb", "memory MB"),
        _build_column(group, "train_s", "training s", optional=True),
        replace(perplexity_column, cells=[_format_perplexity(result) for result in group.results]),
        _build_column(group, "bits_per_byte", "bits/byte", optional=True),
        _build_speedup_column(group),
    ]
    if any("speedup" in result.metrics or _has_agreement_details(result) for result in group.results):
        columns.append(_build_agreement_column(group))
    return columns


def _has_agreement_details(result: CaseResult) -> bool:
    """Return whether there is more to report than an exact, full agreement."""
    record = result.record
    is_exact = (
        result.has_metrics("agreement") and result["agreement"] == 1 and record.agreement_level == "same"
    )
    return (
        not is_exact or "verified_tokens" in result.metrics or (result.is_reference and bool(record.checks))
    )


def _build_column(
    group: ResultGroup,
    metric: str,
    heading: str,
    formatter: Callable[[Estimate], str] = lambda estimate: format_number(estimate.value),
    optional: bool = False,
) -> Column:
    cells = [
        formatter(result.metrics[metric]) if metric in result.metrics else "" for result in group.results
    ]
    values = [result[metric] if metric in result.metrics else None for result in group.results]
    return Column(heading, cells, numeric=True, optional=optional, metric=metric, values=values)


def _build_setting_column(group: ResultGroup, name: str) -> Column:
    values = [result.get_setting(name) for result in group.results]
    return Column(SETTINGS[name].heading, ["-" if value is None else str(value) for value in values])


def _build_speedup_column(group: ResultGroup) -> Column:
    return _build_column(
        group, "speedup", "speed-up", lambda ratio: "1x" if ratio == Estimate(1) else format_ratio(ratio)
    )


def _build_agreement_column(group: ResultGroup) -> Column:
    cells = [format_agreement(result) for result in group.results]
    return replace(_build_column(group, "agreement", "agreement"), cells=cells, numeric=False)


def _build_first_token_columns(group: ResultGroup) -> list[Column]:
    """Return a column for each method of measuring `ttft_ms`, because their values are not comparable."""
    column = _build_column(group, "ttft_ms", "TTFT ms", optional=True)
    callback_cells, single_token_cells = [], []
    for cell, result in zip(column.cells, group.results, strict=True):
        is_single_token_call = result.record.ttft_method == "single_token_call"
        callback_cells.append("" if is_single_token_call else cell)
        single_token_cells.append(cell if is_single_token_call else "")
    return [
        replace(column, cells=callback_cells),
        replace(column, heading="one-token call ms", cells=single_token_cells),
    ]


def _format_check_kinds(result: CaseResult) -> str:
    """List the kinds of checks that the agreement is based on."""
    checks = result.record.checks
    if not checks or result.is_reference:
        return ""
    kinds = ["tokens"]
    if any(check.name == "logits" for check in checks):
        kinds.append("logits")
    if any(check.dtype != result.case.dtype for check in checks):
        kinds.append("float32")
    return "+".join(kinds)


def _build_difference_column(group: ResultGroup) -> Column:
    """Return each top-3 accuracy minus the highest in its comparison group, paired by text block."""
    differences_by_result = {}
    scored_results = group.filter_by_metrics("top3").results
    for results in group_by(scored_results, lambda result: result.case.comparison_group):
        best = max(results, key=lambda result: result["top3"])
        for result in results:
            if result.case.model == best.case.model:
                continue
            differences_by_result[result] = result.compute_paired_difference(best, "top3")
    differences = [differences_by_result.get(result) for result in group.results]
    return Column(
        "top-3 minus best",
        [format_point_difference(difference) if difference else "" for difference in differences],
        numeric=True,
        optional=True,
        values=[100 * difference.value if difference else None for difference in differences],
    )


def _format_perplexity(result: CaseResult) -> str:
    """Format the perplexity with the vocabulary size, since it is comparable only within a vocabulary."""
    if "perplexity" not in result.metrics:
        return ""
    return f"{format_number(result['perplexity'])} / {result['vocabulary_size']:,.0f}"


def drop_empty_columns(columns: Iterable[Column]) -> list[Column]:
    """Return the `columns` that have any text."""
    return [column for column in columns if any(column.texts)]
