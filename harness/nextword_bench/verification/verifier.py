"""Verifies one case: first its timed outputs, then probes, until a check fails or all have passed.

The verifier runs in the reference worker and the decoder in another process. So its steps are generators,
which yield each probe and are sent the result.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol

from nextword_bench.config.case import Case
from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.specs import get_decoder_spec, is_custom_decoder
from nextword_bench.entry import MeasuredModel
from nextword_bench.generation.request import ignore_step
from nextword_bench.measurement.decoder_io import GenerateInput, Prompts
from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.measurement.prepared_call import PreparedCall, make_request
from nextword_bench.models.protocol import Model
from nextword_bench.verification.acceptance import ACCEPTANCE_DRAWS, can_test_acceptance, check_acceptance
from nextword_bench.verification.beams import SAMPLED_SEARCH_COUNT, check_sampled_beams
from nextword_bench.verification.calibration import Reference
from nextword_bench.verification.checker import Checker
from nextword_bench.verification.probe_factory import (
    LONG_OUTPUT_LENGTH,
    SHORT_OUTPUT_LENGTH,
    ProbeFactory,
    get_filter_strategy,
    get_temperature_strategy,
)
from nextword_bench.verification.probes import Probe, ProbeResult, SyntheticScoreConfig
from nextword_bench.verification.results import VerificationLog
from nextword_bench.verification.schema import VerificationResult
from nextword_bench.verification.trial import Rows, Trial

type ProbeSequence[T] = Generator[Probe, ProbeResult, T]

MIN_VERIFIED_TOKENS = 128
_MIN_TOKENS_WITHOUT_LOGITS = 256  # a small error changes few tokens, and every logit
# The draws in which a filter that keeps one token too few is detected, by whether scores are synthetic.
_FILTER_DRAWS = {True: 128, False: 256}
# At 1, an ignored or misordered temperature would have no effect. The model's real scores need a high
# temperature too, since at a low one the draws can be almost deterministic.
_TEMPERATURES = {True: (0.4,), False: (0.4, 2.0)}
_TEMPERATURE_DRAWS = 64
_MAX_CALLS = 256  # of one group


class ModelProvider(Protocol):
    """Loads and caches the reference's models."""

    def load_model(self, case: Case) -> Model:
        """Return the model in the case's dtype."""

    def load_float32(self, case: Case) -> Model | None:
        """Return the model in float32, or None if it does not fit in memory."""

    def has_memory_for_float32(self, case: Case) -> bool: ...


class _MalformedOutputError(Exception):
    """A probe's output has the wrong shape, prompt or length."""


@dataclass(frozen=True)
class _ProbeResponse:
    probe: Probe
    result: ProbeResult
    trial: Trial


def build_trial(case: Case, model: Model, item: GenerateInput, rows: Rows, sample: int) -> Trial:
    """Return the trial for the output `rows` of one timed sample."""
    request = make_request(case, model, item)
    return Trial(
        item, request.repeat_rows(request.strategy.num_return_sequences), rows, f"sample {sample}", sample
    )


def run_reference(case: Case, model: Model, trial: Trial) -> Rows:
    """Run the reference decoder on the trial's input."""
    keywords = trial.request.strategy.to_keywords().items()
    strategy = ",".join(f"{name}={value}" for name, value in keywords)
    case = case.model_copy(update={"strategy": strategy or "greedy"})
    measured_model = MeasuredModel(model)
    decoder = measured_model.make_decoder(case.reference_decoder)
    call = PreparedCall(case, measured_model, decoder.decode, trial.item, trial.request.new_tokens)
    with call.enter_context():
        return call.parse_output(call(ignore_step)).rows


