"""Derivation of metrics from raw measurements, for `results.csv` and for the guard."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from nextword_bench.config.case import Case
from nextword_bench.config.metrics import METRICS, get_metric
from nextword_bench.decoders.specs import get_decoder_spec
from nextword_bench.measurement.measurements import Measurement, average_by_sample, get_case_values
from nextword_bench.measurement.recorded_metrics import list_recorded_metrics
from nextword_bench.measurement.statistics import Estimate, add_process_variance, estimate_paired_ratio
from nextword_bench.results.csv_format import SETTING_COLUMNS
from nextword_bench.results.schema import CaseRecord
from nextword_bench.tasks.loader import create_driver
from nextword_bench.verification.schema import MIN_LOSSY_AGREEMENT

MeasurementsByCase = Mapping[tuple[int | None, str], Sequence[Measurement]]  # by group index and case id
DerivedMetrics = dict[str, Estimate | str]  # by metric: its estimate, or the reason why it has none


def derive_metrics(case: Case, measurements: Sequence[Measurement]) -> DerivedMetrics:
    """Derive all metrics of `case` that depend on its own `measurements` only, which excludes speedups."""
    metrics = _derive_untimed_metrics(case, get_case_values(measurements), measurements)
    metrics.update(create_driver(case.task).derive_timing_metrics(measurements))
    return metrics


def derive_metric_values(
    case: Case,
    case_values: Mapping[str, float],
    scores: Sequence[Measurement],
    times_ms: Mapping[str, Sequence[float]],
) -> dict[str, float]:
    """Return the point estimates, by metric, for one revision of a guarded case.

    `case_values` were measured once, `scores` are the task's raw score counts, and `times_ms` has the samples
    of the time metrics.
    """
    metrics = _derive_untimed_metrics(case, case_values, scores)
    values = {metric: result.value for metric, result in metrics.items() if isinstance(result, Estimate)}
    return values | {metric: statistics.median(samples) for metric, samples in times_ms.items()}


def build_result_rows(
    record: CaseRecord, workload_records: Sequence[CaseRecord], baseline: str, samples: MeasurementsByCase
) -> list[dict[str, Any]]:
    """Return the rows of `results.csv` for a finished case: the overall ones, then each prompt group's.

    `workload_records` are the cases with the same workload, and `baseline` is the name of the decoder
    against which the speedup is computed.
    """
    case_columns = {name: record.case.get_setting(name) for name in SETTING_COLUMNS}
    case_columns |= {"case": record.id, "data": record.data, "status": record.status}
    key = record.group_index, record.id
    measurements = samples.get(key, ())
    # A case without metrics still needs one row, for its status and note.
    metrics_by_group: dict[str, DerivedMetrics] = {"": {"latency_ms": ""}}
    if measurements:
        speedups = _estimate_speedups(record, workload_records, baseline, samples)
        metrics_by_group[""] = {**record.missing, **derive_metrics(record.case, measurements), **speedups}
    for prompt_group, selected in _split_by_prompt_group(record, measurements).items():
        # Speedups are paired by sample, so they use only the baseline's samples of the same prompt group.
        speedups = _estimate_speedups(record, workload_records, baseline, {**samples, key: selected})
        timing_metrics = create_driver(record.case.task).derive_timing_metrics(selected)
        metrics_by_group[prompt_group] = dict(timing_metrics) | speedups

    metric_names = [*METRICS, *list_recorded_metrics(measurements)]
    return [
        case_columns | {"prompt_group": prompt_group} | _build_metric_columns(record, name, metrics[name])
        for prompt_group, metrics in metrics_by_group.items()
        for name in metric_names
        if name in metrics
    ]


def _split_by_prompt_group(
    record: CaseRecord, measurements: Sequence[Measurement]
) -> dict[str, list[Measurement]]:
    """Return the measurements of each prompt group that has samples, with those of the whole case."""
    if not record.prompt_groups:
        return {}
    case_measurements = [measurement for measurement in measurements if measurement.sample is None]
    groups = {
        record.get_prompt_group(sample): case_measurements.copy()
        for sample in average_by_sample(measurements, "latency_ms")
    }
    for measurement in measurements:
        if measurement.sample is not None:
            groups.get(record.get_prompt_group(measurement.sample), []).append(measurement)
    return groups


def _estimate_speedups(
    record: CaseRecord, workload_records: Sequence[CaseRecord], baseline: str, samples: MeasurementsByCase
) -> DerivedMetrics:
    """Estimate each speedup metric of `record` whose baseline decoder is in `workload_records`."""
    speedups: DerivedMetrics = {}
    decoders_by_metric = {"speedup": baseline, **get_decoder_spec(record.case.decoder).extra_speedups}
    for metric, decoder in decoders_by_metric.items():
        baselines = [other for other in workload_records if other.case.decoder == decoder]
        if baselines:
            speedups[metric] = _estimate_speedup(record, baselines[0], samples)
    return speedups


def _build_metric_columns(record: CaseRecord, metric: str, result: Estimate | str) -> dict[str, Any]:
    columns: dict[str, Any] = {"metric": metric, "unit": get_metric(metric).unit}
    metric_note = ""
    if isinstance(result, str):
        metric_note = result
    else:
        columns |= {"value": result.value, "low": result.low, "high": result.high}
        if metric == "ttft_ms" and record.ttft_method == "single_token_call":
            metric_note = "from separate calls for one token"
    return columns | {"note": "; ".join(filter(None, [metric_note, record.note]))}


def _derive_untimed_metrics(
    case: Case, case_values: Mapping[str, float], scores: Sequence[Measurement]
) -> DerivedMetrics:
    metrics: DerivedMetrics = {metric: Estimate(value) for metric, value in case_values.items()}
    metrics["agreement"] = _compute_agreement(case_values)
    if case.task_spec.generates_tokens and "tokens_checked" in case_values:
        metrics["verified_tokens"] = Estimate(case_values["tokens_checked"])
    if scores:
        metrics.update(create_driver(case.task).derive_score_metrics(scores))
    return metrics


def _compute_agreement(case_values: Mapping[str, float]) -> Estimate | str:
    if "tokens_checked" not in case_values:
        return "its tokens could not be compared"
    agreed_fraction = case_values["tokens_agreed"] / case_values["tokens_checked"]
    return Estimate(min(agreed_fraction, case_values.get("distribution_overlap", 1)))


def _estimate_speedup(
    record: CaseRecord, baseline: CaseRecord, samples: MeasurementsByCase
) -> Estimate | str:
    """Estimate the speedup of `record` over `baseline`, or return the reason why there is none."""
    if record.status == "unverified":
        return "no speed-up is given for output that could not be verified"
    if record.status != "ok" or not _approximates_reference(record, samples):
        return "no speed-up is given for output that is not the reference's"
    if reason := record.missing.get("speedup") or baseline.missing.get("speedup"):
        return reason
    if baseline is record:
        return Estimate(1.0)
    if baseline.status != "ok":
        return f"{baseline.case.decoder} has no result to compare with ({baseline.status or 'unfinished'})"
    if not _approximates_reference(baseline, samples):
        return f"the output of {baseline.case.decoder} is not the reference's"

    # The baseline's samples must come from the group of `record`, in which the two were interleaved.
    latencies = average_by_sample(samples.get((record.group_index, record.id), ()), "latency_ms")
    baseline_latencies = average_by_sample(samples.get((record.group_index, baseline.id), ()), "latency_ms")
    paired_samples = sorted(latencies.keys() & baseline_latencies.keys())
    if not paired_samples:
        return f"{baseline.case.decoder} was not interleaved with it"
    ratio = estimate_paired_ratio(
        [baseline_latencies[sample] for sample in paired_samples],
        [latencies[sample] for sample in paired_samples],
    )
    return add_process_variance(ratio)


def _approximates_reference(record: CaseRecord, samples: MeasurementsByCase) -> bool:
    """Return False for output that passed only because `min_agreement` is very low."""
    if record.agreement_level != "inexact":
        return True
    agreement = _compute_agreement(get_case_values(samples.get((record.group_index, record.id), ())))
    return isinstance(agreement, str) or agreement.value >= MIN_LOSSY_AGREEMENT
