"""The input of every table, chart and finding: finished cases with their metrics, grouped for comparison."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

from nextword_bench.config.case import Case
from nextword_bench.config.metrics import is_recorded_metric
from nextword_bench.config.tasks import DEFAULT_TASK, Task
from nextword_bench.decoders.specs import DecoderSpec, get_decoder_spec
from nextword_bench.measurement.statistics import Estimate
from nextword_bench.report.formatting import format_commit
from nextword_bench.report.grouping import group_by
from nextword_bench.report.labels import (
    DECODER_SETTINGS,
    SETTINGS,
    describe_settings,
    shorten_decoder_names,
)
from nextword_bench.report.styles import SeriesStyle, assign_styles
from nextword_bench.results.paired_difference import estimate_paired_difference
from nextword_bench.results.reader import RunReader
from nextword_bench.results.schema import CaseRecord

_SETTINGS_SHOWN_ONLY_IF_VARYING = ("seed", "stop_at_eos", "words")
_MACHINE_DETAILS = ("cores", "memory_gb", "system")  # omitted from a short description of the machine


@dataclass(frozen=True, eq=False)
class CaseResult:
    """A finished case with its metrics and the reader of its run."""

    reader: RunReader
    record: CaseRecord
    decoder_names: Mapping[str, str]  # the short name of each decoder in the report

    @property
    def case(self) -> Case:
        return self.record.case

    @property
    def task(self) -> Task:
        return self.case.task_spec

    @property
    def decoder_spec(self) -> DecoderSpec:
        return get_decoder_spec(self.case.decoder)

    @property
    def label(self) -> str:
        """The name of the case's data series, which also determines its color."""
        case = self.case
        if self.task.series_setting == "decoder":
            return self.decoder_label
        is_default_loop = self.decoder_spec.is_plain_loop and self.decoder_spec.uses_cache
        return case.model if is_default_loop else f"{case.model}, {self.decoder_label}"

    @cached_property
    def decoder_label(self) -> str:
        """The decoder's name with its parameters, which distinguishes the cases of one workload."""
        return self.format_decoder_label(self.case.param)

    def format_decoder_label(self, param: str | None) -> str:
        """Return the decoder's name with `param`, and with its draft model if the workload has several."""
        case = self.case
        records = self.reader.cases_by_workload[case.workload_key]
        has_several_drafts = len({record.case.draft_model for record in records} - {None}) > 1
        details = ", ".join(filter(None, [case.draft_model if has_several_drafts else None, param]))
        name = case.name or self.decoder_names[case.decoder]
        return f"{name} ({details})" if details else name

    @cached_property
    def baseline(self) -> str:
        """The decoder that the case's speed-up is relative to."""
        return self.reader.run.get_baseline_decoder(self.case)

    @property
    def baseline_label(self) -> str:
        """The `decoder_label` of the baseline's case, or the baseline's name if it has none."""
        counterpart = self.find_counterpart(self.baseline)
        return counterpart.decoder_label if counterpart else self.baseline

    @property
    def is_baseline(self) -> bool:
        """Whether this is the baseline decoder's case, or the first if it has several parameter sets."""
        return self.case.decoder == self.baseline and self.decoder_label == self.baseline_label

    @property
    def is_reference(self) -> bool:
        return self.case.decoder == self.case.reference_decoder

    @property
    def is_inexact(self) -> bool:
        return self.record.agreement_level == "inexact"

    @property
    def has_problem(self) -> bool:
        return self.record.status in ("mismatch", "failed", "unverified")

    @cached_property
    def metrics(self) -> dict[str, Estimate]:
        """The stored metrics, plus the totals and differences of memory that can be derived."""
        metrics = dict(self.reader.estimates.get(self.record.id, {}))
        if "model_memory_mb" in metrics and "post_prefill_memory_mb" in metrics:
            post_prefill_mb = metrics["model_memory_mb"].value + metrics["post_prefill_memory_mb"].value
            metrics["post_prefill_total_mb"] = Estimate(post_prefill_mb)
        if "model_memory_mb" in metrics and "decode_memory_mb" in metrics:
            total_mb = metrics["model_memory_mb"].value + metrics["decode_memory_mb"].value
            metrics["total_memory_mb"] = Estimate(total_mb)
            baseline = None if self.is_baseline else self.find_counterpart(self.baseline)
            if baseline and baseline.has_metrics("total_memory_mb"):
                metrics["extra_memory_mb"] = Estimate(total_mb - baseline["total_memory_mb"])
        return metrics

    def __getitem__(self, metric: str) -> float:
        return self.metrics[metric].value

    def has_metrics(self, *metrics: str) -> bool:
        """Return whether the status is `ok` and each of `metrics` has a finite value."""
        return self.record.status == "ok" and all(
            metric in self.metrics and math.isfinite(self[metric]) for metric in metrics
        )

    def is_significantly_above(self, others: Iterable[CaseResult], metric: str) -> bool:
        """Return whether `metric` is significantly higher than in each of `others`.

        Either the confidence intervals do not overlap, or that of the paired difference lies above 0.
        """

        def is_above(other: CaseResult) -> bool:
            low, other_high = self.metrics[metric].low, other.metrics[metric].high
            if low is None or other_high is None:
                return False
            if low > other_high:
                return True
            difference = self.compute_paired_difference(other, metric)
            return difference is not None and difference.low is not None and difference.low > 0

        return all(is_above(other) for other in others if other is not self)

    def compute_paired_difference(self, other: CaseResult, metric: str) -> Estimate | None:
        """Return `metric` minus that of `other`, paired by text block, or None if their texts differ."""
        if self.record.data != other.record.data:
            return None
        return estimate_paired_difference(
            metric,
            partial(self.reader.select_measurements, self.record),
            partial(other.reader.select_measurements, other.record),
        )

    def find_counterpart(self, decoder: str) -> CaseResult | None:
        """Return the first case of the same run in which `decoder` ran the same workload."""
        for record in self.reader.cases_by_workload[self.case.workload_key]:
            if record.case.decoder == decoder:
                return CaseResult(self.reader, record, self.decoder_names)
        return None

    def get_setting(self, name: str) -> Any:
        return self.case.get_setting(name)

    def describe_settings(self, names: Iterable[str]) -> str:
        return describe_settings(self.case, names)


