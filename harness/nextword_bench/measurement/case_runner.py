"""The base class of the object that measures one case inside a worker.

The parent process imports this module too, so everything that needs torch is imported lazily.
"""

import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import psutil
lazy from numba.core.registry import cpu_target

from nextword_bench.config import devices
from nextword_bench.config.case import Case
from nextword_bench.config.metrics import PROCESS_MEMORY_METRICS
from nextword_bench.decoders.specs import get_decoder_spec, is_custom_decoder
from nextword_bench.measurement.diagnostics import Diagnostics
from nextword_bench.measurement.measurements import MeasurementSet, TimedSegment
from nextword_bench.measurement.timer import TimingResult, select_core, time_call
lazy from nextword_bench import entry
lazy from nextword_bench.generation.request import StepCallback, ignore_step
lazy from nextword_bench.measurement import allocators, memory
lazy from nextword_bench.measurement.checkout import CheckoutScope
lazy from nextword_bench.measurement.cuda_memory import ExternalMemoryMeter, ExternalUsage
lazy from nextword_bench.measurement.hardware import set_thread_count
lazy from nextword_bench.measurement.model_size import RetainedWeights
lazy from nextword_bench.measurement.nvml import NvmlUnavailableError
lazy from nextword_bench.system.processes import find_descendants
lazy from nextword_bench.workers.server import suspend_call

# A process that has just been resumed starts with cold CPU caches, which slow down a call shorter than this.
# Such a call is rehearsed: an untimed call directly precedes it.
SHORT_CALL_MS = 50

# An instrument makes the call that it is given, exactly once, and returns what it has measured.
type Instrument[T] = Callable[[Callable[[StepCallback], object]], T]


class Invoker(Protocol):
    def __call__[T](self, call: Callable[[StepCallback], T], /) -> T:
        """Make `call` under an instrument, with a step callback, and return its result."""


class SegmentedCall[O](NamedTuple):
    """The output and the times of a call that may have been suspended after each step."""

    output: O
    segments: list[TimedSegment]
    step_token_counts: list[int]  # empty unless the call was suspended
    rehearsal_ms: float = 0  # per operation
    latency_ms: float = 0  # of all its operations
    core: int | None = None  # on which it started, if that is known


