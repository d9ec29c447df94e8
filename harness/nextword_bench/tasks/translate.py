"""The `translate` task: an encoder-decoder is timed on some sentence pairs, and scored on all of them."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast, override

from nextword_bench.config.case import Case
from nextword_bench.data.pairs import BUILT_IN_PAIRS_PATH, read_pairs
from nextword_bench.errors import UnsupportedError, UsageError
from nextword_bench.measurement.decoder_io import GenerateInput, GenerateOutput
from nextword_bench.measurement.measurements import Measurement, MeasurementSet
from nextword_bench.measurement.statistics import DerivedMetric
from nextword_bench.models.protocol import Model
from nextword_bench.system.paths import expand_user
from nextword_bench.tasks import translation_metrics
from nextword_bench.tasks.generate_runner import GenerateRunner
from nextword_bench.tasks.prompt_workload import GenerateWorkload, complete_workload
from nextword_bench.tasks.protocol import CaseContext, RunContext, format_data_id
from nextword_bench.tasks.token_driver import TokenDriver
from nextword_bench.verification.schema import VerificationResult
lazy from nextword_bench.generation.request import ignore_step
lazy from nextword_bench.measurement.prepared_call import make_request
lazy from nextword_bench.models.huggingface.causal import HuggingFaceModel
lazy from nextword_bench.models.seq2seq import Seq2SeqModel
lazy from nextword_bench.verification.reference_worker import ReferenceWorker


@dataclass(frozen=True, kw_only=True)
class TranslateWorkload(GenerateWorkload):
    """A workload whose pool contains every source. Only the first ones are timed."""

    references: list[str]
    end_tokens: tuple[int, ...]
    is_built_in: bool

    @property
    def call_count(self) -> int:
        """The number of calls that translate every source."""
        return math.ceil(len(self.pool) / self.batch_size)

    def get_translations(self, outputs: Sequence[GenerateOutput]) -> list[list[int]]:
        """Return each source's first returned sequence, given the `outputs` of all calls in order."""
        translations = []
        for output in outputs:
            rows_per_source = len(output.rows) // self.batch_size
            translations += output.rows[::rows_per_source]
        return translations[: len(self.pool)]

    def list_score_notes(self, outputs: Sequence[GenerateOutput]) -> list[str]:
        """Return the caveats that apply to the scores of `outputs`."""
        notes = []
        if self.is_built_in:
            notes.append("the built-in pairs are model-written")
        truncated_rows = [row for row in self.get_translations(outputs) if row[-1] not in self.end_tokens]
        if truncated_rows:
            notes.append(
                f"{len(truncated_rows)} of {len(self.pool)} translations were cut at "
                f"{len(truncated_rows[0])} new tokens"
            )
        if translation_metrics.is_unsegmented_script(self.references):
            notes.append("BLEU is over characters")
        return notes


class TranslateRunner(GenerateRunner):
    def translate_batch(self, item: GenerateInput) -> GenerateOutput:
        """Make an untimed call."""
        call = self._prepare_call(item)
        with call.enter_context():
            return call.parse_output(call(ignore_step))

    def score_translations(
        self, workload: TranslateWorkload, outputs: Sequence[GenerateOutput]
    ) -> MeasurementSet:
        """Score the `outputs` of all calls. If any output is malformed, there are no scores."""
        if any(output.error for output in outputs):
            return MeasurementSet(missing=dict.fromkeys(("bleu", "chrf"), "some output was no translation"))
        texts = [self._model.decode_tokens(row) for row in workload.get_translations(outputs)]
        return translation_metrics.count_matches(texts, workload.references)

    @override
    def _make_warmup_input(self, item: GenerateInput) -> GenerateInput:
        """Change only one token, since a model may never produce an end token for a reversed source."""
        return self._history.make_variant(item)


