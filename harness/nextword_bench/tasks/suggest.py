"""The `suggest` task: a model suggests the next word at each position of a text, as on a keyboard."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import cast, override

from nextword_bench.config.case import Case
from nextword_bench.decoders.specs import DEFAULT_DECODER
from nextword_bench.errors import UsageError
from nextword_bench.measurement.case_runner import SHORT_CALL_MS, CaseRunner, Invoker
from nextword_bench.measurement.measurements import Measurement, MeasurementSet
from nextword_bench.measurement.statistics import DerivedMetric, estimate_clustered_quantile
from nextword_bench.measurement.timer import TimingResult
from nextword_bench.models.names import BUILT_IN_MODELS, TrainedModel, is_custom_model
from nextword_bench.suggestion.protocol import SUGGESTION_COUNT
from nextword_bench.system.percent import format_percent
from nextword_bench.tasks import evaluation_text, suggestion_accuracy
from nextword_bench.tasks.evaluation_text import EvaluationText, SuggestInput
from nextword_bench.tasks.protocol import (
    MIN_SAMPLES_FOR_P95,
    CaseContext,
    RunContext,
    TaskDriver,
    Workload,
    format_data_id,
)
from nextword_bench.tasks.suggestion_accuracy import LineCounts, SuggestOutput
from nextword_bench.verification.schema import VerificationResult
lazy from nextword_bench.entry import MeasuredModel
lazy from nextword_bench.system.process_group import get_process_group
lazy from nextword_bench.verification.reference_worker import ReferenceWorker

# Limits on the fraction of the text that a model was trained on. A small overlap is normal in real text.
_MIN_NOTED_OVERLAP = 0.05
_MIN_REJECTED_OVERLAP = 0.25


@dataclass(frozen=True, kw_only=True)
class SuggestWorkload(Workload[SuggestInput]):
    lines: list[str]  # the scored text
    inputs: list[SuggestInput]  # the timed parts of it

    @override
    def get_input(self, sample: int) -> SuggestInput:
        return self.inputs[sample % len(self.inputs)]


class SuggestRunner(CaseRunner[SuggestInput, SuggestOutput]):
    """A runner that clears the suggester's cache before each input, so that inputs may repeat."""

    @override
    def _create_decoder(self) -> None:
        self._suggester = self._model.make_suggester(self._case.decoder)

    @override
    def _run_input(self, item: SuggestInput, invoke: Invoker, new_tokens: int | None) -> SuggestOutput:
        self._reset_context(item)
        texts = [item.line[:offset] for offset in item.offsets]
        suggest = self._suggester.suggest
        predictions = invoke(lambda _: [suggest(text, SUGGESTION_COUNT) for text in texts])
        return _convert_predictions(predictions)

    @override
    def time_first_call(self, item: SuggestInput) -> MeasurementSet:
        self._rehearsal_input = item
        timing = self._time_prediction(item.line[: item.offsets[0]])
        measurements = MeasurementSet()
        measurements.add("first_call_ms", timing.latency_ms)
        return measurements

    @override
    def time_sample(self, item: SuggestInput, sample: int) -> tuple[SuggestOutput, MeasurementSet]:
        """Time each prediction separately. The `step` of a measurement is the index of its prediction."""
        if self._last_latency_ms < SHORT_CALL_MS:
            self._rehearse_call(item, None)
        timings = self._time_predictions(item)
        self._last_latency_ms = sum(timing.latency_ms for timing in timings)
        measurements = MeasurementSet()
        for index, timing in enumerate(timings):
            measurements.add("latency_ms", timing.latency_ms, sample, index)
        return _convert_predictions([timing.result for timing in timings]), measurements

    @override
    def count_operations(self, item: SuggestInput) -> int:
        return len(item.offsets)

    def score_lines(self, lines: Sequence[str]) -> list[LineCounts]:
        return suggestion_accuracy.score_lines(self._suggester, lines)

    @override
    def _rehearse_call(self, item: SuggestInput, new_tokens: int | None) -> None:
        self._time_predictions(self._rehearsal_input)

    def _reset_context(self, item: SuggestInput) -> None:
        """Put the suggester in the state that follows the prediction of the preceding word."""
        self._suggester.clear_cache()
        if item.previous_offset is not None:
            self._suggester.suggest(item.line[: item.previous_offset], SUGGESTION_COUNT)

    def _time_predictions(self, item: SuggestInput) -> list[TimingResult[Sequence[tuple[str, float]]]]:
        self._reset_context(item)
        return [self._time_prediction(item.line[:offset]) for offset in item.offsets]

    def _time_prediction(self, text: str) -> TimingResult[Sequence[tuple[str, float]]]:
        suggest = self._suggester.suggest
        return self._time_call(lambda _: suggest(text, SUGGESTION_COUNT))


