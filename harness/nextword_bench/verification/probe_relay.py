"""Passes probes from the verifier in the reference worker to the decoder's workers, and the results back."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Protocol

from nextword_bench.config.case import Case
from nextword_bench.errors import CALL_ERRORS, WorkerError
from nextword_bench.measurement.decoder_io import GenerateInput, GenerateOutput, Prompts
from nextword_bench.verification.probes import Probe, ProbeResult
from nextword_bench.verification.schema import VerificationResult
lazy from nextword_bench.verification.reference_worker import ReferenceWorker
lazy from nextword_bench.workers.pool import Worker


class ProbeTarget(Protocol):
    """The object in a worker that holds the decoder under test."""

    def run_probe(self, probe: Probe, /) -> ProbeResult: ...


# A dataclass evaluates its field annotations, which would resolve the lazy imports. An alias defers that.
type _ReferenceProxy = ReferenceWorker
type _WorkerProvider = Callable[[Case], AbstractContextManager[Worker[ProbeTarget]]]


@dataclass(frozen=True)
class ProbeRelay:
    """The parent process's part of verification."""

    case: Case
    reference_worker: _ReferenceProxy
    # Provides a worker whose decoder is set up for `case`, or for its float32 variant.
    open_decoder_worker: _WorkerProvider
    timeout: float  # of a call with the case's `new_tokens`

    def verify_decoder(
        self,
        pool: Prompts,
        inputs: Mapping[int, GenerateInput],
        outputs: Mapping[int, GenerateOutput],
        reference_outputs: Mapping[int, GenerateOutput],
    ) -> VerificationResult:
        """Verify the decoder on its timed `outputs` and on probes. `pool` has all prompts of the workload.

        The mappings are by sample. `reference_outputs` has those of the reference decoder, if it was run.
        """
        step = self.reference_worker.start_verification(self.case, pool, inputs, outputs, reference_outputs)
        while isinstance(step, Probe):
            step = self._run_pass(step)
        return step

    def _run_pass(self, first_probe: Probe) -> Probe | VerificationResult:
        """Run consecutive probes of one dtype in one worker, and return the verifier's next step."""
        dtype = first_probe.dtype
        step: Probe | VerificationResult = first_probe
        with ExitStack() as stack:
            worker, result = None, ProbeResult()
            has_failed = False
            while isinstance(step, Probe) and step.dtype == dtype:
                try:
                    if not has_failed:
                        case = self.case.model_copy(update={"dtype": dtype})
                        worker = worker or stack.enter_context(self.open_decoder_worker(case))
                        result = worker.get_proxy(self._scale_timeout(step)).run_probe(step)
                except CALL_ERRORS as error:
                    if dtype == self.case.dtype:
                        raise WorkerError(f"on {step.name}: {error}") from None
                    # A decoder for 16 bits need not support float32.
                    has_failed, result = True, ProbeResult(error=str(error))
                step = self.reference_worker.continue_verification(result)
        return step

    def _scale_timeout(self, probe: Probe) -> float:
        return self.timeout * max(1, probe.new_tokens / self.case.new_tokens)