class TranslateDriver(TokenDriver[TranslateWorkload, TranslateRunner]):
    runner_class = TranslateRunner

    @override
    def check_inputs(self, cases: Sequence[Case]) -> None:
        for file_name, encoding in dict.fromkeys((case.text, case.encoding) for case in cases):
            if file_name:
                read_pairs(expand_user(file_name), encoding)
        translation_metrics.create_scorers()  # raises UsageError if sacrebleu is not installed

    @override
    def build_workload(self, case: Case, reference: ReferenceWorker, max_samples: int) -> TranslateWorkload:
        return reference.apply_function(_prepare_workload, case)

    @override
    def complete_outputs(
        self, context: RunContext[TranslateWorkload, TranslateRunner], outputs: list[GenerateOutput]
    ) -> MeasurementSet:
        """Translate the remaining sources, whose outputs are verified together with the timed ones."""
        return _translate_and_score(context, outputs, context.report_progress)

    @override
    def evaluate_outputs(
        self,
        context: RunContext[TranslateWorkload, TranslateRunner],
        outputs: Sequence[GenerateOutput],
        measurements: MeasurementSet,
        result: VerificationResult,
    ) -> VerificationResult:
        result = super().evaluate_outputs(context, outputs, measurements, result)
        if any(output.error for output in outputs):
            return result
        return result.add_notes(*context.workload.list_score_notes(outputs))

    @override
    def score_decoder(self, context: CaseContext[TranslateWorkload, TranslateRunner]) -> MeasurementSet:
        return _translate_and_score(context, [], report_progress=lambda _: None)

    @override
    def derive_score_metrics(self, measurements: Sequence[Measurement]) -> Iterator[DerivedMetric]:
        return translation_metrics.derive_translation_metrics(measurements)


DRIVER = TranslateDriver


def _translate_and_score(
    context: CaseContext[TranslateWorkload, TranslateRunner],
    outputs: list[GenerateOutput],
    report_progress: Callable[[float], None],
) -> MeasurementSet:
    """Append the outputs of the remaining calls to `outputs`, up to the first malformed one, and score."""
    workload = context.workload
    with context.open_worker(context.case) as worker:
        runner = worker.get_proxy(context.timeout)
        is_valid = not any(output.error for output in outputs)
        while is_valid and len(outputs) < workload.call_count:
            output = runner.translate_batch(workload.get_input(len(outputs)))
            outputs.append(output)
            report_progress(len(outputs) / workload.call_count)
            is_valid = not output.error
        return runner.score_translations(workload, outputs)


def _prepare_workload(reference: ReferenceWorker, case: Case) -> TranslateWorkload:
    return build_translate_workload(case, reference.load_model(case))


def build_translate_workload(case: Case, model: Model) -> TranslateWorkload:
    """Tokenize the source of every pair, in an order that the seed determines."""
    if not isinstance(model, Seq2SeqModel):
        raise UnsupportedError(f"{case.model} is no encoder-decoder; translate with a model like t5-small")
    path = expand_user(case.text) if case.text else BUILT_IN_PAIRS_PATH
    pairs = read_pairs(path, case.encoding if case.text else None)
    prefix = _resolve_prefix(case, cast("HuggingFaceModel", model))
    texts = [text for pair in pairs for text in (pair.source, pair.reference)]
    order = list(range(len(pairs)))
    random.Random(case.seed).shuffle(order)
    pairs = [pairs[index] for index in order]
    pool = [model.tokenizer.encode(f"{prefix} {pair.source}".lstrip()) for pair in pairs]

    longest_index = max(range(len(pool)), key=lambda index: len(pool[index]))
    longest_source = pool[longest_index]
    max_positions = model.info.max_positions
    if max_positions and len(longest_source) > max_positions:
        raise UsageError(
            f"{path}, line {pairs[longest_index].line_number}: {len(longest_source)} tokens exceed "
            f"{case.model}'s {max_positions} positions; split the source into sentences"
        )
    longest_input = GenerateInput([longest_source], case.seed)
    make_request(case, model, longest_input).check_length(case.model, max_positions)

    workload = TranslateWorkload(
        data_id=format_data_id(path.name, [prefix, *texts]),
        revision=model.info.revision,
        size_bytes=model.info.size_bytes,
        attention_implementation=model.info.attention_implementation,
        seed=case.seed,
        pool=pool,
        memory_input=longest_input,
        prompt_indices=order,
        references=[pair.reference for pair in pairs],
        end_tokens=model.tokenizer.end_tokens,
        is_built_in=path.name.startswith(BUILT_IN_PAIRS_PATH.name),
    )
    return complete_workload(workload, case.batch, model)


def _resolve_prefix(case: Case, model: HuggingFaceModel) -> str:
    """Return the instruction for each source. A model whose configuration lists instructions needs one."""
    if case.prefix is not None:
        return case.prefix
    task_parameters = getattr(model.module.config, "task_specific_params", None) or {}
    default_prefix = str(task_parameters.get("translation_en_to_fr", {}).get("prefix") or "").strip()
    if default_prefix and case.text:
        raise UsageError(
            f"{case.model} must be told what to do; add an instruction such as --prefix '{default_prefix}', "
            "or --prefix '' if it needs none"
        )
    return default_prefix