def _convert_predictions(predictions: Sequence[Sequence[tuple[str, float]]]) -> SuggestOutput:
    """Convert to plain tuples, since the parent process cannot unpickle the classes of another checkout."""
    return [[(word, probability) for word, probability in suggestions] for suggestions in predictions]


class SuggestDriver(TaskDriver[SuggestWorkload, SuggestRunner, SuggestOutput]):
    runner_class = SuggestRunner

    def __init__(self) -> None:
        self._texts_by_file: dict[str, EvaluationText] = {}
        self._texts_by_group: dict[Case, EvaluationText] = {}
        self._counts_by_model: dict[tuple[str, str | None], list[LineCounts]] = {}

    @override
    def check_inputs(self, cases: Sequence[Case]) -> None:
        for case in cases:
            if case.text:
                self._read_text(case.text, case.encoding)

    @override
    def select_inputs(
        self, cases: Sequence[Case], suite_cases: Sequence[Case], reference: ReferenceWorker
    ) -> None:
        """Select the text of each comparison group. A shard gets the same text as the whole suite."""
        default_word_count = evaluation_text.TRANSFORMER_WORD_COUNT
        if all(map(_has_trained_model, suite_cases)):
            default_word_count = evaluation_text.DEFAULT_WORD_COUNT
        held_out_text = None
        for group in dict.fromkeys(case.comparison_group for case in cases):
            if group.text:
                text = self._read_text(group.text, group.encoding)
            else:
                text = held_out_text = held_out_text or _select_held_out_text(suite_cases, reference)
            word_count = group.words or default_word_count
            self._texts_by_group[group] = evaluation_text.sample_passages(text, word_count, group.seed)

    @override
    def build_workload(self, case: Case, reference: ReferenceWorker, max_samples: int) -> SuggestWorkload:
        text = self._texts_by_group[case.comparison_group]
        return reference.apply_function(_prepare_workload, case, text, max_samples)

    @override
    def verify_outputs(
        self,
        context: CaseContext[SuggestWorkload, SuggestRunner],
        outputs: Mapping[int, SuggestOutput],
        reference_outputs: Mapping[int, SuggestOutput],
    ) -> VerificationResult:
        context.close_worker()  # frees its memory for the reference's float32 model
        items = [context.workload.get_input(sample) for sample in outputs]
        return context.reference.apply_function(_verify_outputs, context.case, items, list(outputs.values()))

    @override
    def evaluate_outputs(
        self,
        context: RunContext[SuggestWorkload, SuggestRunner],
        outputs: Sequence[SuggestOutput],
        measurements: MeasurementSet,
        result: VerificationResult,
    ) -> VerificationResult:
        """Add the accuracy counts. The reference decoder computes them once for each model."""
        model_key = context.case.model, context.case.tokenizer
        if model_key not in self._counts_by_model:
            chunks = evaluation_text.split_into_chunks(context.workload.lines)
            counts_by_chunk = context.map_across_ranks(_score_chunk, chunks)
            self._counts_by_model[model_key] = [*counts for counts in counts_by_chunk]
        result.measurements.extend(suggestion_accuracy.sum_into_blocks(self._counts_by_model[model_key]))
        rank_count = get_process_group().world_size
        launch_note = f"scored by {rank_count} processes" if rank_count > 1 else ""
        return result.add_notes(context.workload.note, launch_note)

    @override
    def score_decoder(self, context: CaseContext[SuggestWorkload, SuggestRunner]) -> MeasurementSet:
        """Score the text in chunks, each within the timeout of one call."""
        with context.open_worker(context.case) as worker:
            runner = worker.get_proxy(context.timeout)
            chunks = evaluation_text.split_into_chunks(context.workload.lines)
            counts_by_line = [*runner.score_lines(chunk) for chunk in chunks]
        return suggestion_accuracy.sum_into_blocks(counts_by_line)

    @override
    def summarize_output(self, output: SuggestOutput) -> object:
        """Omit the probabilities, which depend on rounding."""
        return [[word for word, _ in suggestions] for suggestions in output]

    @override
    def derive_timing_metrics(self, measurements: Sequence[Measurement]) -> Iterator[DerivedMetric]:
        """Derive the latency of one prediction. The predictions of a sample are not independent."""
        yield "latency_ms", estimate_clustered_quantile(_cluster_by_sample(measurements, "latency_ms"), 0.5)
        clusters = _cluster_by_sample(measurements, "latency_ms", "warmup_ms")
        if sum(map(len, clusters)) >= MIN_SAMPLES_FOR_P95:
            yield "latency_p95_ms", estimate_clustered_quantile(clusters, 0.95)

    @override
    def derive_score_metrics(self, measurements: Sequence[Measurement]) -> Iterator[DerivedMetric]:
        return suggestion_accuracy.derive_accuracy_metrics(measurements)

    def _read_text(self, file_name: str, encoding: str | None) -> EvaluationText:
        if file_name not in self._texts_by_file:
            self._texts_by_file[file_name] = evaluation_text.read_evaluation_text(file_name, encoding)
        return self._texts_by_file[file_name]


