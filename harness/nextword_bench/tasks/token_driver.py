"""The verification and the metrics that all tasks which generate tokens have in common."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import override

from nextword_bench.measurement.decoder_io import GenerateOutput
from nextword_bench.measurement.measurements import (
    Measurement,
    MeasurementSet,
    average_by_sample,
    get_case_values,
)
from nextword_bench.measurement.recorded_metrics import derive_recorded_metrics
from nextword_bench.measurement.statistics import (
    DerivedMetric,
    estimate_mean,
    estimate_median,
    estimate_ratio_of_sums,
)
from nextword_bench.tasks.generate_runner import GenerateRunner
from nextword_bench.tasks.prompt_workload import GenerateWorkload
from nextword_bench.tasks.protocol import CaseContext, RunContext, TaskDriver, clip_to_fraction
from nextword_bench.verification.schema import VerificationResult
lazy from nextword_bench.verification.probe_relay import ProbeRelay


class TokenDriver[W: GenerateWorkload, R: GenerateRunner](TaskDriver[W, R, GenerateOutput]):
    """The base class of the drivers whose runner is a `GenerateRunner`."""

    @override
    def is_malformed(self, output: GenerateOutput) -> bool:
        return bool(output.error)

    @override
    def verify_outputs(
        self,
        context: CaseContext[W, R],
        outputs: Mapping[int, GenerateOutput],
        reference_outputs: Mapping[int, GenerateOutput],
    ) -> VerificationResult:
        workload = context.workload
        items = {sample: workload.get_input(sample) for sample in outputs}
        valid_references = {
            sample: output for sample, output in reference_outputs.items() if not output.error
        }
        relay = ProbeRelay(context.case, context.reference, context.open_worker, context.timeout)
        return relay.verify_decoder(workload.pool, items, outputs, valid_references)

    @override
    def evaluate_outputs(
        self,
        context: RunContext[W, R],
        outputs: Sequence[GenerateOutput],
        measurements: MeasurementSet,
        result: VerificationResult,
    ) -> VerificationResult:
        """Add the device's memory bandwidth, if the bytes that a step reads are known."""
        if average_by_sample(measurements.values, "step_mb"):
            if bandwidth_gb_s := context.reference.measure_bandwidth_gb_s(context.case):
                result.measurements.add("bandwidth_gb_s", bandwidth_gb_s)
            else:
                reason = "too little free memory to measure the bandwidth"
                result.measurements.missing["bandwidth_share"] = reason
        return result

    @override
    def derive_timing_metrics(self, measurements: Sequence[Measurement]) -> Iterator[DerivedMetric]:
        yield from super().derive_timing_metrics(measurements)
        yield from derive_recorded_metrics(measurements)
        if proposed_counts := list(average_by_sample(measurements, "drafts_proposed").values()):
            accepted_counts = list(average_by_sample(measurements, "drafts_accepted").values())
            yield (
                "draft_acceptance",
                clip_to_fraction(estimate_ratio_of_sums(accepted_counts, proposed_counts)),
            )
        ttft_ms = average_by_sample(measurements, "ttft_ms")
        if not ttft_ms:
            return
        latency_ms = average_by_sample(measurements, "latency_ms")
        token_counts = average_by_sample(measurements, "tokens")
        step_counts = average_by_sample(measurements, "steps")
        yield "ttft_ms", estimate_median(list(ttft_ms.values()))
        throughputs = [token_counts[sample] / latency_ms[sample] * 1e3 for sample in latency_ms]
        yield "tokens_per_s", estimate_median(throughputs)
        # A speculative decoder may return all of its tokens in one step, which leaves no later token to time.
        tick_counts = Counter(entry.sample for entry in measurements if entry.metric == "step_ms")
        tpot_ms = {
            sample: (latency_ms[sample] - ttft_ms[sample]) / (step_counts[sample] - 1)
            for sample in ttft_ms
            if step_counts[sample] > 1 and tick_counts[sample] != 1
        }
        yield from _derive_step_metrics(tpot_ms, measurements)

        if logprobs := average_by_sample(measurements, "logprob"):
            yield "logprob", estimate_mean(list(logprobs.values()))
        if repetitions := average_by_sample(measurements, "repetition"):
            yield "repetition", clip_to_fraction(estimate_mean(list(repetitions.values())))


def _derive_step_metrics(
    tpot_ms: Mapping[int, float], measurements: Sequence[Measurement]
) -> Iterator[DerivedMetric]:
    """Derive `tpot_ms` and `bandwidth_share` from the time per output token of each sample."""
    if not tpot_ms:
        yield "tpot_ms", "needs at least 2 new tokens, in separate steps"
        return
    median_tpot = estimate_median(list(tpot_ms.values()))
    if median_tpot.value <= 0:
        yield "tpot_ms", "a call for one token takes as long as a whole one"
        return
    yield "tpot_ms", median_tpot

    bandwidth_gb_s = get_case_values(measurements).get("bandwidth_gb_s")
    if bandwidth_gb_s is not None:
        step_mb = average_by_sample(measurements, "step_mb")
        fractions = [  # MB per ms equals GB per s
            step_mb[sample] / step_ms / bandwidth_gb_s for sample, step_ms in tpot_ms.items() if step_ms > 0
        ]
        yield "bandwidth_share", estimate_median(fractions)
