"""The `compare` command's analysis of two stored runs.

Their calls were not interleaved, so a time verdict must allow for drift in the machine's speed.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from nextword_bench.config.case import Case
from nextword_bench.config.metrics import TIME_METRICS
from nextword_bench.config.suite_expansion import resolve_case_limits
from nextword_bench.config.thresholds import RegressionLimits, parse_percentage
from nextword_bench.decoders.specs import HUGGINGFACE_REFERENCE, get_decoder_spec
from nextword_bench.errors import UsageError
from nextword_bench.guard.acceptance import (
    Acceptance,
    apply_acceptances,
    parse_acceptances,
    read_commit_acceptances,
)
from nextword_bench.guard.repository import Repository
from nextword_bench.guard.suite_diff import SuiteCases, SuiteDiff
from nextword_bench.measurement.statistics import Estimate, estimate_paired_ratio
from nextword_bench.results.output_directory import resolve_run_directory
from nextword_bench.results.reader import RunReader
from nextword_bench.results.schema import CaseRecord, Run
from nextword_bench.results.verdicts import (
    Comparison,
    Verdict,
    check_budgets,
    check_verified,
    classify_time_ratio,
    compare_metrics,
    compare_statuses,
)
from nextword_bench.system.paths import PathLike, abbreviate_home

_DEFAULT_DRIFT = 1.0  # the speed of a shared machine varies by a factor of 2
_RESIDUAL_DRIFT = 0.05  # remains relative to a reference case, because drift does not slow all code equally
_REFERENCE_LIBRARIES = ("python", "torch", "transformers")  # these determine the reference case's speed
_GUARD_ADVICE = "`guard` would decide it"
_TEXT_INDEPENDENT_METRICS = ("model_size_mb", "model_memory_mb")


def compare_saved_runs(
    base_directory: PathLike,
    new_directory: PathLike,
    threshold: str | float | None,
    drift: str | float | None,
    strict: bool,
    accept: Iterable[str],
) -> Comparison:
    """Return the verdicts on two stored runs. The last four arguments are the flags of those names.

    `threshold` is the relative slowdown that counts as a regression, and replaces that of both runs' suites.
    `drift` is the relative change in the machine's speed that may have occurred between the runs.
    """
    time_threshold = None if threshold is None else parse_percentage("--threshold", threshold)
    max_drift = _DEFAULT_DRIFT if drift is None else parse_percentage("--drift", drift)
    acceptances = parse_acceptances(accept)
    base_directory, new_directory = (
        resolve_run_directory(base_directory),
        resolve_run_directory(new_directory),
    )
    base, new = RunReader(base_directory), RunReader(new_directory)
    suite_diff = SuiteDiff(_resolve_cases(base.run, time_threshold), _resolve_cases(new.run, time_threshold))
    verdicts = list(_RunComparator(base, new, suite_diff, max_drift).compute_verdicts())
    commit_acceptances, notes = _read_run_acceptances(base.run, new.run)
    notes += apply_acceptances(verdicts, [*acceptances, *commit_acceptances], suite_diff.list_cases())
    environments = {"base": base.run.machine | base.run.versions, "new": new.run.machine | new.run.versions}
    return Comparison(
        base=abbreviate_home(str(base_directory)),
        new=abbreviate_home(str(new_directory)),
        strict=strict,
        verdicts=verdicts,
        cases={case.id: case for case in suite_diff.list_cases()},
        notes=[
            *suite_diff.list_notes(),
            *notes,
            *_describe_differences(environments["base"], environments["new"]),
        ],
        environments=environments,
    )


def _resolve_cases(run: Run, threshold: float | None) -> SuiteCases:
    devices = list(dict.fromkeys(record.case.device for record in run.cases))
    return SuiteCases(
        cases={record.id: record.case for record in run.cases},
        limits=resolve_case_limits(run.suite, devices, int(run.machine["cores"])),
        time_threshold=run.suite.threshold if threshold is None else threshold,
    )


def _read_run_acceptances(base: Run, new: Run) -> tuple[list[Acceptance], list[str]]:
    """Read the trailers between the runs' commits, if the current directory's repository has both."""
    if base.git_commit and new.git_commit:
        with suppress(UsageError):  # there is no repository
            return read_commit_acceptances(
                Repository.from_working_directory(), base.git_commit, new.git_commit
            )
    return [], []


@dataclass(frozen=True)
class _RunComparator:
    """Two stored runs, and the parameters of their comparison."""

    base: RunReader
    new: RunReader
    suite_diff: SuiteDiff
    drift: float

    def compute_verdicts(self) -> Iterator[Verdict]:
        base_ids = self.suite_diff.base_ids
        removed_records = [self.base.records[case_id] for case_id in self.suite_diff.list_removed_ids()]
        removed_cases = _index_cases(removed_records)
        added_cases = _index_cases(record for record in self.new.run.cases if record.id not in base_ids)
        for new_record in self.new.run.cases:
            case_id = new_record.id
            base_record = self.base.records[base_ids[case_id]] if case_id in base_ids else None
            limits = self.suite_diff.get_limits(case_id)
            status_verdict = compare_statuses(base_record, new_record)
            if status_verdict is not None:
                if base_record is None:
                    status_verdict.note += _describe_similar_case(new_record.case, removed_cases)
                yield status_verdict
            elif base_record and new_record.is_comparable:
                yield from self._compare_case(base_record, new_record, limits)
            if new_record.is_comparable:
                yield from check_verified(new_record)
                new_values = self.new.get_metric_values(new_record)
                yield from check_budgets(case_id, new_values, limits, new_record.missing)
        for base_record in removed_records:
            verdict = compare_statuses(base_record, None)
            assert verdict is not None
            verdict.note += _describe_similar_case(base_record.case, added_cases)
            verdict.is_removed = base_record.status != "skipped"
            yield verdict

    def _compare_case(
        self, base_record: CaseRecord, new_record: CaseRecord, limits: RegressionLimits
    ) -> Iterator[Verdict]:
        case_id = new_record.id
        for metric in TIME_METRICS:
            if metric in self.base.estimates[base_record.id] and metric in self.new.estimates[case_id]:
                yield self._compare_time(base_record, new_record, metric, limits.thresholds[metric])
        text_change = _describe_text_change(base_record, new_record)
        base_values = self.base.get_metric_values(base_record)
        new_values = self.new.get_metric_values(new_record)
        for verdict in compare_metrics(case_id, base_values, new_values, limits):
            if text_change and verdict.metric not in _TEXT_INDEPENDENT_METRICS:
                verdict.verdict, verdict.note = "inconclusive", text_change
            yield verdict

    def _compare_time(
        self, base_record: CaseRecord, new_record: CaseRecord, metric: str, threshold: float
    ) -> Verdict:
        case_id = new_record.id
        base_time, new_time = self.base.estimates[base_record.id][metric], self.new.estimates[case_id][metric]
        verdict = Verdict(
            case=case_id, metric=metric, base=base_time.value, new=new_time.value, verdict="inconclusive"
        )
        verdict.call_count = min(
            len(reader.get_sample_values(record.group_index, record.id, metric))
            for reader, record in ((self.base, base_record), (self.new, new_record))
        )
        reason = self._find_incomparability_reason(base_record, new_record, metric)
        if reason:
            verdict.note = f"times cannot be compared: {reason}"
            return verdict
        base_ratio = _estimate_relative_time(self.base, base_record, metric)
        new_ratio = _estimate_relative_time(self.new, new_record, metric)
        if base_ratio and new_ratio and self._has_same_reference(base_record, new_record):
            ratio = _divide_estimates(new_ratio, base_ratio, min(self.drift, _RESIDUAL_DRIFT))
            _apply_ratio(verdict, ratio, threshold, _GUARD_ADVICE)
            method_note = f"taken relative to {HUGGINGFACE_REFERENCE} in each run"
            verdict.note = "; ".join(filter(None, [method_note, verdict.note]))
        else:
            ratio = _divide_estimates(new_time, base_time, self.drift)
            is_reference_absent = not (base_ratio and new_ratio) and _can_adjust_for_drift(new_record.case)
            _apply_ratio(verdict, ratio, threshold, self._describe_next_steps(is_reference_absent))
        return verdict

    def _describe_next_steps(self, is_reference_absent: bool) -> str:
        """State what would decide a time that is not relative to the reference case's."""
        if not self.drift:
            return _GUARD_ADVICE
        next_steps = f"use `guard`, or on a quiet machine lower --drift from {self.drift:.0%}"
        if is_reference_absent:
            return f"time {HUGGINGFACE_REFERENCE} beside it in both runs to cancel the drift, {next_steps}"
        return next_steps

    def _find_incomparability_reason(
        self, base_record: CaseRecord, new_record: CaseRecord, metric: str
    ) -> str:
        """Return why the runs' values of `metric` cannot be compared, or an empty string if they can."""
        reason = (
            _describe_text_change(base_record, new_record)
            or "; ".join(_describe_differences(self.base.run.machine, self.new.run.machine))
            or base_record.missing.get("speedup")
            or new_record.missing.get("speedup")
        )
        if reason:
            return reason
        if metric == "ttft_ms":
            base_has_step_times = _has_step_times(self.base, base_record)
            if base_has_step_times != _has_step_times(self.new, new_record):
                return "one is from step callbacks, and one from single-token calls"
        return ""

    def _has_same_reference(self, base_record: CaseRecord, new_record: CaseRecord) -> bool:
        """Return whether the reference case ran the same model with the same libraries in both runs."""
        return base_record.revision == new_record.revision and all(
            self.base.run.versions.get(library) == self.new.run.versions.get(library)
            for library in _REFERENCE_LIBRARIES
        )


