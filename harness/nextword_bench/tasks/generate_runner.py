"""The runner of the tasks that generate tokens: it warms up a decoder, times it and measures its memory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import override

lazy import torch

from nextword_bench.config.metrics import ENERGY_METRIC, PROCESS_MEMORY_METRICS
from nextword_bench.config.parameters import DRAFT_MODEL_ARGUMENT, RECORD_METRIC_ARGUMENT
from nextword_bench.decoders.specs import get_decoder_spec, is_custom_decoder
from nextword_bench.errors import UnsupportedError, UsageError
from nextword_bench.measurement.case_runner import SHORT_CALL_MS, CaseRunner, Invoker
from nextword_bench.measurement.decoder_io import GenerateInput, GenerateOutput
from nextword_bench.measurement.diagnostics import Diagnostics
from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.measurement.recorded_metrics import MetricRecorder, convert_to_measurements, merge_sums
from nextword_bench.measurement.timer import TimingResult
from nextword_bench.models.names import is_custom_model
from nextword_bench.tasks.prompt_variants import PromptHistory
lazy from nextword_bench.entry import MeasuredDecoder
lazy from nextword_bench.generation.request import GenerationRequest, LogitsProcessor, ignore_step
lazy from nextword_bench.measurement import counters, nvml
lazy from nextword_bench.measurement.draft_model import DraftModelTracker
lazy from nextword_bench.measurement.hardware import ThreadCountRecorder
lazy from nextword_bench.measurement.model_size import get_input_embeddings
lazy from nextword_bench.measurement.prepared_call import PreparedCall
lazy from nextword_bench.measurement.remote_calls import RemoteCallDetector
lazy from nextword_bench.system.processes import get_tree_cpu_seconds
lazy from nextword_bench.verification.probe_runner import run_probe
lazy from nextword_bench.verification.probes import Probe, ProbeResult
lazy from nextword_bench.workers.server import get_suspended_seconds


class GenerateRunner(CaseRunner[GenerateInput, GenerateOutput]):
    """A runner that never gives its decoder the same prompt twice, since a decoder may cache prompts."""

    _logits_processor: LogitsProcessor | None = None  # set by a subclass, for the calls that force tokens

    @override
    def _create_decoder(self) -> object:
        self._spec = get_decoder_spec(self._case.decoder)
        self._is_custom = is_custom_decoder(self._case.decoder)
        self._history = PromptHistory(self._model.vocabulary_size)
        self._latency_by_shape: dict[tuple[int, ...], float] = {}
        self._has_remote_model = False
        self._remote_calls = RemoteCallDetector() if self._is_custom else None
        self._thread_counts = ThreadCountRecorder() if self._is_custom else None
        self._metric_recorder = MetricRecorder()
        self._draft: DraftModelTracker | None = None

        self._decoder = self._model.make_decoder(self._case.decoder, None, self._build_decoder_arguments())
        if self._spec.has_own_weights:  # the module's weights must not count as its memory
            self._model.module.to("meta")
        if self._thread_counts:
            self._thread_counts.take_max_count()  # set-up may use more threads
        return self._decoder.decode

    @override
    def _run_input(self, item: GenerateInput, invoke: Invoker, new_tokens: int | None) -> GenerateOutput:
        if new_tokens == 1 and self._case.new_tokens > 1:  # the original prompts are for full-length calls
            item = self._history.make_variant(item)
        call = self._prepare_call(item, new_tokens)
        with call.enter_context(), self._diagnose_call():
            sequences = invoke(call)
        if new_tokens is None:
            recorded_sums = self._metric_recorder.take_sums()
            self._diagnostics.recorded_sums = merge_sums(self._diagnostics.recorded_sums, recorded_sums)
        return call.parse_output(sequences)

    @override
    def time_first_call(self, item: GenerateInput) -> MeasurementSet:
        """Time a variant of `item`, so that `item` itself remains unseen."""
        timing = self._time_prepared_call(self._prepare_call(self._make_warmup_input(item)))
        self._first_call_steps_ms = timing.steps_ms
        measurements = MeasurementSet()
        measurements.add("first_call_ms", timing.latency_ms)
        return measurements

    @override
    def get_first_call_steps_ms(self) -> list[float]:
        return self._first_call_steps_ms

    @override
    def warm_up(self, item: GenerateInput, new_tokens: int | None = None) -> None:
        if self._compute_shape(item, new_tokens) not in self._latency_by_shape:
            self._rehearse_call(item, new_tokens)

    @override
    def time_sample(self, item: GenerateInput, sample: int) -> tuple[GenerateOutput, MeasurementSet]:
        call, timing = self._time_warm_call(item)
        output = call.parse_output(timing.result)
        max_row_length = max(map(len, output.rows), default=0)
        ticked_count = sum(timing.step_token_counts)
        # Ticks whose token counts do not match the output say nothing about its first token.
        has_valid_ticks = bool(timing.steps_ms) and max_row_length <= ticked_count <= self._case.new_tokens

        measurements = MeasurementSet()
        measurements.add("latency_ms", timing.latency_ms, sample)
        measurements.values += convert_to_measurements(self._metric_recorder.take_sums(), sample)
        proposed_count, accepted_count = self._last_draft_counts
        if proposed_count:
            measurements.add("drafts_proposed", proposed_count, sample)
            measurements.add("drafts_accepted", accepted_count, sample)
        for row, prompt_index in enumerate(item.prompt_indices):
            measurements.add("prompt_index", prompt_index, sample, row)
        measurements.add("tokens", sum(map(len, output.rows)), sample)
        measurements.add("steps", ticked_count if has_valid_ticks else max_row_length, sample)
        if has_valid_ticks:
            for step, step_ms in enumerate(timing.steps_ms):
                measurements.add("step_ms", step_ms, sample, step)
            measurements.add("ttft_ms", timing.steps_ms[0], sample)
        elif timing.steps_ms and self._is_custom and not output.error:
            self._diagnostics.notes.add("its ticks do not add up to its new tokens, and are ignored")
        step_bytes = self._estimate_bytes_per_step(call.request)
        if step_bytes is not None:
            measurements.add("step_mb", step_bytes / 1e6, sample)
        return output, measurements

    @override
    def time_first_token(self, item: GenerateInput) -> float:
        """Time a call for one token on a variant of `item`, which a sample has just used."""
        _, timing = self._time_warm_call(self._history.make_variant(item), new_tokens=1)
        return timing.latency_ms

    @override
    def has_seen(self, item: GenerateInput) -> bool:
        return self._history.has_seen(item)

    @override
    def replace_seen_prompts(self, item: GenerateInput) -> GenerateInput:
        """Replace prompts only for a custom decoder, since a built-in one caches none between calls."""
        return self._history.make_variant(item) if self._is_custom and self.has_seen(item) else item

    @override
    def take_diagnostics(self) -> Diagnostics:
        self._diagnostics.has_compiled = counters.count_compiled_graphs() > 0
        if counters.has_reached_recompile_limit():
            self._diagnostics.notes.add(
                "torch.compile reached its recompile limit, so new shapes ran eagerly"
            )
        if note := self._decoder.get_note():
            self._diagnostics.notes.add(note)
        return super().take_diagnostics()

    @override
    def measure_energy(self, item: GenerateInput) -> MeasurementSet:
        """Measure the energy per token in a separate pass, if the device is a CUDA device."""

        def generate_tokens() -> int:
            call = self._prepare_call(self._make_warmup_input(item))
            output = call.parse_output(self._time_prepared_call(call).result)
            return sum(map(len, output.rows))

        measurements = MeasurementSet()
        if self._case.device.startswith("cuda"):
            try:
                joules = nvml.measure_joules_per_token(nvml.get_current_uuid(), generate_tokens)
                measurements.add(ENERGY_METRIC, joules)
            except nvml.NvmlUnavailableError as error:
                measurements.missing[ENERGY_METRIC] = str(error)
        return measurements

    @override
    def measure_memory(self, item: GenerateInput) -> MeasurementSet:
        """Measure the memory of the call for `item`, and count its forward passes."""
        counts = counters.ForwardCounts()
        has_compiled = counters.has_compiled()
        self._check_compiled()
        if has_compiled:  # compiled code skips the counting hook, so counting needs an extra, eager call
            measurements = self._measure_call_memory(lambda: self._run_untimed(item, self._decoder))
            with torch.compiler.set_stance("force_eager"):
                self._run_counted(item, counts)
        else:
            measurements = self._measure_call_memory(lambda: self._run_counted(item, counts))

        self._add_forward_counts(measurements, counts, item)
        if self._draft:
            self._draft.add_forward_count(measurements, self._case.new_tokens)
            if not self._is_custom:  # a custom decoder's size already covers all that it retains
                self._draft.add_size(measurements)
        return measurements

    @override
    def has_remote_model(self) -> bool:
        return self._has_remote_model

    def run_probe(self, probe: Probe) -> ProbeResult:
        """Make an untimed call for verification. Nothing is measured after it."""
        return run_probe(probe, self._case, self._model, self._decoder.decode)

    @override
    def _rehearse_call(self, item: GenerateInput, new_tokens: int | None) -> None:
        self._time_prepared_call(self._prepare_call(self._make_warmup_input(item), new_tokens))

    def _build_decoder_arguments(self) -> dict[str, object]:
        """Return the decoder's optional arguments. This loads any draft model, without retaining it."""
        case = self._case
        arguments: dict[str, object] = dict(case.decoder_parameters)
        if self._is_custom:
            arguments[RECORD_METRIC_ARGUMENT] = self._metric_recorder.record_metric
        if case.draft_model:
            draft_model = self._model.load_draft_model(case.draft_model, case.device, case.dtype)
            self._draft = DraftModelTracker(draft_model)
            arguments[DRAFT_MODEL_ARGUMENT] = draft_model.module
        return arguments

    def _make_warmup_input(self, item: GenerateInput) -> GenerateInput:
        """Return unseen prompts that have the shape of `item`."""
        return self._history.make_variant(item, reverse=True)

    def _prepare_call(self, item: GenerateInput, new_tokens: int | None = None) -> PreparedCall:
        self._history.record_prompts(item)
        decode = self._decoder.decode
        return PreparedCall(self._case, self._model, decode, item, new_tokens, self._logits_processor)

    def _compute_shape(self, item: GenerateInput, new_tokens: int | None) -> tuple[int, ...]:
        return PreparedCall(self._case, self._model, self._decoder.decode, item, new_tokens).shape

    def _time_warm_call(
        self, item: GenerateInput, new_tokens: int | None = None
    ) -> tuple[PreparedCall, TimingResult[torch.Tensor]]:
        """Time a call whose shape has been warmed up, and rehearse it first if it is short."""
        if self._latency_by_shape[self._compute_shape(item, new_tokens)] < SHORT_CALL_MS:
            self._rehearse_call(item, new_tokens)
        call = self._prepare_call(item, new_tokens)
        proposed_before, accepted_before = self._decoder.get_draft_counts()
        timing = self._time_prepared_call(call, is_sample=True)
        proposed_after, accepted_after = self._decoder.get_draft_counts()
        self._last_draft_counts = proposed_after - proposed_before, accepted_after - accepted_before
        return call, timing

    def _time_prepared_call(self, call: PreparedCall, is_sample: bool = False) -> TimingResult[torch.Tensor]:
        with call.enter_context(), self._diagnose_call() if is_sample else nullcontext():
            timing = self._time_call(call)
        self._latency_by_shape[call.shape] = timing.latency_ms
        self._check_threads()
        # `generate` never compiles the prefill, so a call that ended after one token proves nothing.
        if sum(timing.step_token_counts) > 1 or self._case.new_tokens == 1:
            self._check_compiled()
        return timing

    @contextmanager
    def _diagnose_call(self) -> Iterator[None]:
        """Record a timed call's recompilations and, for a custom decoder, its CPU time."""
        self._metric_recorder.take_sums()  # discards the records of untimed calls
        initial_graph_count = counters.count_compiled_graphs()
        start_s = time.perf_counter()
        cpu_start_s = get_tree_cpu_seconds() if self._is_custom else 0
        suspended_start_s = get_suspended_seconds()
        yield
        if self._is_custom:
            self._diagnostics.cpu_s += get_tree_cpu_seconds() - cpu_start_s
            suspended_s = get_suspended_seconds() - suspended_start_s
            self._diagnostics.wall_s += time.perf_counter() - start_s - suspended_s
        new_graph_count = counters.count_compiled_graphs() - initial_graph_count
        if new_graph_count:
            self._diagnostics.recompilations.update(counters.list_last_compiled_functions(new_graph_count))
        self._check_threads()

    def _check_threads(self) -> None:
        recorded_count = self._thread_counts.take_max_count() if self._thread_counts else 0
        thread_count = max(recorded_count, torch.get_num_threads())
        if thread_count > self._case.threads:
            raise UsageError(
                f"the decoder set torch to {thread_count} threads under --threads {self._case.threads}; "
                f"remove its torch.set_num_threads call, or pass --threads {thread_count}"
            )

    def _check_compiled(self) -> None:
        if self._spec.requires_compiled_graph and not counters.count_compiled_graphs():
            raise UnsupportedError(
                "generate compiled no graph for this model and length, and ran eagerly; use hf"
            )

    def _estimate_bytes_per_step(self, request: GenerationRequest) -> float | None:
        """Return the bytes of weights and KV cache that a transformer reads in the call's middle step."""
        row_cache_bytes = self._model.compute_cache_bytes(request.prompt_width + request.new_tokens / 2)
        if row_cache_bytes is None or not self._model.size_bytes:
            return None
        row_count = len(request.tokens) * request.strategy.rows_per_prompt
        return self._model.size_bytes + row_count * row_cache_bytes

    def _run_untimed(self, item: GenerateInput, decoder: MeasuredDecoder) -> None:
        item = self.replace_seen_prompts(item)  # the memory pass needs two calls on some systems
        self._history.record_prompts(item)
        call = PreparedCall(
            self._case, self._model, decoder.decode, item, logits_processor=self._logits_processor
        )
        with call.enter_context(), self._remote_calls.watch_call() if self._remote_calls else nullcontext():
            call(ignore_step)

    def _run_counted(self, item: GenerateInput, counts: counters.ForwardCounts) -> None:
        """Make an untimed call, and replace the contents of `counts` with its forward passes."""
        counts.reset()
        if is_custom_model(self._case.model):  # a step of a ragged batch may call the module several times
            with counters.count_embedding_calls([self._model.module], counts):
                self._run_untimed(item, self._decoder)
        elif self._case.is_local_model:
            self._run_untimed(item, self._model.make_decoder(self._case.decoder, counts.record_forward))
        elif observed_decoder := self._decoder.observe_runtime(counts.record_forward):
            self._run_untimed(item, observed_decoder)
        else:
            weights = self._retained_weights
            embeddings = weights.embeddings if weights else get_input_embeddings(self._model.module)
            count_calls = self._draft.count_calls if self._draft else counters.count_embedding_calls
            with count_calls(embeddings, counts):
                self._run_untimed(item, self._decoder)

    def _add_forward_counts(
        self, measurements: MeasurementSet, counts: counters.ForwardCounts, item: GenerateInput
    ) -> None:
        """Add `counts` to `measurements`, unless they are so low that the model must have run elsewhere."""
        # Every decoder processes the prompt and, if no row can end early, all new tokens but the last.
        min_token_count = max(map(len, item.prompts))
        if not self._case.stop_at_eos:
            min_token_count += self._case.new_tokens - 1
        if counts.tokens_fed >= min_token_count:
            for metric, value in asdict(counts).items():
                measurements.add(metric, value)
            return

        if self._remote_calls and self._remote_calls.has_called_server:
            self._has_remote_model = True
            measurements.remove(*PROCESS_MEMORY_METRICS, "reserved_memory_mb")
            measurements.missing |= dict.fromkeys(
                PROCESS_MEMORY_METRICS, "the model runs in a server outside the process tree"
            )
        measurements.missing |= dict.fromkeys(
            asdict(counts), "the decoder does its work outside the model that it was given"
        )
