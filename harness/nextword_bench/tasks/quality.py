"""The `quality` task: real text is forced through a decoder, whose logits are compared with float32's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import override

from nextword_bench.config.case import Case
from nextword_bench.config.tasks import EXACT_DIVERGENCE
from nextword_bench.errors import WorkerError
from nextword_bench.measurement.decoder_io import GenerateOutput
from nextword_bench.measurement.measurements import Measurement, MeasurementSet
from nextword_bench.measurement.statistics import DerivedMetric
from nextword_bench.tasks import quality_metrics
from nextword_bench.tasks.generate import compile_kernels
from nextword_bench.tasks.protocol import CaseContext, RunContext
from nextword_bench.tasks.quality_runner import QualityRunner
from nextword_bench.tasks.quality_workload import (
    Passage,
    QualityWorkload,
    build_quality_workload,
    read_quality_text,
)
from nextword_bench.tasks.token_driver import TokenDriver
from nextword_bench.verification.schema import VerificationResult
lazy from nextword_bench.verification.reference_worker import ReferenceWorker

_ROWS_PER_CHUNK = 16  # of logits in memory at once: 10 MB for a vocabulary of 150,000

type _Context = CaseContext[QualityWorkload, QualityRunner]
type _RunContext = RunContext[QualityWorkload, QualityRunner]


@dataclass
class _Scores:
    """The measurements of one case's passages so far."""

    measurements: MeasurementSet = field(default_factory=MeasurementSet)
    error: str = ""  # why some passage was not forced, in which case no measurement is reported

    def list_values(self, metric: str) -> list[float]:
        return [measurement.value for measurement in self.measurements.values if measurement.metric == metric]


class QualityDriver(TokenDriver[QualityWorkload, QualityRunner]):
    runner_class = QualityRunner

    def __init__(self) -> None:
        self._partial_scores: dict[Case, _Scores] = {}  # from `complete_outputs` until `verify_outputs`

    @override
    def check_inputs(self, cases: Sequence[Case]) -> None:
        for case in {case.text: case for case in cases if case.text}.values():
            read_quality_text(case)

    @override
    def build_workload(self, case: Case, reference: ReferenceWorker, max_samples: int) -> QualityWorkload:
        return reference.apply_function(_prepare_workload, case, max_samples)

    @override
    def complete_outputs(self, context: _RunContext, outputs: list[GenerateOutput]) -> MeasurementSet:
        """Score all passages but that of the memory pass, which may replace the worker and its logits."""
        workload = context.workload
        passages = [passage for passage in workload.scored_passages if passage is not workload.memory_passage]
        scores = self._partial_scores[context.case] = _Scores()
        _score_passages(context, passages, scores, context.report_progress)
        return MeasurementSet()

    @override
    def verify_outputs(
        self,
        context: _Context,
        outputs: Mapping[int, GenerateOutput],
        reference_outputs: Mapping[int, GenerateOutput],
    ) -> VerificationResult:
        """Accept any logits, however lossy, provided that the decoder followed the forced text."""
        scores = self._partial_scores.pop(context.case, None)
        if error := next((output.error for output in outputs.values() if output.error), ""):
            return VerificationResult(None, error, MeasurementSet())
        if scores is None:  # a guard has checked the forced text in `score_decoder`
            return VerificationResult("inexact", "", MeasurementSet())
        _score_passages(context, [context.workload.memory_passage], scores)
        if scores.error:
            missing = dict.fromkeys(quality_metrics.QUALITY_METRICS, "it did not follow the forced text")
            return VerificationResult(None, scores.error, MeasurementSet(missing=missing))

        divergences, matches = scores.list_values("token_kl"), scores.list_values("token_top1")
        scores.measurements.add("tokens_checked", len(matches))
        scores.measurements.add("tokens_agreed", sum(matches))
        if sum(divergences) / len(divergences) >= EXACT_DIVERGENCE:
            return VerificationResult("inexact", "", scores.measurements)
        return VerificationResult("same" if all(matches) else "near-tie", "", scores.measurements)

    @override
    def evaluate_outputs(
        self,
        context: _RunContext,
        outputs: Sequence[GenerateOutput],
        measurements: MeasurementSet,
        result: VerificationResult,
    ) -> VerificationResult:
        """Add no bandwidth, since a lossy decoder reads fewer bytes than the model and its cache have."""
        return result

    @override
    def score_decoder(self, context: _Context) -> MeasurementSet:
        scores = _Scores()
        _score_passages(context, context.workload.scored_passages, scores)
        if scores.error:
            raise WorkerError(scores.error)
        return scores.measurements

    @override
    def derive_score_metrics(self, measurements: Sequence[Measurement]) -> Iterator[DerivedMetric]:
        return quality_metrics.derive_quality_metrics(measurements)


DRIVER = QualityDriver


def _prepare_workload(reference: ReferenceWorker, case: Case, sample_count: int) -> QualityWorkload:
    model = reference.load_causal_model(case)
    workload = build_quality_workload(case, model, sample_count)
    compile_kernels(case, model, workload.memory_input)
    quality_metrics.load_float32_reference(reference, case)  # skips the case before anything is timed
    return workload


def _score_passages(
    context: _Context,
    passages: Sequence[Passage],
    scores: _Scores,
    report_progress: Callable[[float], None] = lambda _: None,
) -> None:
    """Add `passages` to `scores`, up to the first error. The logits go to the reference worker in chunks."""
    case, data_id = context.case, context.workload.data_id
    with context.open_worker(case) as worker:
        runner = worker.get_proxy(context.timeout)
        for scored_count, passage in enumerate(passages, start=1):
            scores.error = scores.error or runner.force_passage(passage)
            if scores.error:
                return
            for start in range(0, case.new_tokens, _ROWS_PER_CHUNK):
                positions = range(start, min(start + _ROWS_PER_CHUNK, case.new_tokens))
                logits = runner.read_logits(passage, positions)
                scores.measurements.extend(
                    context.reference.apply_function(
                        quality_metrics.compare_logits, case, data_id, passage, positions, logits
                    )
                )
            report_progress(scored_count / len(passages))
