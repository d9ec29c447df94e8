"""Tests the acceptance rule of a speculative decoder that passes its draft scores to `logits_processor`.

The processor answers the first call for a sequence, the draft's, with a single token. It answers the second,
the target's, with that token and one more at equal probability. A correct rule yields the drafted token half
of the time. Resampling from the target after a rejection, not from the residual, yields it 75% of the time.
Under greedy decoding the drafted token has a slightly lower score, and must be rejected.
"""

import math
from collections.abc import Mapping, Sequence

lazy from scipy.stats import binomtest

from nextword_bench.config.strategy import Strategy
from nextword_bench.verification.distribution_test import FALSE_ALARM_RATE
from nextword_bench.verification.outcome import Difference, Outcome
from nextword_bench.verification.scores import choose_token_pair, hash_sequence
from nextword_bench.verification.trial import Trial

ACCEPTANCE_DRAWS = 384  # with two thirds of them drafted, 75% is 8 standard deviations from 50%


def can_test_acceptance(strategy: Strategy) -> bool:
    """Return whether `strategy` keeps both of two tied tokens, and gives each sequence to one row only."""
    keeps_pair = strategy.top_k != 1 and strategy.top_p > 0.55 and not strategy.no_repeat_ngram_size
    return keeps_pair and strategy.rows_per_prompt == 1


def check_acceptance(call_counts: Mapping[Trial, list[list[int]]], token_ids: Sequence[int]) -> Outcome:
    """Check the tokens that a speculative decoder chose from the scores of the acceptance test.

    `call_counts` has, by row and new token, the number of processor calls for the preceding sequence.
    """
    is_sampled = next(iter(call_counts)).request.strategy.do_sample
    outcome, is_drafted = Outcome(0, is_statistical=is_sampled), []
    for trial, counts in call_counts.items():
        outcome.token_count += trial.token_count
        for row, (prompt, tokens) in enumerate(zip(trial.request.tokens.tolist(), trial.rows, strict=True)):
            for position, token in enumerate(tokens):
                sequence_hash = hash_sequence(prompt + tokens[:position], trial.request.pad_token)
                pair = choose_token_pair(token_ids, sequence_hash)
                has_two_tokens = counts[row][position] % 2 == 0
                if has_two_tokens and is_sampled and token in pair:
                    is_drafted.append(token == pair[0])
                elif token != pair[has_two_tokens]:
                    outcome.errors.append(Difference(trial, row, position, math.inf))
                    outcome.failure = "it outputs a token that the target's scores exclude"
    if is_drafted and binomtest(sum(is_drafted), len(is_drafted)).pvalue < FALSE_ALARM_RATE:
        outcome.distribution_distance = abs(sum(is_drafted) / len(is_drafted) - 0.5)
        outcome.failure = (
            f"its acceptance rule is biased: a drafted token of probability 50% was output "
            f"{sum(is_drafted)} times out of {len(is_drafted)}"
        )
    return outcome
