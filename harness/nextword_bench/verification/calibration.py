"""The reference's logits, and its own rounding error on a given model and given sequences."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

import torch

from nextword_bench.config.strategy import Strategy
from nextword_bench.errors import UnsupportedError
from nextword_bench.generation.request import GenerationRequest
from nextword_bench.generation.rescoring import TeacherForcedStep, rescore_continuations
from nextword_bench.generation.sampling import apply_history_rules, apply_sampling_filters
from nextword_bench.measurement.decoder_io import GenerateInput
from nextword_bench.models.protocol import Model
from nextword_bench.verification.margins import compute_greedy_margins
from nextword_bench.verification.scores import compute_kl_divergence, summarize_scores
from nextword_bench.verification.trial import Trial

# Errors below these are never faults, so they need no calibration. They are 50 times the float32 error
# of distilgpt2's logits, and a hundredth of the KL divergence that a position error causes there.
MIN_LOGIT_TOLERANCE = 1e-3
MIN_KL_TOLERANCE = 1e-6
# How many times the reference's error a decoder may have. An error against float32 includes the rounding
# of every weight and activation. One within a dtype includes only the order of the sums.
_FACTOR_AGAINST_FLOAT32, _FACTOR_WITHIN_DTYPE = 2, 5
_MAX_CACHED_LOGITS = 64_000_000
_MAX_TEXT_TOKENS = 64


@dataclass(frozen=True)
class Tolerance:
    """The largest errors that rounding explains."""

    logit: float = MIN_LOGIT_TOLERANCE  # in the difference between two logits
    mean_gap: float = 0  # the mean of the best logit minus the chosen token's, under greedy decoding
    kl_divergence: float = MIN_KL_TOLERANCE  # of one token
    typical_kl_divergence: float = MIN_KL_TOLERANCE  # see `compute_typical_divergence`
    total_variation: float = 0  # the mean distance between the distributions that are sampled from

    def merge(self, other: Tolerance) -> Tolerance:
        """Return the maximum of each field."""
        return Tolerance(*map(max, vars(self).values(), vars(other).values(), strict=True))


def compute_typical_divergence(divergences: Sequence[float]) -> float:
    """Average the square roots, which are linear in the logit error, so that no single token dominates."""
    return fmean(divergence**0.5 for divergence in divergences) ** 2


@dataclass
class Reference:
    """The models that define the expected logits of one case, with a cache of those logits."""

    model: Model  # in the dtype under test
    precise_model: Model  # the float32 model if it fits in memory, otherwise `model`
    is_float32: bool  # whether the dtype under test is float32
    _steps: dict[Trial, list[TeacherForcedStep]] = field(default_factory=dict)

    def rescore_trial(self, trial: Trial) -> Iterable[TeacherForcedStep]:
        """Return the precise model's logits before each token of the trial."""
        if trial not in self._steps:
            steps = rescore_continuations(self.precise_model, trial.request, trial.rows)
            if self._count_logits([trial]) > _MAX_CACHED_LOGITS:
                return steps
            if self._count_logits([trial, *self._steps]) > _MAX_CACHED_LOGITS:
                self._steps.clear()
            self._steps[trial] = list(steps)
        return self._steps[trial]

    def calibrate_tolerances(self, trials: Sequence[Trial]) -> Iterator[Tolerance]:
        """Yield a growing tolerance after measuring each correct way to compute the logits of `trials`."""
        implementations: list[tuple[Callable[[], AbstractContextManager[None]], int | None]] = [
            (nullcontext, None),  # all positions in one pass
            (nullcontext, 1),  # one token a pass, with a cache
            (partial(_use_eager_attention, self.model), None),
        ]
        tolerance = Tolerance()
        if self.model is self.precise_model:
            del implementations[0]  # it computed the expected logits
        for make_context, max_stride in implementations:
            with suppress(UnsupportedError):  # some models have no cache, or no attention
                tolerance = tolerance.merge(self._measure_tolerance(trials, make_context, max_stride))
                yield tolerance

    def _measure_tolerance(
        self,
        trials: Sequence[Trial],
        make_context: Callable[[], AbstractContextManager[None]],
        max_stride: int | None,
    ) -> Tolerance:
        errors = []
        for trial in trials:
            actual_steps = rescore_continuations(self.model, trial.request, trial.rows, max_stride)
            for expected in self.rescore_trial(trial):
                with make_context():  # for this replay only: the two models may be one object
                    actual = next(actual_steps)
                errors.append(_compute_errors(trial, expected, actual))
        shifts, gaps, divergences, distances = torch.cat(errors).T.tolist()
        factor = _FACTOR_WITHIN_DTYPE if self.model is self.precise_model else _FACTOR_AGAINST_FLOAT32
        return Tolerance(
            logit=factor * max(shifts + gaps),
            mean_gap=factor**2 * fmean(gaps),  # both the rate and the size of wrong choices grow with it
            kl_divergence=(2 * factor) ** 2 * max(divergences),
            typical_kl_divergence=factor**2 * compute_typical_divergence(divergences),
            total_variation=factor * fmean(distances),
        )

    def _count_logits(self, trials: Sequence[Trial]) -> int:
        positions = sum(len(trial.rows) * max(map(len, trial.rows)) for trial in trials)
        return positions * self.model.info.vocabulary_size