def _has_step_times(reader: RunReader, record: CaseRecord) -> bool:
    """Return whether `ttft_ms` is from step callbacks. Older runs lack `ttft_method`, but have `step_ms`."""
    return not reader.select_measurements(record, "step_ms").empty


def _can_adjust_for_drift(case: Case) -> bool:
    """Return whether the reference of `case` is transformers' decoder, and the case does not call it too."""
    reference_spec = get_decoder_spec(case.reference_decoder)
    return reference_spec.calls_generate and not get_decoder_spec(case.decoder).calls_generate


def _estimate_relative_time(reader: RunReader, record: CaseRecord, metric: str) -> Estimate | None:
    """Return the case's time divided by that of transformers' decoder, if the two were interleaved."""
    if not _can_adjust_for_drift(record.case):
        return None
    case_times = reader.get_sample_values(record.group_index, record.id, metric)
    reference_times = reader.get_sample_values(record.group_index, record.case.workload_key.id, metric)
    samples = sorted(case_times.keys() & reference_times.keys())
    if not samples:
        return None
    return estimate_paired_ratio(
        [case_times[sample] for sample in samples], [reference_times[sample] for sample in samples]
    )


def _divide_estimates(new: Estimate, base: Estimate, drift: float) -> Estimate:
    """Return `new` / `base` for independent estimates, with the interval widened by `drift`."""
    ratio = new.value / base.value
    if not (base.low and base.high and new.low and new.high):
        return Estimate(ratio)
    lower_log_margin = math.hypot(math.log(new.value / new.low), math.log(base.high / base.value))
    upper_log_margin = math.hypot(math.log(new.high / new.value), math.log(base.value / base.low))
    return Estimate(
        ratio,
        ratio / math.exp(lower_log_margin) / (1 + drift),
        ratio * math.exp(upper_log_margin) * (1 + drift),
    )