def verify_case(
    case: Case, models: ModelProvider, pool: Prompts, timed_trials: Sequence[Trial]
) -> ProbeSequence[VerificationResult]:
    """Verify `timed_trials` and then probes. `pool` has all prompts of the workload."""
    model = models.load_model(case)
    is_reference_decoder = case.decoder == case.reference_decoder
    if is_reference_decoder and all(trial.rows == trial.reference for trial in timed_trials):
        reference = Reference(model, model, case.dtype == "float32")  # no logits are needed
    else:
        reference = Reference(model, models.load_float32(case) or model, case.dtype == "float32")

    def run_reference_in_dtype(trial: Trial, dtype: str) -> Rows:
        return run_reference(case, model if dtype == case.dtype else reference.precise_model, trial)

    log = VerificationLog(case, model.tokenizer, run_reference_in_dtype)
    case_pass = _ProbePass(case, case.dtype, reference, pool, log)
    log.add_outcome("timed", case.dtype, case_pass.checker.check_outputs(timed_trials))
    # The reference defines what is correct, and a `min_agreement` of 0 accepts any output.
    needs_no_probes = is_reference_decoder and log.is_conclusive(case.dtype)
    if log.is_mismatch or needs_no_probes or case.min_agreement == 0:
        return log.build_result(_explain_inconclusive(case, log, case_pass))

    strongest_pass = case_pass
    try:
        if case.dtype != "float32" and case.min_agreement == 1:
            precise_model = reference.precise_model
            if precise_model is model or not models.has_memory_for_float32(case):
                log.skipped["float32"] = "the float32 model does not fit in memory"
            else:
                float32_pass = _ProbePass(
                    case, "float32", Reference(precise_model, precise_model, True), pool, log
                )
                if (yield from float32_pass.run_probes(is_thorough=True)):
                    strongest_pass = float32_pass
        if not log.is_mismatch:
            yield from case_pass.run_probes(is_thorough=strongest_pass is case_pass)
    except _MalformedOutputError as error:
        return VerificationResult(None, str(error), MeasurementSet())
    reason = _explain_inconclusive(case, log, strongest_pass)
    token_count = log.count_tokens()
    if not reason and token_count < MIN_VERIFIED_TOKENS:
        reason = f"only {token_count} tokens could be checked, of {MIN_VERIFIED_TOKENS}; raise --samples"
    return log.build_result(reason)


def _explain_inconclusive(case: Case, log: VerificationLog, strongest_pass: _ProbePass) -> str:
    """Return why the beam search of a case cannot be verified, or "" if it can."""
    if log.is_conclusive(strongest_pass.dtype):
        return ""
    if Strategy.parse(case.strategy).do_sample:
        return "sampled beams can be verified only if they equal the reference's for the same seed"
    if strongest_pass.has_checked_selection:
        return ""
    return (
        f"its beams differ from the reference's, and rounding in {case.dtype} may or may not be the cause; "
        f"run it with --dtype float32{', or take logits_processor' if case.min_agreement == 1 else ''}"
    )