@dataclass(frozen=True, eq=False)
class ResultGroup:
    """The cases of one task on one machine, so that no table or chart compares two machines."""

    results: list[CaseResult]  # the latest result of each case at the latest commit
    styles: dict[str, SeriesStyle]  # by label
    history: list[CaseResult] = field(default_factory=list)  # all results, oldest first
    readers: Sequence[RunReader] = ()  # of all runs in the report, oldest first
    machine_number: int | None = None  # None if the report has only one machine

    @property
    def task_name(self) -> str:
        return self.results[0].case.task

    @property
    def task(self) -> Task:
        return self.results[0].task

    @cached_property
    def varying_settings(self) -> list[str]:
        """The settings that differ between cases, without a tokenizer that follows from the model."""
        has_tokenizer_axis = len(self._model_tokenizer_pairs) > self.count_values("model")
        names = [name for name in SETTINGS if name != "tokenizer" or has_tokenizer_axis]
        return [name for name in names if self.count_values(name) > 1]

    @cached_property
    def _model_tokenizer_pairs(self) -> list[tuple[str, str | None]]:
        return list(dict.fromkeys((result.case.model, result.case.tokenizer) for result in self.results))

    @property
    def workload_settings(self) -> list[str]:
        """The varying settings that are not already part of a case's label."""
        return [name for name in self.varying_settings if name != self.task.series_setting]

    @cached_property
    def recorded_metrics(self) -> list[str]:
        """The metrics that the decoders reported through `record_metric`."""
        metrics = dict.fromkeys(metric for result in self.results for metric in result.metrics)
        return list(filter(is_recorded_metric, metrics))

    def with_results(self, results: Iterable[CaseResult]) -> Self:
        return replace(self, results=list(results))

    def filter_by_metrics(self, *metrics: str) -> Self:
        """Keep the results that have the status `ok` and all of `metrics`."""
        return self.with_results(result for result in self.results if result.has_metrics(*metrics))

    def split_by_settings(self, *free_settings: str) -> list[Self]:
        """Split into subgroups with the same data, in which only the decoder and `free_settings` vary."""
        fixed_settings = [name for name in self.varying_settings if name not in free_settings]
        subgroups = group_by(
            self.results, lambda result: (result.record.data, *map(result.get_setting, fixed_settings))
        )
        return [self.with_results(results) for results in subgroups]

    def count_values(self, setting: str) -> int:
        """Return the number of distinct values of `setting`."""
        return len({result.get_setting(setting) for result in self.results})

    def get_color(self, result: CaseResult) -> str:
        return self.styles[result.label].color

    def get_run_label(self, reader: RunReader, template: str = "run {number} ({name})") -> str:
        """Identify a run by its number in the table of runs, and by its commit or else its start time."""
        name = format_commit(reader.run, "+") or f"{reader.run.started:%m-%d %H:%M}"
        return template.format(number=self.readers.index(reader) + 1, name=name)

    def make_id(self, name: str) -> str:
        """Qualify `name` with the task and the machine, for use as a file name or an HTML anchor."""
        parts = [name] if self.task_name == DEFAULT_TASK else [self.task_name, name]
        if self.machine_number:
            parts.append(f"machine{self.machine_number}")
        return "-".join(parts)

    def describe_common_settings(self) -> str:
        """Describe the scored text, the settings that all cases have in common, and the machine."""
        omitted_settings = {*self.varying_settings, *_SETTINGS_SHOWN_ONLY_IF_VARYING}
        if "words" in self.task.settings:  # the text is described together with its word count
            omitted_settings.add("text")
        common_settings = [
            name for name in SETTINGS if name not in omitted_settings and self.count_values(name) == 1
        ]
        parts = [self._describe_scored_text(), self.results[0].describe_settings(common_settings)]
        if "tokenizer" not in {*omitted_settings, *common_settings}:
            pairs = self._model_tokenizer_pairs
            parts += [f"tokenizer {tokenizer} for {model}" for model, tokenizer in pairs if tokenizer]
        draft_models = {result.case.draft_model for result in self.results} - {None}
        if len(draft_models) == 1:
            parts.append(DECODER_SETTINGS["draft_model"].format_value(*draft_models))
        settings = ", ".join(filter(None, parts))
        machine = f"on {self._describe_machine()}"
        return f"{settings}; {machine}" if settings else machine

    def describe_case(self, result: CaseResult) -> str:
        """Return a name that distinguishes `result` from the other cases of the group."""
        workload = self.describe_workload(result)
        return f"{result.label} ({workload})" if workload else result.label

    def describe_workload(self, result: CaseResult) -> str:
        """List the settings that distinguish the workload of `result` from the others of the group."""
        return result.describe_settings(self.workload_settings)

    def _describe_scored_text(self) -> str:
        """Return the word count and the source of the scored text, or "" unless there is exactly one."""
        scored_results = [result for result in self.results if "words" in result.metrics]
        if len({(result.record.data, result["words"]) for result in scored_results}) != 1:
            return ""
        result = scored_results[0]
        return f"{result['words']:,.0f} words of {result.record.data_source}"

    def _describe_machine(self) -> str:
        reader = self.results[0].reader
        if self.machine_number:
            return f"machine {self.machine_number} ({reader.machine})"
        machine = reader.run.machine
        return " and ".join(str(value) for key, value in machine.items() if key not in _MACHINE_DETAILS)