def _apply_ratio(verdict: Verdict, ratio: Estimate, threshold: float, advice: str) -> None:
    """Store `ratio` and its classification in `verdict`. `advice` ends the note of an inconclusive one."""
    verdict.ratio, verdict.low, verdict.high = ratio.value, ratio.low, ratio.high
    verdict.verdict = classify_time_ratio(ratio, threshold)
    if ratio.low is None:
        verdict.note = "too few samples for an interval; run with at least 6"
    elif verdict.verdict == "inconclusive":
        verdict.note = (
            f"noise and drift between the runs could hide a slowdown of {ratio.value / ratio.low - 1:.0%}; "
            f"{advice}"
        )


def _describe_text_change(base_record: CaseRecord, new_record: CaseRecord) -> str:
    if base_record.data_source == new_record.data_source:
        return ""
    return f"the text was {base_record.data_source} and is now {new_record.data_source}"


def _describe_differences(base: Mapping[str, str | int], new: Mapping[str, str | int]) -> list[str]:
    return [
        f"{key} was {base.get(key)} and is now {new.get(key)}"
        for key in {**base, **new}
        if base.get(key) != new.get(key)
    ]


def _index_cases(records: Iterable[CaseRecord]) -> dict[Hashable, str]:
    """Index `records` by their leave-one-out keys. The first record wins a key."""
    index: dict[Hashable, str] = {}
    for record in records:
        for key, omitted_setting in _generate_leave_one_out_keys(record.case):
            index.setdefault(key, omitted_setting)
    return index


def _describe_similar_case(case: Case, unmatched_cases: Mapping[Hashable, str]) -> str:
    """Return a note suffix that names the one setting in which an unmatched case differs from `case`."""
    for key, _ in _generate_leave_one_out_keys(case):
        if key in unmatched_cases:
            return f"; the other run has it with {unmatched_cases[key]}"
    return ""


def _generate_leave_one_out_keys(case: Case) -> Iterator[tuple[Hashable, str]]:
    """Yield, for every setting of `case`, a key of all other settings and the text "setting = value"."""
    names = [name for name in Case.model_fields if name != "is_local_model"]  # which follows from the model
    values = [getattr(case, name) for name in names]
    for index, name in enumerate(names):
        yield (name, *values[:index], *values[index + 1 :]), f"{name} = {values[index]}"