class CaseRunner[I = Any, O = Any](ABC):
    """The runner of a task whose calls map an input of type `I` to an output of type `O`.

    A subclass implements `_create_decoder` and `_run_input`. The other methods have defaults that are built
    on these two. With a `scope`, the measured code comes from that checkout, and the caller must enter the
    scope around each method call.
    """

    def __init__(self, scope: CheckoutScope | None = None) -> None:
        self._scope = scope
        self._diagnostics = Diagnostics()
        self._last_latency_ms = 0.0
        self._call_log_ms: list[float] = []  # the latencies of `_time_call`, warm-ups and rehearsals included

    @abstractmethod
    def _create_decoder(self) -> object:
        """Create the decoder of `self._case` for `self._model`.

        Return the decoder itself if it may be a custom one, so that its weights can be found, or else None.
        """

    @abstractmethod
    def _run_input(self, item: I, invoke: Invoker, new_tokens: int | None) -> O:
        """Prepare the call for `item`, pass it to `invoke`, and convert its result to a picklable output.

        Only the work inside `invoke` is measured. `new_tokens`, if given, overrides the case's value.
        """

    def load(self, case: Case) -> str:
        """Load the case's model, and return its revision."""
        entry_module: entry.Entry = entry
        if self._scope is not None:
            case = self._scope.map_case(case)
            entry_module = self._scope.import_entry()
        self._case = case.model_copy(update={"device": devices.get_main_device(case.device)})
        device = self._case.device
        set_thread_count(case.threads)
        devices.select_device(device)
        if case.is_local_model:
            # numba's runtime takes 40 MB which, like torch's, must not count as the model's memory.
            cpu_target.target_context.refresh()
        may_bypass_torch = is_custom_decoder(case.decoder) or get_decoder_spec(case.decoder).has_own_weights
        self._external_meter = (
            ExternalMemoryMeter() if may_bypass_torch and device.startswith("cuda") else None
        )

        self._initial_resident_bytes = memory.get_resident_bytes(device)
        start_s = time.perf_counter()
        self._model = entry_module.load_model(case.model, case.device, case.dtype, case.tokenizer)
        self._load_s = time.perf_counter() - start_s
        if not case.is_local_model:
            memory.evict_mapped_weights(self._model.module.parameters())
        return self._model.revision

    def set_up(self, for_memory_pass: bool = False) -> MeasurementSet:
        """Create the decoder. This is separate from `load` because it runs custom code, which may hang.

        With `for_memory_pass`, that pass's allocator settings apply from the start, so nothing may be timed.
        """
        if for_memory_pass:
            allocators.disable_block_caching()
        may_replace_weights = is_custom_decoder(self._case.decoder) and not self._case.is_local_model
        self._retained_weights = RetainedWeights(self._model) if may_replace_weights else None
        timing = self._time_call(lambda _: self._create_decoder())
        if self._retained_weights is not None and timing.result is not None:
            self._retained_weights.transfer_ownership(timing.result)

        measurements = MeasurementSet()
        measurements.add("load_s", self._load_s + timing.latency_ms / 1e3)
        measurements.add("vocabulary_size", self._model.vocabulary_size)
        for metric, value in self._model.get_training_metrics().items():
            measurements.add(metric, value)
        return measurements

    def time_first_call(self, item: I) -> MeasurementSet:
        """Time the decoder's first call, which includes any compilation."""
        _, timing = self.run_instrumented(self._time_call, item)
        measurements = MeasurementSet()
        measurements.add("first_call_ms", timing.latency_ms / self.count_operations(item))
        return measurements

    def get_first_call_steps_ms(self) -> list[float]:
        """Return the step times of the first call. They are empty for a task that generates no tokens."""
        return []

    def warm_up(self, item: I, new_tokens: int | None = None) -> None:  # noqa: B027
        """Pay any one-time cost that depends on the shape of `item`. By default there is none."""

    def time_warm_up(self, item: I, new_tokens: int | None = None) -> list[float]:
        """Call `warm_up`, and return the latency in ms of each call that it made."""
        self._call_log_ms.clear()
        self.warm_up(item, new_tokens)
        return self._call_log_ms.copy()

    def time_sample_with_rehearsal(self, item: I, sample: int) -> tuple[O, MeasurementSet]:
        """Call `time_sample`, and add the latency of any rehearsal as `warmup_ms`."""
        self._call_log_ms.clear()
        output, measurements = self.time_sample(item, sample)
        timed_count = sum(measurement.metric == "latency_ms" for measurement in measurements.values)
        operations_per_call = self.count_operations(item) / timed_count
        for latency_ms in self._call_log_ms[:-timed_count]:
            measurements.add("warmup_ms", latency_ms / operations_per_call, sample)
        return output, measurements

    def time_sample(self, item: I, sample: int) -> tuple[O, MeasurementSet]:
        """Time the call for `item`, and label its measurements with the index `sample`."""
        is_short = self._last_latency_ms < SHORT_CALL_MS
        output, timing = self.run_instrumented(self._time_call, item, rehearse=is_short)
        self._last_latency_ms = timing.latency_ms
        measurements = MeasurementSet()
        measurements.add("latency_ms", timing.latency_ms / self.count_operations(item), sample)
        return output, measurements

    def time_first_token(self, item: I) -> float:
        """Return the latency in ms of a call for one token."""
        _, timing = self.run_instrumented(self._time_call, item, new_tokens=1)
        return timing.latency_ms

    def time_segments(
        self, item: I, new_tokens: int | None, stepwise: bool, rehearse: bool, core: int | None = None
    ) -> SegmentedCall[O] | None:
        """Time a call for a guard, per operation and with its scheduler waits.

        If `stepwise`, the worker responds with None after each step, and resumes at the next request.
        The call starts on `core`, if that is given.
        """
        core = select_core(core)
        timer = partial(
            time_call,
            device=self._case.device,
            record_steps=stepwise,
            measure_scheduler_wait=True,
            suspend=suspend_call,
        )
        self._call_log_ms.clear()
        output, timing = self.run_instrumented(timer, item, new_tokens, rehearse)
        count = self.count_operations(item)
        segments = [
            TimedSegment(elapsed_ms / count, wait_ms / count) for elapsed_ms, wait_ms in timing.segments
        ]
        rehearsal_ms = sum(self._call_log_ms) / count
        return SegmentedCall(
            output, segments, timing.step_token_counts, rehearsal_ms, timing.latency_ms, core
        )

    def run_instrumented[T](
        self, instrument: Instrument[T], item: I, new_tokens: int | None = None, rehearse: bool = False
    ) -> tuple[O, T]:
        """Make the call for `item` under `instrument`. Return the output and the instrument's result."""
        instrument_results: list[T] = []

        def invoke[R](call: Callable[[StepCallback], R], /) -> R:
            call_results: list[R] = []
            instrument_results.append(instrument(lambda on_step: call_results.append(call(on_step))))
            return call_results[0]

        if rehearse:
            self._rehearse_call(item, new_tokens)
        output = self._run_input(item, invoke, new_tokens)
        return output, instrument_results[0]

    def count_operations(self, item: I) -> int:
        """Return the number of operations in the call for `item`. Times are reported per operation."""
        return 1

    def has_seen(self, item: I) -> bool:
        """Return whether the decoder could compute the output for `item` from a cache of an earlier call."""
        return False

    def replace_seen_prompts(self, item: I) -> I:
        """Return an input that is equivalent to `item`, but for which the decoder has no cached output."""
        return item

    def take_diagnostics(self) -> Diagnostics:
        """Return the diagnostics of the timed calls so far, and reset them."""
        diagnostics = self._diagnostics
        self._diagnostics = Diagnostics()
        return diagnostics

    def measure_energy(self, item: I) -> MeasurementSet:
        """Measure the energy per token. The result is empty for a task that generates no tokens."""
        return MeasurementSet()

    def measure_memory(self, item: I) -> MeasurementSet:
        """Measure the memory of the call for `item`. This reconfigures the allocator, so it comes last."""
        return self._measure_call_memory(lambda: self._run_input(item, _invoke_untimed, None))

    def measure_resident_mb(self) -> float | None:
        """Return the memory in use between calls, on the host and the device, or None if it is unreadable."""
        try:
            return sum(map(memory.get_resident_bytes, {"cpu", self._case.device})) / 1e6
        except psutil.Error:  # a child process has exited
            return None

    def needs_memory_worker(self) -> bool:
        """Return whether memory must be measured in a worker that was set up with `for_memory_pass`.

        A running child's allocator cannot be configured, and mimalloc keeps the blocks that it has cached.
        """
        return self.has_child_processes() or allocators.detect_allocator() == "mimalloc"

    def has_child_processes(self) -> bool:
        _stop_compile_workers()
        return bool(find_descendants(os.getpid()))

    def has_remote_model(self) -> bool:
        """Return whether `measure_memory` found that a server outside the process tree runs the model."""
        return False

    def list_checkout_files(self) -> list[str]:
        """Return the source files that were imported from the checkout."""
        return [] if self._scope is None else self._scope.list_imported_files()

    def run_in_checkout[T](self, function: Callable[[], T]) -> T:
        """Call `function` as a method of this runner, so that it imports the measured modules."""
        return function()

    def _rehearse_call(self, item: I, new_tokens: int | None) -> None:
        """Fill the CPU caches with a call that resembles the call for `item`, and is no sample."""
        self._run_input(item, lambda call: self._time_call(call).result, new_tokens)

    def _time_call[T](self, call: Callable[[StepCallback], T]) -> TimingResult[T]:
        timing = time_call(call, self._case.device)
        self._call_log_ms.append(timing.latency_ms)
        return timing

    def _measure_call_memory(self, call: Callable[[], object]) -> MeasurementSet:
        measurements = MeasurementSet()
        retained_weights = self._retained_weights
        size_bytes = retained_weights.measure_size_bytes() if retained_weights else self._model.size_bytes
        if size_bytes is None:
            measurements.missing["model_size_mb"] = "the decoder holds no weights that torch or numpy can see"
        else:
            measurements.add("model_size_mb", size_bytes / 1e6)

        _stop_compile_workers()
        try:
            resident_bytes, peak_bytes = self._measure_total_memory(call, measurements.notes)
        except (memory.UnmeasurableMemoryError, NvmlUnavailableError) as error:
            measurements.missing |= dict.fromkeys(PROCESS_MEMORY_METRICS, str(error))
            return measurements
        measurements.add("model_memory_mb", max(0, resident_bytes - self._initial_resident_bytes) / 1e6)
        measurements.add("decode_memory_mb", peak_bytes / 1e6)
        if self._case.device != "cpu":
            measurements.add("reserved_memory_mb", memory.get_peak_reserved_bytes() / 1e6)
        return measurements

    def _measure_total_memory(self, call: Callable[[], object], notes: list[str]) -> tuple[int, int]:
        """Return the resident and the peak bytes, including any CUDA memory outside torch's allocator."""
        meter = self._external_meter
        if meter is None:
            return memory.measure_memory(call, self._case.device)
        usages: list[ExternalUsage | None] = []
        logits_bytes = 2 * self._model.vocabulary_size  # one row, in a 16-bit dtype
        resident_bytes, peak_bytes = memory.measure_memory(
            lambda: usages.append(meter.measure_call(call, logits_bytes)), self._case.device
        )
        usage = usages[0]
        if usage is None:
            return resident_bytes, peak_bytes
        notes.append("memory outside torch's allocator is from NVML")
        return resident_bytes + usage.resident_bytes, peak_bytes + usage.peak_bytes


def _invoke_untimed[T](call: Callable[[StepCallback], T], /) -> T:
    return call(ignore_step)


def _stop_compile_workers() -> None:
    """Shut down torch.compile's process pool, which must not count as a decoder's memory."""
    if async_compile := sys.modules.get("torch._inductor.async_compile"):
        async_compile.shutdown_compile_workers()
