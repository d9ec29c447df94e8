"""The object in a profiling worker, which runs a case under one instrument at a time."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from nextword_bench.config import devices
from nextword_bench.config.case import Case
from nextword_bench.measurement.diagnostics import Diagnostics
from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.profiling.schema import Cost, CostKind, Costs, MemoryProfile, Phase
from nextword_bench.tasks.loader import create_runner
from nextword_bench.workers.source_checkout import SourceCheckout
lazy from nextword_bench.generation.request import StepCallback, ignore_step
lazy from nextword_bench.measurement.case_runner import SHORT_CALL_MS
lazy from nextword_bench.measurement.counters import has_compiled
lazy from nextword_bench.measurement.timer import time_call
lazy from nextword_bench.profiling.function_profile import FunctionProfiler
lazy from nextword_bench.profiling.hooks import BoundaryHooks
lazy from nextword_bench.profiling.memory_profile import LineMemoryProfiler, record_timeline
lazy from nextword_bench.profiling.operator_profile import OperatorProfiler
lazy from nextword_bench.profiling.phase_profile import PhaseProfiler
lazy from nextword_bench.profiling.phase_timer import PhaseTimer

type _DecoderCall = Callable[[StepCallback], object]


class ProfilingRunner:
    """Wraps the task's runner with the profilers. Times are per operation: a call, or one prediction.

    Every `item` is an input of the case's workload.
    """

    def __init__(self, case: Case, checkout: SourceCheckout) -> None:
        self._checkout = checkout
        self._device = devices.get_main_device(case.device)
        self._hooks = BoundaryHooks()
        self._hooks.hook_torch_compile()  # before the decoder's code is imported
        self._runner = create_runner(case, checkout)
        self._should_rehearse = True  # whether to make an untimed call first, to warm the CPU caches

    def load(self, case: Case) -> str:
        return self._runner.load(case)

    def set_up(self, for_memory_pass: bool) -> MeasurementSet:
        measurements = self._runner.set_up(for_memory_pass)
        vocabulary_size = _get_values(measurements)["vocabulary_size"]
        self._phase_profiler = PhaseProfiler(int(vocabulary_size), self._device)
        return measurements

    def time_first_call(self, item: Any) -> MeasurementSet:
        measurements = self._runner.time_first_call(item)
        latency_ms = _get_values(measurements)["first_call_ms"] * self._runner.count_operations(item)
        self._should_rehearse = latency_ms < SHORT_CALL_MS
        return measurements

    def take_diagnostics(self) -> Diagnostics:
        return self._runner.take_diagnostics()

    def needs_memory_worker(self) -> bool:
        return self._runner.needs_memory_worker()

    def warm_up(self, item: Any) -> None:
        self._runner.warm_up(item)

    def has_compiled(self) -> bool:
        return has_compiled()

    def measure_latency_ms(self, item: Any) -> float:
        """Time an uninstrumented call, as `run` does."""
        timing = self._run_instrumented(partial(time_call, device=self._device), item)
        self._should_rehearse = timing.latency_ms < SHORT_CALL_MS
        return timing.latency_ms / self._runner.count_operations(item)

    def measure_phases_ms(self, item: Any) -> dict[Phase, float]:
        def run_call(timer: PhaseTimer) -> None:
            def instrument_call(call: _DecoderCall) -> None:
                with self._hooks.attach_listener(timer):
                    timer.time_phases(lambda: call(ignore_step))

            with self._hook_models(include_token_selection=timer.intercepts_operations):
                self._run_instrumented(instrument_call, item)

        return self._phase_profiler.measure_phases_ms(run_call)

    def measure_costs(
        self, kind: CostKind, item: Any, new_tokens: int | None, attribute_library_time: bool = False
    ) -> Costs:
        """Profile one call, which generates `new_tokens` tokens, or the case's number if that is None.

        With `attribute_library_time`, a function's `attributed_ms` includes the library code that it calls.
        """
        self._runner.warm_up(item, new_tokens)
        if kind == "operator":
            costs = self._profile_operators(item, new_tokens)
        else:
            costs = self._profile_functions(item, new_tokens, attribute_library_time)
        operation_count = self._runner.count_operations(item)
        return {
            name: Cost(**{field_name: value / operation_count for field_name, value in cost})
            for name, cost in costs.items()
        }

    def export_trace(self) -> bytes:
        """Return the trace of the last call whose operators were profiled."""
        return self._operator_profiler.export_trace()

    def profile_memory(self, item: Any) -> MemoryProfile:
        """Profile the memory of a call. This requires a worker in which no other profiler has run."""
        self._should_rehearse = False  # cold CPU caches do not affect memory
        # This also configures the allocator so that resident memory tracks the live tensors.
        measurements = self._runner.measure_memory(item)
        missing_reason = measurements.missing.get("decode_memory_mb")
        if missing_reason:
            note = f"its memory was not measured: {missing_reason}"
            return MemoryProfile(model_mb=None, peak_mb=None, timeline=[], functions=[], note=note)
        has_child_processes = self._runner.has_child_processes()
        timeline = self._run_instrumented(lambda call: record_timeline(lambda: call(ignore_step)), item)
        line_profiler = LineMemoryProfiler(self._checkout.directory)
        self._run_instrumented(lambda call: line_profiler.profile_call(lambda: call(ignore_step)), item)
        values = _get_values(measurements)
        return MemoryProfile(
            model_mb=values["model_memory_mb"],
            peak_mb=values["decode_memory_mb"],
            timeline=timeline,
            functions=line_profiler.list_functions(),
            note="only its memory totals include its child processes" if has_child_processes else "",
        )

    def _profile_operators(self, item: Any, new_tokens: int | None) -> Costs:
        profiler = self._operator_profiler = OperatorProfiler(self._device)

        def instrument_call(call: _DecoderCall) -> None:
            with self._hooks.attach_listener(profiler), profiler.record_call():
                call(profiler.record_step)

        with self._hook_models():
            self._run_instrumented(instrument_call, item, new_tokens)
        return profiler.compute_costs()

    def _profile_functions(self, item: Any, new_tokens: int | None, attribute_library_time: bool) -> Costs:
        profiler = FunctionProfiler(self._checkout.directory)

        def instrument_call(call: _DecoderCall) -> None:
            with profiler.attribute_library_time() if attribute_library_time else nullcontext():
                profiler.runcall(call, ignore_step)

        self._run_instrumented(instrument_call, item, new_tokens)
        return profiler.compute_costs()

    def _hook_models(self, include_token_selection: bool = True) -> ExitStack:
        """Hook the checkout's model classes, which are the ones that the decoder uses."""
        return self._runner.run_in_checkout(partial(self._hooks.hook_models, include_token_selection))

    def _run_instrumented[T](
        self, instrument: Callable[[_DecoderCall], T], item: Any, new_tokens: int | None = None
    ) -> T:
        """Return the result of `instrument` on one call, which the runner prepares like a timed call."""
        unseen_item = self._runner.replace_seen_prompts(item)
        _, result = self._runner.run_instrumented(instrument, unseen_item, new_tokens, self._should_rehearse)
        return result


def _get_values(measurements: MeasurementSet) -> dict[str, float]:
    return {measurement.metric: measurement.value for measurement in measurements.values}