def build_result_groups(readers: Sequence[RunReader]) -> list[ResultGroup]:
    """Return one group for each machine and task. `readers` must be ordered oldest first."""
    records = [(reader, record) for reader in readers for record in reader.run.cases]
    decoder_names = shorten_decoder_names(record.case.decoder for _, record in records)
    results = [CaseResult(reader, record, decoder_names) for reader, record in records if record.status]
    styles = assign_styles(result.label for result in results)
    results_by_machine = group_by(results, lambda result: result.reader.machine)
    groups = []
    for machine_number, machine_results in enumerate(results_by_machine, 1):
        for task_results in group_by(_select_latest(machine_results), lambda result: result.case.task):
            task_name = task_results[0].case.task
            groups.append(
                ResultGroup(
                    results=_sort_for_comparison(task_results),
                    styles=styles,
                    history=[result for result in machine_results if result.case.task == task_name],
                    readers=readers,
                    machine_number=machine_number if len(results_by_machine) > 1 else None,
                )
            )
    return groups


def _select_latest(results: Sequence[CaseResult]) -> list[CaseResult]:
    """Return the latest result of each case that was measured at the latest commit."""
    commit = results[-1].reader.run.git_commit
    results_by_id = {result.record.id: result for result in results if result.reader.run.git_commit == commit}
    return list(results_by_id.values())


def _sort_for_comparison(results: Sequence[CaseResult]) -> list[CaseResult]:
    """Make the cases of a comparison group adjacent, and within it the cases of a workload."""
    sorted_results = []
    for comparison_group in group_by(results, lambda result: result.case.comparison_group):
        for workload_results in group_by(comparison_group, lambda result: result.case.workload_key):
            sorted_results += workload_results
    return sorted_results