DRIVER = SuggestDriver


def _cluster_by_sample(measurements: Sequence[Measurement], *metrics: str) -> list[list[float]]:
    values_by_sample: dict[int | None, list[float]] = {}
    for measurement in measurements:
        if measurement.metric in metrics:
            values_by_sample.setdefault(measurement.sample, []).append(measurement.value)
    return list(values_by_sample.values())


def _has_trained_model(case: Case) -> bool:
    """Return whether the model is one of this package's n-grams or LSTMs, whose corpus may be known."""
    return case.is_local_model and not is_custom_model(case.model)


def _select_held_out_text(suite_cases: Sequence[Case], reference: ReferenceWorker) -> EvaluationText:
    """Select the text for the cases that name no file."""
    model_names = dict.fromkeys(
        case.model
        for case in suite_cases
        if case.text is None and _has_trained_model(case) and case.model not in BUILT_IN_MODELS
    )
    passages_by_model = {name: reference.read_test_passages(name) for name in model_names}
    return evaluation_text.select_held_out_text(passages_by_model)


def _prepare_workload(
    reference: ReferenceWorker, case: Case, text: EvaluationText, max_samples: int
) -> SuggestWorkload:
    """Build the workload, and cache a local model's kernels so that no case pays the compiler's memory."""
    model = reference.load_causal_model(case)
    overlap = 0.0
    if _has_trained_model(case):
        overlap = cast(TrainedModel, model).compute_training_overlap(text.passages) or 0.0
    overlap_percent = format_percent(overlap, 0, round_down=True)
    overlap_note = f"{case.model} was trained on {overlap_percent}% of {text.name}"
    if overlap >= _MIN_REJECTED_OVERLAP:
        raise UsageError(
            f"{overlap_note}, which would inflate its accuracy; name text that it has not seen with --text"
        )

    inputs = list(islice(evaluation_text.generate_inputs(text.passages, case.seed), max_samples + 1))
    memory_input = inputs[-1]
    if case.is_local_model:
        suggester = MeasuredModel(model).make_suggester(DEFAULT_DECODER)
        for offset in memory_input.offsets:
            suggester.suggest(memory_input.line[:offset], SUGGESTION_COUNT)
    return SuggestWorkload(
        data_id=format_data_id(text.name, text.passages),
        revision=model.info.revision,
        size_bytes=model.info.size_bytes,
        attention_implementation=model.info.attention_implementation,
        seed=case.seed,
        memory_input=memory_input,
        note=overlap_note if overlap >= _MIN_NOTED_OVERLAP else "",
        lines=text.passages,
        inputs=inputs,
    )


def _verify_outputs(
    reference: ReferenceWorker, case: Case, items: Sequence[SuggestInput], outputs: Sequence[SuggestOutput]
) -> VerificationResult:
    result = suggestion_accuracy.verify_suggestions(
        reference.load_suggester(case),
        items,
        outputs,
        lambda text: reference.calibrate_logit_tolerance(case, text),
        case,
    )
    return reference.add_placement_note(case, result)


def _score_chunk(reference: ReferenceWorker, case: Case, lines: Sequence[str]) -> list[LineCounts]:
    return suggestion_accuracy.score_lines(reference.load_suggester(case), lines)
