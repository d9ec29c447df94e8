"""Checks the tokens of greedy decoding and sampling against the reference's logits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from nextword_bench.generation.sampling import (
    apply_history_rules,
    apply_sampling_filters,
    draw_noise,
    select_tokens,
)
from nextword_bench.verification import margins
from nextword_bench.verification.calibration import MIN_LOGIT_TOLERANCE, Reference, Tolerance
from nextword_bench.verification.distribution_test import DistributionTest
from nextword_bench.verification.outcome import Difference, Outcome, classify_differences
from nextword_bench.verification.trial import Trial


def check_tokens(reference: Reference, trials: Sequence[Trial], tolerance: Tolerance) -> Outcome:
    """Check that the reference chooses each token after the same prefix, with the same seed."""
    differences = [
        difference
        for trial in trials
        if trial.rows != trial.reference
        for difference in _sort_by_row(_find_differences(reference, trial, tolerance.logit))
    ]
    return classify_differences(sum(trial.token_count for trial in trials), differences, tolerance.logit)


def matches_seed(reference: Reference, trials: Sequence[Trial]) -> bool:
    """Return whether a sampler gives the reference's tokens for the same seed.

    A calibrated tolerance could mistake other random numbers for rounding, so the minimum one applies.
    """
    return all(
        difference.margin <= MIN_LOGIT_TOLERANCE
        for trial in trials
        if trial.rows != trial.reference
        for difference in _find_differences(reference, trial, MIN_LOGIT_TOLERANCE)
    )


def check_mean_gap(outcome: Outcome, tolerance: Tolerance) -> Outcome:
    """Fail a greedy outcome whose near-ties are together much larger than the reference's own.

    `tolerance` must be calibrated on all of the outcome's trials.
    """
    total_gap = sum(difference.margin for difference in outcome.near_ties)
    if outcome.errors or total_gap <= tolerance.mean_gap * outcome.token_count + 2 * tolerance.logit:
        return outcome
    failure = (
        f"its tokens are on average {total_gap / outcome.token_count:.2g} logits below the best one, "
        f"and rounding explains {tolerance.mean_gap:.2g}"
    )
    return replace(outcome, errors=outcome.near_ties, near_ties=[], failure=failure)


def check_distribution(reference: Reference, trials: Sequence[Trial], tolerance: Tolerance) -> Outcome:
    """Check a sampler with its own random numbers: which tokens it draws, and how often."""
    distribution_test = DistributionTest(trials[0].item.seed, reference.is_float32, tolerance.total_variation)
    differences = [
        difference
        for trial in trials
        for difference in _sort_by_row(
            _find_filtered_tokens(reference, trial, tolerance.logit, distribution_test)
        )
    ]
    outcome = classify_differences(sum(trial.token_count for trial in trials), differences, tolerance.logit)
    outcome.is_statistical = True
    outcome.distribution_distance, outcome.failure = distribution_test.compute_result()
    outcome.detectable_temperature_error = distribution_test.get_detectable_temperature_error()
    return outcome


def find_divergence(actual: Sequence[int], expected: Sequence[int]) -> int:
    """Return the index of the first token that differs."""
    pairs = enumerate(zip(actual, expected, strict=False))
    return next((index for index, (left, right) in pairs if left != right), len(actual))


def _find_differences(reference: Reference, trial: Trial, tolerance: float) -> Iterator[Difference]:
    request, strategy = trial.request, trial.request.strategy
    reference_rows = trial.reference or []
    divergences = list(map(find_divergence, trial.rows, reference_rows, strict=False))
    torch.manual_seed(trial.item.seed)
    for position, step in enumerate(reference.rescore_trial(trial)):
        scores = apply_history_rules(step.logits, step.history, request)
        noise = draw_noise(scores, strategy)
        expected = select_tokens(apply_sampling_filters(scores, strategy), noise)
        for row, divergence in enumerate(divergences):
            # Up to and including the divergence, the reference decoder's own token takes precedence.
            if position <= divergence and position < len(reference_rows[row]):
                expected[row] = reference_rows[row][position]
        differs = (expected != step.tokens) & step.is_active
        if not differs.any():
            continue
        actual_gaps, expected_gaps = (
            margins.compute_greedy_margins(scores, tokens)
            if noise is None
            else margins.compute_sampling_margins(scores, tokens, noise, strategy, tolerance)
            for tokens in (step.tokens, expected)
        )
        for row in differs.nonzero()[:, 0].tolist():
            margin = float(actual_gaps[row].maximum(expected_gaps[row]))
            yield Difference(trial, row, position, margin, expected_token=int(expected[row]))


def _find_filtered_tokens(
    reference: Reference, trial: Trial, tolerance: float, distribution_test: DistributionTest
) -> Iterator[Difference]:
    """Yield the tokens that the filters exclude, and add every token to `distribution_test`."""
    request, strategy = trial.request, trial.request.strategy
    for position, step in enumerate(reference.rescore_trial(trial)):
        scores = apply_history_rules(step.logits, step.history, request)
        gaps = margins.compute_filter_margins(scores, step.tokens, strategy, tolerance)
        is_active = step.is_active
        distribution_test.add_step(
            apply_sampling_filters(scores, strategy)[is_active],
            step.tokens[is_active],
            step.history[is_active],
            request.prompt_width,
        )
        for row in ((gaps != 0) & is_active).nonzero()[:, 0].tolist():
            yield Difference(trial, row, position, float(gaps[row]))


def _sort_by_row(differences: Iterator[Difference]) -> list[Difference]:
    return sorted(differences, key=lambda difference: (difference.row, difference.position))
