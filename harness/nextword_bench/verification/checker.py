"""Chooses the check for a strategy, and calibrates its tolerance when the minimum one is exceeded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nextword_bench.verification.beams import check_beams, search_beams
from nextword_bench.verification.calibration import Reference, Tolerance
from nextword_bench.verification.logits import check_logits
from nextword_bench.verification.outcome import Outcome
from nextword_bench.verification.probes import ProbeResult, ScoreSummary, SyntheticScoreConfig
from nextword_bench.verification.scores import SyntheticModel
from nextword_bench.verification.tokens import check_distribution, check_mean_gap, check_tokens, matches_seed
from nextword_bench.verification.trial import Trial

_MAX_CALIBRATION_TOKENS = 512
_MAX_FLOAT32_MARGIN = 0.25  # 100 times pythia-70m's float32 error; no calibrated tolerance is larger
_16_BIT_SCORE_TOLERANCE = 0.07  # two roundings of a synthetic score above -8, in bfloat16
_NO_REPETITION_PENALTY = {"repetition_penalty": 1.0}
_NO_BANS = {"no_repeat_ngram_size": 0, "min_new_tokens": 0}


@dataclass(frozen=True)
class Checker:
    """Checks a decoder's outputs against one reference."""

    reference: Reference
    follows_seed: bool  # whether sampling must give the reference's tokens for the same seed

    def check_outputs(self, trials: Sequence[Trial]) -> Outcome:
        """Check the tokens of trials that share a strategy."""
        strategy = trials[0].request.strategy
        is_complete = _count_tokens(trials) <= _MAX_CALIBRATION_TOKENS  # whether calibration covers them all

        def run_check(tolerance: Tolerance) -> Outcome:
            outcome = self._check_outputs(self.reference, trials, tolerance)
            is_greedy = not strategy.do_sample and strategy.num_beams == 1
            # In float32 the sum of the near-ties' margins is negligible.
            if is_greedy and is_complete and not self.reference.is_float32:
                return check_mean_gap(outcome, tolerance)
            return outcome

        return self._check_with_calibration(run_check, trials)

    def check_logits(self, summaries: Mapping[Trial, list[list[ScoreSummary]]]) -> Outcome:
        return self._check_with_calibration(partial(check_logits, self.reference, summaries), list(summaries))

    def check_selection(
        self, trials: Sequence[Trial], score_config: SyntheticScoreConfig, results: Sequence[ProbeResult]
    ) -> Outcome:
        """Check the tokens that were chosen from synthetic scores, which no model arithmetic affects."""
        model = SyntheticModel(self.reference.model, score_config)
        reference = Reference(model, model, is_float32=True)
        is_precise = self.reference.is_float32 or all(result.has_float32_scores for result in results)
        tolerance = Tolerance() if is_precise else Tolerance(logit=_16_BIT_SCORE_TOLERANCE)
        strategy = trials[0].request.strategy
        outcomes = []
        # A decoder that calls the processor after its penalties, as `generate` does, discards them.
        has_banned_tokens = any(result.has_banned_tokens for result in results)
        discarded = _NO_REPETITION_PENALTY | (_NO_BANS if has_banned_tokens else {})
        for variant in dict.fromkeys([strategy, strategy.model_copy(update=discarded)]):
            variants = [replace(trial, request=replace(trial.request, strategy=variant)) for trial in trials]
            for trial in variants if strategy.num_beams > 1 else ():
                return_count = strategy.num_return_sequences
                rows = trial.request.tokens.new_tensor(range(0, len(trial.rows), return_count))
                trial.reference = search_beams(model, trial.request.select_rows(rows))
            outcomes.append(self._check_outputs(reference, variants, tolerance))
            if outcomes[-1].has_passed:
                break
        return min(outcomes, key=lambda outcome: (not outcome.has_passed, outcome.error_count))

    def _check_outputs(self, reference: Reference, trials: Sequence[Trial], tolerance: Tolerance) -> Outcome:
        strategy = trials[0].request.strategy
        if strategy.num_beams > 1:
            return check_beams(reference, trials, tolerance, self.follows_seed)
        if not strategy.do_sample or self.follows_seed or matches_seed(reference, trials):
            return check_tokens(reference, trials, tolerance)
        return check_distribution(reference, trials, tolerance)

    def _check_with_calibration(
        self, run_check: Callable[[Tolerance], Outcome], trials: Sequence[Trial]
    ) -> Outcome:
        """Check with the minimum tolerance, and then with each calibrated one until the check passes."""
        outcome = run_check(Tolerance())
        errors = sorted(outcome.errors, key=lambda error: -error.margin)
        has_small_errors = errors and errors[0].margin <= _MAX_FLOAT32_MARGIN
        if outcome.has_passed or (self.reference.is_float32 and not has_small_errors):
            return outcome
        selected: list[Trial] = []  # those with the largest errors first
        for trial in dict.fromkeys([*(error.trial for error in errors), *trials]):
            if _count_tokens(selected) < _MAX_CALIBRATION_TOKENS:
                selected.append(trial)
        for tolerance in self.reference.calibrate_tolerances(selected):
            outcome = run_check(tolerance)
            if outcome.has_passed:
                break
        return outcome


def _count_tokens(trials: Sequence[Trial]) -> int:
    return sum(trial.token_count for trial in trials)
