"""Checks beam search, whose results can be compared only as complete sequences."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
lazy from scipy.stats import ks_2samp

from nextword_bench.generation.beam_search import compute_beam_scores
from nextword_bench.generation.request import GenerationRequest, ignore_step
from nextword_bench.generation.rescoring import compute_sequence_logprobs
from nextword_bench.generation.sampling import apply_history_rules
from nextword_bench.generation.token_loop import decode
from nextword_bench.models.protocol import Model
from nextword_bench.verification import margins
from nextword_bench.verification.calibration import Reference, Tolerance
from nextword_bench.verification.distribution_test import FALSE_ALARM_RATE
from nextword_bench.verification.outcome import Difference, Outcome, classify_differences
from nextword_bench.verification.tokens import find_divergence
from nextword_bench.verification.trial import Rows, Trial

# With twice as many reference searches, a deterministic result fails the two-sample test.
SAMPLED_SEARCH_COUNT = 48
_SEARCHES_PER_BATCH = 8


def check_beams(
    reference: Reference, trials: Sequence[Trial], tolerance: Tolerance, follows_seed: bool
) -> Outcome:
    """Compare each trial's results with `trial.reference`."""
    # A search with other random numbers may give any result. So may one in 16 bits, where almost every
    # search has a near-tie. Only the individual tokens of such results can be checked.
    compares_results = reference.is_float32 and (follows_seed or not trials[0].request.strategy.do_sample)
    differences = [
        difference
        for trial in trials
        if trial.rows != trial.reference
        for difference in _find_differences(reference, trial, tolerance.logit, compares_results)
    ]
    outcome = classify_differences(sum(trial.token_count for trial in trials), differences, tolerance.logit)
    outcome.is_conclusive = compares_results or not differences
    return outcome


def check_sampled_beams(model: Model, trials: Sequence[Trial]) -> Outcome:
    """Compare the best results' log-probabilities with the reference's, for trials of one prompt."""
    return_count = trials[0].request.strategy.num_return_sequences
    request = trials[0].request.select_rows(trials[0].request.tokens.new_zeros(1))
    actual = [row for trial in trials for row in trial.rows[::return_count]]
    torch.manual_seed(trials[-1].item.seed + 1)
    batch = request.repeat_rows(_SEARCHES_PER_BATCH)
    expected = [
        row
        for _ in range(2 * SAMPLED_SEARCH_COUNT // _SEARCHES_PER_BATCH)
        for row in search_beams(model, batch)[::return_count]
    ]
    # Each distinct row is scored once, so that equal results tie exactly.
    scores = {
        row: compute_sequence_logprobs(model, request, [row])[0] for row in set(map(tuple, actual + expected))
    }
    test = ks_2samp([scores[tuple(row)] for row in actual], [scores[tuple(row)] for row in expected])
    outcome = Outcome(sum(map(len, actual)), is_statistical=True, is_conclusive=False)
    if test.pvalue < FALSE_ALARM_RATE:
        outcome.distribution_distance = float(test.statistic)
        outcome.failure = (
            "the log-probabilities of its sampled beams do not fit the reference's "
            f"(distance {test.statistic:.2f} over {len(actual)} searches)"
        )
    return outcome


def search_beams(model: Model, request: GenerationRequest) -> Rows:
    return request.extract_continuations(decode(model, request, ignore_step))


def _find_differences(
    reference: Reference, trial: Trial, tolerance: float, compares_results: bool
) -> Iterator[Difference]:
    assert trial.reference is not None
    model, request = reference.precise_model, trial.request
    candidate_gaps = _compute_candidate_gaps(reference, trial, tolerance)
    score_gaps = (
        margins.compute_beam_margins(model, request, trial.rows, trial.reference)
        if compares_results
        else None
    )
    for row, (actual, expected) in enumerate(zip(trial.rows, trial.reference, strict=True)):
        if actual == expected:
            continue
        margin = score_gaps[row] if score_gaps else 0
        if margin > tolerance and not request.strategy.do_sample:
            pruning_gap = _compute_pruning_gap(model, request.select_rows(request.tokens.new_tensor([row])))
            margin = pruning_gap if pruning_gap <= tolerance else margin
        margin = margin if candidate_gaps[row] <= tolerance else max(margin, candidate_gaps[row])
        position = find_divergence(actual, expected)
        yield Difference(trial, row, position, margin, len(actual) - position, expected[position])


def _compute_candidate_gaps(reference: Reference, trial: Trial, tolerance: float) -> list[float]:
    """Return, per row, the largest margin by which a token is below the candidates of its own beam."""
    request, strategy = trial.request, trial.request.strategy
    candidates_per_beam = max(2, 1 + len(request.end_tokens))
    gaps = []
    for step in reference.rescore_trial(trial):
        scores = apply_history_rules(step.logits.log_softmax(dim=-1), step.history, request)
        candidate_count = candidates_per_beam * (1 if strategy.do_sample else strategy.num_beams)
        cutoff = scores.topk(min(candidate_count, scores.shape[1])).values[:, -1]
        gap = cutoff - step.gather_token_scores(scores)
        if strategy.do_sample:  # the filters keep at least `candidate_count` tokens
            gap = gap.minimum(margins.compute_filter_margins(scores, step.tokens, strategy, tolerance))
        gaps.append(gap.masked_fill(~step.is_active, 0))
    return torch.stack(gaps).amax(dim=0).tolist()


def _compute_pruning_gap(model: Model, request: GenerationRequest) -> float:
    """Return the smallest score difference between a kept and a pruned beam in one prompt's search.

    If rounding can swap the two, a correct search may end with a very different result.
    """
    beam_count, gaps = request.strategy.num_beams, [math.inf]
    totals: dict[tuple[int, ...], Tensor] = {}  # of each extension of the previous step's beams

    def record_gap(history: Tensor, logits: Tensor) -> Tensor:
        nonlocal totals
        scores = compute_beam_scores(logits, history, request.repeat_rows(len(history)))
        beams = map(tuple, history[:, request.prompt_width :].tolist())
        totals = {
            beam: row + (totals[beam[:-1]][beam[-1]] if beam else 0)
            for beam, row in zip(beams, scores, strict=True)
        }
        if history.shape[1] - request.prompt_width < request.new_tokens - 1:  # the last step prunes nothing
            candidates = torch.stack(list(totals.values()))
            continuing = candidates.index_fill(1, history.new_tensor(request.end_tokens), -math.inf)
            for pool in (candidates, continuing):
                best = pool.flatten().topk(min(beam_count + 1, pool.numel())).values
                gaps.append(float(best[-2] - best[-1]))
        return logits

    search_beams(model, replace(request, logits_processor=record_gap))
    return min(gaps)