@torch.inference_mode()
def calibrate_on_text(reference: Reference, text: str) -> Tolerance:
    """Return the tolerance that the reference's rounding error on the last tokens of `text` gives."""
    model = reference.model
    length = min(_MAX_TEXT_TOKENS, (model.info.max_positions or _MAX_TEXT_TOKENS) - 1)
    token_ids = [*model.tokenizer.encode(text)[-length:], model.tokenizer.pad_token]
    request = GenerationRequest.from_prompts(
        model, [token_ids[:1]], len(token_ids) - 1, Strategy.from_keywords({}), stop_at_eos=False
    )
    trial = Trial(GenerateInput([token_ids[:1]], seed=0), request, [token_ids[1:]], "text")
    return [Tolerance(), *reference.calibrate_tolerances([trial])][-1]


def _compute_errors(trial: Trial, expected: TeacherForcedStep, actual: TeacherForcedStep) -> torch.Tensor:
    """Return [live rows, 4]: the largest logit shift, the logit gap, KL divergence and total variation."""
    request = trial.request
    expected_scores, actual_scores = (
        apply_history_rules(step.logits, step.history, request) for step in (expected, actual)
    )
    shifts = (actual_scores - expected_scores).gather(1, summarize_scores(expected_scores)[0])
    shifts = (shifts - shifts[:, :1]).abs().nan_to_num(nan=0, posinf=0).amax(dim=-1)
    gaps = compute_greedy_margins(expected_scores, actual_scores.argmax(dim=-1))
    divergences = compute_kl_divergence(expected.logits, *summarize_scores(actual.logits))
    expected_probabilities, actual_probabilities = (
        apply_sampling_filters(scores, request.strategy).softmax(dim=-1)
        for scores in (expected_scores, actual_scores)
    )
    distances = (expected_probabilities - actual_probabilities).abs().sum(dim=-1) / 2
    errors = torch.stack([error.cpu().double() for error in (shifts, gaps, divergences, distances)], dim=1)
    # An overflow must not raise the tolerance.
    return errors[expected.is_active.cpu()].nan_to_num(nan=0, posinf=0)


@contextmanager
def _use_eager_attention(model: Model) -> Iterator[None]:
    """Switch to eager attention, which rounds the attention scores to the dtype, unlike fused kernels."""
    module = getattr(model, "module", None)  # n-gram and LSTM models have none
    implementation = model.info.attention_implementation  # empty for a custom module
    if module is None or implementation in ("", "eager"):
        raise UnsupportedError("the model has no other attention implementation")
    module.set_attn_implementation("eager")
    try:
        yield
    finally:
        module.set_attn_implementation(implementation)
