"""The runner of the `quality` task, which records a decoder's logits in the calls that it makes anyway."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import override

lazy import numpy as np
lazy from torch import Tensor

from nextword_bench.errors import UnsupportedError
from nextword_bench.measurement.decoder_io import GenerateInput, GenerateOutput
from nextword_bench.measurement.measurements import MeasurementSet, get_case_values
from nextword_bench.measurement.timer import TimingResult
from nextword_bench.tasks.generate_runner import GenerateRunner
from nextword_bench.tasks.quality_workload import Passage
lazy from nextword_bench.generation.request import LogitsProcessor, StepCallback, ignore_step
lazy from nextword_bench.measurement import counters
lazy from nextword_bench.measurement.memory import PeakResetter
lazy from nextword_bench.tasks.teacher_forcing import LogitsFile, TokenForcer

_POST_PREFILL_METRIC = "post_prefill_memory_mb"


class _PeakResetProcessor:
    """A logits processor that resets the peak for sequences of `reset_length` tokens, and calls `forcer`.

    transformers inspects a processor at each step, which for a plain function leaves 0.1 MB of garbage.
    """

    def __init__(self, resetter: PeakResetter, reset_length: int, forcer: TokenForcer | None) -> None:
        self._resetter, self._reset_length, self._forcer = resetter, reset_length, forcer

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # A draft model may reach that length before the prefill, so the last such call counts.
        if input_ids.shape[1] == self._reset_length:
            self._resetter.reset_peak()
        return self._forcer(input_ids, scores) if self._forcer else scores


class QualityRunner(GenerateRunner):
    """A runner whose timed samples and memory pass force a passage, unless that would change their cost.

    It would for a decoder that drafts tokens, for compiled code, and on an accelerator, which a processor
    synchronizes. Such a decoder is measured on its own tokens, and scored in separate calls.
    """

    _timed_forcer: TokenForcer | None = None  # set during a sample that forces its passage

    @override
    def _create_decoder(self) -> object:
        self._logits_file = LogitsFile(self._case.new_tokens, self._model.vocabulary_size)
        self._forcers: dict[int, TokenForcer] = {}  # by passage index
        self._forces_measured_calls = False
        return super()._create_decoder()

    @override
    def time_first_call(self, item: GenerateInput) -> MeasurementSet:
        """Time a forced call, which also shows whether the decoder can be scored."""
        assert isinstance(item, Passage)
        passage = item.first_call_passage or item
        forcer = self._create_forcer(passage)
        with self._use_processor(forcer):
            call = self._prepare_call(passage)
        timing = self._time_prepared_call(call)
        if not forcer.row_count:
            raise UnsupportedError(
                f"{self._case.decoder} does not call logits_processor, through which text is forced; "
                "take that argument, and apply it to the logits of each step"
            )
        forcer.output = call.parse_output(timing.result)
        has_drafts = (
            bool(self._case.draft_model)
            or forcer.row_count != self._case.new_tokens
            or any(token_count > 1 for token_count in timing.step_token_counts)
        )
        self._forces_measured_calls = self._case.device == "cpu" and not (
            has_drafts or counters.has_compiled()
        )
        if not self._forces_measured_calls:
            self._latency_by_shape.clear()  # a call without a processor needs its own warm-up

        self._first_call_steps_ms = timing.steps_ms
        measurements = MeasurementSet()
        measurements.add("first_call_ms", timing.latency_ms - sum(forcer.overheads_ms.values()))
        return measurements

    @override
    def time_sample(self, item: GenerateInput, sample: int) -> tuple[GenerateOutput, MeasurementSet]:
        """Time the call for `item`, without the time that the logits processor takes."""
        assert isinstance(item, Passage)
        if not self._forces_measured_calls:
            return super().time_sample(item, sample)
        forcer = self._timed_forcer = self._create_forcer(item)
        with self._use_processor(forcer):
            output, measurements = super().time_sample(item, sample)
        forcer.output, self._timed_forcer = output, None

        for index, measurement in enumerate(measurements.values):
            overhead_ms = 0.0
            if measurement.metric == "latency_ms":
                overhead_ms = sum(forcer.overheads_ms.values())
            elif measurement.metric == "step_ms" and measurement.step:  # it starts with the previous call
                overhead_ms = forcer.overheads_ms.get(measurement.step - 1, 0)
            measurements.values[index] = measurement._replace(value=measurement.value - overhead_ms)
        return output, measurements

    @override
    def measure_memory(self, item: GenerateInput) -> MeasurementSet:
        """Also measure the peak from the second token's scores on, when the prefill's tensors are freed."""
        assert isinstance(item, Passage)
        is_forced = self._forces_measured_calls and not self.has_seen(item)
        forcer = self._create_forcer(item) if is_forced else None
        self._peak_resetter = PeakResetter(self._case.device)
        with self._use_processor(_PeakResetProcessor(self._peak_resetter, len(item.prompts[0]) + 1, forcer)):
            return super().measure_memory(item)

    def force_passage(self, passage: Passage) -> str:
        """Store the logits of `passage`, unless an earlier call has. Return why they are invalid, if so."""
        if passage.index not in self._forcers:
            forcer = self._create_forcer(passage)
            with self._use_processor(forcer):
                call = self._prepare_call(passage)
            with call.enter_context():
                forcer.output = call.parse_output(call(ignore_step))
        return self._forcers[passage.index].describe_error()

    def read_logits(self, passage: Passage, positions: range) -> np.ndarray:
        """Return the decoder's logits at `positions`, after `force_passage` has succeeded."""
        return self._logits_file.read_rows(passage, positions)

    @override
    def _time_call[T](self, call: Callable[[StepCallback], T]) -> TimingResult[T]:
        """Take the steps of a forced sample from its processor, so that the decoder need not tick."""
        forcer = self._timed_forcer
        if forcer is None:
            return super()._time_call(call)

        def call_with_processor_steps(on_step: StepCallback) -> T:
            forcer.on_step = on_step
            return call(ignore_step)

        return super()._time_call(call_with_processor_steps)

    @override
    def _measure_call_memory(self, call: Callable[[], object]) -> MeasurementSet:
        """Separate the two peaks. The base class sees only the one after the last reset."""
        resetter = self._peak_resetter
        measurements = super()._measure_call_memory(lambda: resetter.observe_call(call))
        last_peak_mb = get_case_values(measurements.values).get("decode_memory_mb")
        if last_peak_mb is None:
            measurements.missing[_POST_PREFILL_METRIC] = measurements.missing["decode_memory_mb"]
        elif resetter.earlier_peak_bytes is not None:
            measurements.remove("decode_memory_mb")
            measurements.add("decode_memory_mb", max(last_peak_mb, resetter.earlier_peak_bytes / 1e6))
            measurements.add(_POST_PREFILL_METRIC, last_peak_mb)
        elif self._case.new_tokens == 1:
            measurements.missing[_POST_PREFILL_METRIC] = "needs at least 2 new tokens"
        else:
            measurements.missing[_POST_PREFILL_METRIC] = "the peak could not be reset after the first token"
        return measurements

    def _create_forcer(self, passage: Passage) -> TokenForcer:
        forcer = self._forcers[passage.index] = TokenForcer(passage, self._logits_file)
        return forcer

    @contextmanager
    def _use_processor(self, processor: LogitsProcessor) -> Iterator[None]:
        """Give `processor` to the calls that are prepared in this block."""
        self._logits_processor = processor
        try:
            yield
        finally:
            self._logits_processor = None
