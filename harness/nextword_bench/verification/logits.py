"""Checks the scores that a decoder passed to `logits_processor` against the reference's logits."""

from collections.abc import Iterator, Mapping

import torch

from nextword_bench.generation.sampling import apply_history_rules
from nextword_bench.verification.calibration import Reference, Tolerance, compute_typical_divergence
from nextword_bench.verification.outcome import Difference, Outcome, classify_differences
from nextword_bench.verification.probes import ScoreSummary
from nextword_bench.verification.scores import compute_kl_divergence
from nextword_bench.verification.trial import Trial


def check_logits(
    reference: Reference, summaries: Mapping[Trial, list[list[ScoreSummary]]], tolerance: Tolerance
) -> Outcome:
    divergences = [
        divergence
        for trial, trial_summaries in summaries.items()
        for divergence in _compute_divergences(reference, trial, trial_summaries)
    ]
    if not divergences:
        return Outcome(0)
    limit = tolerance.kl_divergence
    typical = compute_typical_divergence([divergence.margin for divergence in divergences])
    if typical > tolerance.typical_kl_divergence:
        limit = tolerance.typical_kl_divergence
    errors = classify_differences(len(divergences), divergences, limit).errors
    if not errors:
        return Outcome(len(divergences))
    failure = (
        f"its logits differ from the reference's for {len(errors)} of {len(divergences)} tokens "
        f"(KL divergence up to {max(error.margin for error in errors):.2g}; rounding explains {limit:.2g})"
    )
    return Outcome(len(divergences), errors, failure=failure)


def _compute_divergences(
    reference: Reference, trial: Trial, summaries: list[list[ScoreSummary]]
) -> Iterator[Difference]:
    request = trial.request
    for position, step in enumerate(reference.rescore_trial(trial)):
        if position == 0 and request.source and request.source.first_token is not None:
            continue  # a decoder may force this token before the processor or after it
        step_summaries = [row[min(position, len(row) - 1)] for row in summaries]
        token_ids = step.tokens.new_tensor([summary.token_ids for summary in step_summaries])
        scores = torch.tensor([summary.scores for summary in step_summaries])
        divergences = compute_kl_divergence(step.logits, token_ids, scores)
        # `generate` applies its penalties before the processor; in beam search, to log-probabilities.
        logits = step.logits.log_softmax(dim=-1) if request.strategy.num_beams > 1 else step.logits
        penalized = apply_history_rules(logits, step.history, request)
        if penalized is not logits:
            divergences = divergences.minimum(compute_kl_divergence(penalized, token_ids, scores))
        for row in step.is_active.nonzero()[:, 0].tolist():
            yield Difference(trial, row, position, float(divergences[row]))