class _ProbePass:
    """Runs and checks the probes of one dtype."""

    def __init__(
        self, case: Case, dtype: str, reference: Reference, pool: Prompts, log: VerificationLog
    ) -> None:
        self._case, self._model, self._pool, self._log = case, reference.model, pool, log
        self._strategy = Strategy.parse(case.strategy)
        decoder_spec = get_decoder_spec(case.decoder)
        self.dtype, self.checker = dtype, Checker(reference, decoder_spec.follows_seed)
        # Logits and selection rules do not measure the agreement of an intentionally lossy decoder.
        self._records_scores = case.min_agreement == 1
        # The modes of `generate` have the reference's cache, and one code path with or without a processor.
        self._calls_generate = decoder_spec.calls_generate
        self._has_encoder = case.task_spec.uses_encoder_decoder
        self._recorded_token_count = 0  # of the calls that used the processor
        self._has_drafts = self._needs_fixed_shape = self.has_checked_selection = False

    @property
    def _has_logits(self) -> bool:
        return self._recorded_token_count > 0

    def run_probes(self, is_thorough: bool) -> ProbeSequence[bool]:
        """Run the probes until a check fails. Return whether the decoder can be verified in this dtype.

        Without `is_thorough`, another pass has checked everything but this dtype's arithmetic.
        """
        self._factory = ProbeFactory(self._case, self._model, self._pool, self.dtype)
        self._factory.needs_long_prompt = is_thorough and not self._calls_generate
        responses = yield from self._run_boundary_probes()
        if responses is None:
            return False
        self._check_responses(responses)
        for steps in self._plan_groups(responses, is_thorough):
            if self._log.is_mismatch:
                break
            yield from steps
        return True

    def _plan_groups(
        self, boundary_responses: list[_ProbeResponse], is_thorough: bool
    ) -> Iterator[ProbeSequence[None]]:
        """Yield the probe groups. Each is planned after the previous one has been checked."""
        case, strategy, factory = self._case, self._strategy, self._factory
        is_sampled_beam = strategy.do_sample and strategy.num_beams > 1
        is_forced = self._has_logits and not self._has_encoder and not is_sampled_beam
        if is_forced:
            new_tokens = LONG_OUTPUT_LENGTH if strategy.do_sample else SHORT_OUTPUT_LENGTH
            score_config = factory.build_score_config(strategy, is_flat=strategy.do_sample)
            yield self._run_group([self._build_probe(new_tokens, score_config)])
        tests_acceptance = is_thorough and is_forced and self._has_drafts and can_test_acceptance(strategy)
        if tests_acceptance and not (strategy.do_sample and self.checker.follows_seed):
            token_count = ACCEPTANCE_DRAWS if strategy.do_sample else SHORT_OUTPUT_LENGTH
            probes = self._generate_probes(
                factory.build_acceptance_config(), min(token_count, LONG_OUTPUT_LENGTH)
            )
            yield self._run_group(probes, token_count)
        if is_thorough and case.stop_at_eos and not self._has_encoder and boundary_responses:
            last_response = boundary_responses[-1]
            yield self._run_group(
                [factory.build_end_token_probe(last_response.probe, last_response.trial.rows)]
            )
        if is_sampled_beam and not self._log.is_conclusive(self.dtype):
            if is_thorough:
                yield self._run_sampled_beams()
            return
        has_own_sampler = strategy.do_sample and strategy.num_beams == 1 and not self.checker.follows_seed
        if is_thorough and has_own_sampler and case.min_agreement == 1:
            yield from self._plan_sampler_groups(is_forced)
        yield from self._plan_plain_groups(is_thorough)

    def _plan_plain_groups(self, is_thorough: bool) -> Iterator[ProbeSequence[None]]:
        """Reach the minimum token count without a processor: with one, a decoder may take another path."""
        self._records_scores = False
        may_have_two_paths = self._has_logits and not self._calls_generate
        if may_have_two_paths:
            self._factory.needs_long_prompt = is_thorough
            new_tokens = LONG_OUTPUT_LENGTH if is_thorough else SHORT_OUTPUT_LENGTH
            yield self._run_group([self._build_probe(new_tokens, None)])
        min_count = MIN_VERIFIED_TOKENS
        if is_thorough and may_have_two_paths:
            min_count += self._recorded_token_count
        elif is_thorough and not self._has_logits and self._case.min_agreement == 1:
            min_count = _MIN_TOKENS_WITHOUT_LOGITS
        for _ in range(2):  # the second group has the timed calls' shape, if the first one raised
            missing_count = min_count - self._log.count_tokens(self.dtype if is_thorough else None)
            if missing_count > 0:
                yield self._run_group(self._generate_probes(), missing_count)

    def _plan_sampler_groups(self, is_forced: bool) -> Iterator[ProbeSequence[None]]:
        """Yield the groups that test a sampler's row independence, temperature and filters."""
        if self._case.batch > 1:
            yield self._run_group([self._factory.build_repeated_prompt_probe(LONG_OUTPUT_LENGTH)])
        variants = [
            (get_temperature_strategy(self._strategy, temperature), _TEMPERATURE_DRAWS)
            for temperature in _TEMPERATURES[is_forced]
        ]
        variants.append((get_filter_strategy(self._strategy), _FILTER_DRAWS[is_forced]))
        for strategy, draw_count in variants:
            if strategy:
                score_config = (
                    self._factory.build_score_config(Strategy.parse(strategy)) if is_forced else None
                )
                probes = (
                    replace(probe, strategy=strategy, name=f"{probe.name} under {strategy}")
                    for probe in self._generate_probes(score_config)
                )
                yield self._run_group(probes, draw_count)

    def _generate_probes(
        self, score_config: SyntheticScoreConfig | None = None, new_tokens: int = LONG_OUTPUT_LENGTH
    ) -> Iterator[Probe]:
        while True:
            yield self._build_probe(new_tokens, score_config)

    def _build_probe(self, new_tokens: int, score_config: SyntheticScoreConfig | None) -> Probe:
        factory = self._factory
        if self._needs_fixed_shape:
            probe = factory.build_fixed_shape_probe()
        else:
            probe = factory.build_text_probe(new_tokens)
        if score_config is None:
            return probe
        return replace(probe, name=f"{probe.name} with synthetic scores", score_config=score_config)

    def _run_boundary_probes(self) -> ProbeSequence[list[_ProbeResponse] | None]:
        """Return the responses, or None if this dtype is not the case's and the decoder cannot run in it."""
        is_extra_pass = self.dtype != self._case.dtype
        traces_dtypes = is_extra_pass and is_custom_decoder(self._case.decoder)
        responses, error = list[_ProbeResponse](), ""
        fallback = self._factory.build_fixed_shape_probe()
        for probe in [*self._factory.build_boundary_probes(), fallback]:
            if probe is fallback and responses:
                break
            result = yield from self._call_decoder(replace(probe, traces_dtypes=traces_dtypes))
            if traces_dtypes and not result.error and not result.computes_in_float32:
                error = "given a float32 model, the decoder computes in 16 bits or outside torch"
                responses.clear()
                break
            error = result.error
            if not error:
                responses.append(self._build_response(probe, result))
            elif not is_extra_pass:
                self._log.skipped.setdefault(probe.name, error)
            self._needs_fixed_shape |= bool(error)
        if is_extra_pass and not responses:
            self._log.skipped["float32"] = error
            return None
        return responses

    def _run_group(self, probes: Iterable[Probe], token_count: float = float("inf")) -> ProbeSequence[None]:
        """Run `probes` until they have produced `token_count` tokens, and check those together."""
        self._check_responses((yield from self._collect_responses(probes, token_count)))

    def _run_sampled_beams(self) -> ProbeSequence[None]:
        probe = self._factory.build_repeated_prompt_probe(new_tokens=4)
        seeds = range(probe.item.seed, probe.item.seed + -(-SAMPLED_SEARCH_COUNT // self._case.batch))
        probes = (replace(probe, item=replace(probe.item, seed=seed)) for seed in seeds)
        responses = yield from self._collect_responses(probes, float("inf"))
        if responses:
            trials = [response.trial for response in responses]
            self._log.add_outcome("untimed", self.dtype, check_sampled_beams(self._model, trials))

    def _collect_responses(
        self, probes: Iterable[Probe], token_count: float
    ) -> ProbeSequence[list[_ProbeResponse]]:
        responses = []
        for probe in islice(probes, _MAX_CALLS):
            result = yield from self._call_decoder(probe)
            if result.error:
                self._log.skipped.setdefault(probe.name, result.error)
                self._needs_fixed_shape = True
                break
            if probe.score_config and not result.output.error and result.summaries is None:
                self._log.skipped.setdefault(probe.name, "logits_processor missed some steps")
                break
            responses.append(self._build_response(probe, result))
            token_count -= responses[-1].trial.token_count
            if token_count <= 0:
                break
        return responses

    def _call_decoder(self, probe: Probe) -> ProbeSequence[ProbeResult]:
        """Run `probe`, with a `logits_processor` unless the decoder has rejected that argument."""
        # An encoder-decoder's `input_ids` do not identify the source of a row.
        is_ambiguous = self._has_encoder and self._case.batch > 1
        records_scores = self._records_scores and not is_ambiguous
        result = yield replace(probe, records_scores=records_scores)
        if result.error and records_scores and not probe.score_config:
            error, result = result.error, (yield probe)
            if not result.error:
                self._records_scores = False
                if is_custom_decoder(self._case.decoder):
                    self._log.skipped["logits_processor"] = error
        return result

    def _build_response(self, probe: Probe, result: ProbeResult) -> _ProbeResponse:
        if result.output.error:
            dtype = "" if self.dtype == self._case.dtype else f" in {self.dtype}"
            raise _MalformedOutputError(f"on {probe.name}{dtype}: {result.output.error}")
        case = self._case.model_copy(update={"strategy": probe.strategy})
        request = make_request(case, self._model, probe.item, probe.new_tokens)
        request = request.repeat_rows(request.strategy.num_return_sequences)
        self._recorded_token_count += sum(map(len, result.summaries or ()))
        self._has_drafts |= any(max(counts) > 1 for counts in result.call_counts or ())
        self._log.has_unpadded_rows |= result.has_unpadded_rows
        return _ProbeResponse(probe, result, Trial(probe.item, request, result.output.rows, probe.name))

    def _check_responses(self, responses: Sequence[_ProbeResponse]) -> None:
        if not responses:
            return
        trials, probe = [response.trial for response in responses], responses[0].probe
        if probe.score_config and probe.score_config.tests_acceptance:
            call_counts = {response.trial: response.result.call_counts or [] for response in responses}
            outcome = check_acceptance(call_counts, probe.score_config.token_ids)
        elif probe.score_config:
            outcome = self.checker.check_selection(
                trials, probe.score_config, [response.result for response in responses]
            )
            self.has_checked_selection = True
        else:
            for trial in trials if self._strategy.num_beams > 1 else ():
                trial.reference = run_reference(self._case, self._model, trial)
            outcome = self.checker.check_outputs(trials)
        if outcome.failure and probe.strategy != self._case.strategy:
            outcome.failure = f"under {probe.strategy}, {outcome.failure}"
        self._log.add_outcome("selection" if probe.score_config else "untimed", self.dtype, outcome)
        summaries = {
            response.trial: response.result.summaries
            for response in responses
            if response.result.summaries is not None
        }
        if summaries and not self._log.is_mismatch:
            self._log.add_outcome("logits", self.dtype, self.checker.check_logits(summaries))
