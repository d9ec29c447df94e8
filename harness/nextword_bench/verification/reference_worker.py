"""The worker that is never timed and runs no custom decoder. It builds workloads and verifies outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Concatenate, cast

import torch
lazy from transformers.pytorch_utils import Conv1D

from nextword_bench.config import devices
from nextword_bench.config.case import Case
from nextword_bench.entry import MeasuredModel, MeasuredSuggester
from nextword_bench.errors import UnsupportedError
from nextword_bench.measurement import hardware
from nextword_bench.measurement.decoder_io import GenerateInput, GenerateOutput, Prompts
from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.models import loader
from nextword_bench.models.custom.model import CustomModel
from nextword_bench.models.protocol import Model
from nextword_bench.models.seq2seq import Seq2SeqModel
from nextword_bench.system import host
from nextword_bench.verification.calibration import Reference, calibrate_on_text
from nextword_bench.verification.excerpts import make_example
from nextword_bench.verification.output_quality import measure_quality
from nextword_bench.verification.probes import Probe, ProbeResult
from nextword_bench.verification.schema import VerificationResult
from nextword_bench.verification.trial import Rows
from nextword_bench.verification.verifier import ProbeSequence, build_trial, run_reference, verify_case
lazy from nextword_bench.models.huggingface.causal import HuggingFaceModel

_EXAMPLE_COUNT = 2  # the outputs that are stored as text
_FLOAT32_MEMORY_FACTOR = 3  # times the 16-bit weights: 2 for the float32 ones, and 1 for loading and caches


class ReferenceWorker:
    """The services that tasks and commands need from the reference model. It keeps one model loaded."""

    def __init__(self) -> None:
        self._models: dict[tuple[str, str, str, str | None], Model] = {}  # at most one, by load arguments
        self._suggester: MeasuredSuggester | None = None  # of that model
        self._float32_model: Model | None = None  # a copy of that model, if its dtype has 16 bits
        self._verification: ProbeSequence[VerificationResult]
        self._workload_key: Case | None = None
        self._reference_rows: dict[str, Rows] = {}  # by input, for that workload
        self._logprob_cache: dict[str, float] = {}  # for that workload
        self._bandwidths_gb_s: dict[tuple[str, int], float | None] = {}  # by device and thread count

    def apply_function[**P, T](
        self,
        function: Callable[Concatenate[ReferenceWorker, P], T],
        /,
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> T:
        """Call a task's module-level `function` in this process, with this worker as its first argument."""
        return function(self, *arguments, **keywords)

    def list_devices(self) -> dict[str, str | None]:
        """Return the available device types, each with its accelerator's name, or None for the CPU."""
        return {
            device: None if device == "cpu" else hardware.get_accelerator_name()
            for device in devices.list_available_devices()
        }

    def get_library_versions(self) -> dict[str, str]:
        return host.get_library_versions()

    def get_revision(self, case: Case) -> str:
        return self.load_model(case).info.revision

    def read_test_passages(self, model_name: str) -> list[str]:
        return loader.load_trained_model(model_name).read_test_passages()

    def prime_decoder(self, case: Case) -> None:
        """Fill the decoder's disk cache, so that its case does not pay the memory of the conversion."""
        MeasuredModel(self.load_model(case)).make_decoder(case.decoder)

    def get_free_bytes(self, case: Case) -> int:
        """Return the device's free memory once the case's model has replaced the loaded one."""
        self.load_model(case)
        return hardware.get_free_bytes(devices.get_main_device(case.device))

    def measure_bandwidth_gb_s(self, case: Case) -> float | None:
        key = case.device, case.threads
        if key not in self._bandwidths_gb_s:
            self.load_model(case)
            self._bandwidths_gb_s[key] = hardware.measure_bandwidth_gb_s(devices.get_main_device(case.device))
        return self._bandwidths_gb_s[key]

    def load_model(self, case: Case) -> Model:
        """Return the case's model, unloading any other, and apply the case's thread count."""
        hardware.set_thread_count(case.threads)
        key = case.model, case.device, case.dtype, case.tokenizer
        if key not in self._models:
            self._models.clear()
            self._suggester = self._float32_model = None
            hardware.release_unused_memory()
            self._models[key] = _load_reference_model(*key)
            if case.dtype != "float32" and not case.is_local_model:
                _transpose_conv1d_storage(self._models[key])
        return self._models[key]

    def load_causal_model(self, case: Case) -> Model:
        """Return the case's model, or raise UnsupportedError if it is an encoder-decoder."""
        model = self.load_model(case)
        if isinstance(model, Seq2SeqModel):
            raise UnsupportedError(f"{case.model} is an encoder-decoder; use --task translate")
        return model

    def load_float32(self, case: Case) -> Model | None:
        """Return the case's model in float32, or None if it does not fit in memory."""
        if case.dtype == "float32":
            return self.load_model(case)
        if self.has_memory_for_float32(case) and self._float32_model is None:
            with torch.inference_mode(False):
                self._float32_model = _load_reference_model(
                    case.model, case.device, "float32", case.tokenizer
                )
        return self._float32_model

    def has_memory_for_float32(self, case: Case) -> bool:
        """Return whether one more float32 copy of a 16-bit case's model fits in memory."""
        return self.get_free_bytes(case) > _FLOAT32_MEMORY_FACTOR * self.load_model(case).info.size_bytes

    def load_suggester(self, case: Case) -> MeasuredSuggester:
        """Return the reference suggester of the case's model."""
        model = self.load_model(case)
        if self._suggester is None:
            self._suggester = MeasuredModel(model).make_suggester(case.reference_decoder)
        return self._suggester

    def calibrate_logit_tolerance(self, case: Case, text: str) -> float:
        """Return the error in a logit that rounding in the case's dtype explains on `text`."""
        model = self.load_model(case)
        reference = Reference(model, self.load_float32(case) or model, case.dtype == "float32")
        return calibrate_on_text(reference, text).logit

    def add_placement_note(self, case: Case, result: VerificationResult) -> VerificationResult:
        """Note which devices hold the weights under an `auto` device, since time and memory depend on it."""
        if not devices.is_auto_device(case.device):
            return result
        model = cast("HuggingFaceModel", self.load_model(case))
        placement = model.placement or f"all on {model.device}"
        return result.add_notes(f"weights: {placement}")

    def start_verification(
        self,
        case: Case,
        pool: Prompts,
        items: Mapping[int, GenerateInput],
        outputs: Mapping[int, GenerateOutput],
        reference_outputs: Mapping[int, GenerateOutput],
    ) -> Probe | VerificationResult:
        """Check the timed `outputs`, by sample. Return the first probe for the decoder, or the result."""
        for output in outputs.values():
            if output.error:
                return VerificationResult(None, output.error, MeasurementSet())
        self.load_model(case)  # outside inference mode
        self._verification = self._verify_outputs(case, pool, items, outputs, reference_outputs)
        return self.continue_verification(None)

    @torch.inference_mode()
    def continue_verification(self, probe_result: ProbeResult | None) -> Probe | VerificationResult:
        """Process the last probe's result. Return the next probe, or the final result."""
        try:
            return next(self._verification) if probe_result is None else self._verification.send(probe_result)
        except StopIteration as stop:
            return cast(VerificationResult, stop.value)

    def measure_quality(
        self, case: Case, items: Sequence[GenerateInput], outputs: Sequence[GenerateOutput]
    ) -> MeasurementSet:
        """Measure the log-probability and the repetition of `outputs`, after their verification."""
        model = self.load_model(case)
        trials = [
            build_trial(case, model, item, output.rows, sample)
            for sample, (item, output) in enumerate(zip(items, outputs, strict=True))
        ]
        return measure_quality(model, trials, self._logprob_cache)

    def _verify_outputs(
        self,
        case: Case,
        pool: Prompts,
        items: Mapping[int, GenerateInput],
        outputs: Mapping[int, GenerateOutput],
        reference_outputs: Mapping[int, GenerateOutput],
    ) -> ProbeSequence[VerificationResult]:
        model = self.load_model(case)
        if case.workload_key != self._workload_key:
            self._workload_key = case.workload_key
            self._reference_rows.clear()
            self._logprob_cache.clear()
        trials = [
            build_trial(case, model, items[sample], output.rows, sample) for sample, output in outputs.items()
        ]
        for sample, trial in zip(outputs, trials, strict=True):
            # Beams are compared as whole sequences. Other tokens are checked against logits, and one call of
            # the reference decoder confirms that those logits and the selection rules are its own.
            if sample in reference_outputs:
                trial.reference = reference_outputs[sample].rows
            elif trial is trials[0] or trial.request.strategy.num_beams > 1:
                key = repr(trial.item)
                if key not in self._reference_rows:
                    self._reference_rows[key] = run_reference(case, model, trial)
                trial.reference = self._reference_rows[key]
        result = yield from verify_case(case, self, pool, trials)
        examples = tuple(
            make_example(model.tokenizer, trial.request, 0, trial.rows[0])
            for trial in trials[:_EXAMPLE_COUNT]
        )
        return self.add_placement_note(case, replace(result, examples=examples))


def _load_reference_model(name: str, device: str, dtype: str, tokenizer: str | None) -> Model:
    """A custom module's state is under test, so it must affect neither expected logits nor tolerances."""
    model = loader.load_model(name, device, dtype, tokenizer)
    return model.make_variant(has_state=False) if isinstance(model, CustomModel) else model


def _transpose_conv1d_storage(model: Model) -> None:
    """Store GPT-2's matrices transposed, as `nn.Linear` does, without changing their values.

    On a CPU without 16-bit instructions, torch multiplies about ten times as fast with that layout.
    """
    for layer in cast("HuggingFaceModel", model).module.modules():
        if isinstance(layer, Conv1D) and layer.weight.is_cpu:
            layer.weight.data = layer.weight.data.T.contiguous().T
