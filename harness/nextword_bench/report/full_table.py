"""The interactive table of the HTML page: the summary columns, all other metrics, and CSV for export."""

from collections.abc import Sequence
from dataclasses import dataclass

from nextword_bench.config.metrics import REPORT_METRICS
from nextword_bench.report.labels import DECODER_SETTINGS, SETTINGS
from nextword_bench.report.result_group import CaseResult, ResultGroup
from nextword_bench.report.tables import Column, build_metric_column, build_summary_columns
from nextword_bench.results.csv_format import format_csv

_ESTIMATE_SUFFIXES = ("", "_low", "_high")  # of the CSV columns for the fields of an `Estimate`


@dataclass(frozen=True)
class Row:
    result: CaseResult
    fields: dict[str, object]  # the settings and the status, by name, for the filter
    csv_line: str


@dataclass(frozen=True)
class FullTable:
    columns: list[Column]
    extra_columns: list[Column]  # hidden by default
    rows: list[Row]
    csv_header: str


def build_full_table(group: ResultGroup) -> FullTable:
    results = group.results
    # The label comes first, because the first column stays visible during horizontal scrolling.
    columns = sorted(build_summary_columns(group), key=lambda column: not column.is_label)
    metrics = [metric for metric in REPORT_METRICS if any(metric in result.metrics for result in results)]
    metrics += group.recorded_metrics
    settings = [
        name
        for name in DECODER_SETTINGS | SETTINGS
        if any(result.get_setting(name) is not None for result in results)
    ]

    summary_metrics = {column.metric for column in columns}
    extra_columns = [
        build_metric_column(group, metric) for metric in metrics if metric not in summary_metrics
    ]
    notes = [result.record.note for result in results]
    if any(notes):
        extra_columns.append(Column("note", notes))

    metric_headings = [metric + suffix for metric in metrics for suffix in _ESTIMATE_SUFFIXES]
    csv_header = format_csv([["case", "decoder", *settings, "status", "note", *metric_headings]]).decode()
    rows = [_build_row(result, settings, metrics) for result in results]
    return FullTable(columns, extra_columns, rows, csv_header)


def _build_row(result: CaseResult, settings: Sequence[str], metrics: Sequence[str]) -> Row:
    record = result.record
    setting_values = {"decoder": result.case.decoder} | {name: result.get_setting(name) for name in settings}
    fields = setting_values | {"status": record.status, "agreement_level": record.agreement_level}

    cells: list[object] = [record.id, *setting_values.values(), record.status, record.note]
    for metric in metrics:
        estimate = result.metrics.get(metric)
        cells += (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return Row(result, fields, format_csv([cells]).decode())
