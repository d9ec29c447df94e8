"""Quality metrics of a decoding strategy: the log-probability and the repetition of its output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, groupby, islice

import torch

from nextword_bench.generation.rescoring import compute_sequence_logprobs
from nextword_bench.measurement.measurements import MeasurementSet
from nextword_bench.models.protocol import Model
from nextword_bench.verification.trial import Trial

_MAX_BATCH_TOKENS = 512


@torch.inference_mode()
def measure_quality(model: Model, trials: Sequence[Trial], logprob_cache: dict[str, float]) -> MeasurementSet:
    """Measure each trial. `logprob_cache` lets decoders with equal outputs share one forward pass."""
    uncached_trials = [trial for trial in trials if _get_cache_key(trial) not in logprob_cache]
    for batch in _batch_trials(uncached_trials):
        request = replace(
            batch[0].request,
            tokens=torch.cat([trial.request.tokens for trial in batch]),
            mask=torch.cat([trial.request.mask for trial in batch]),
        )
        rows = [row for trial in batch for row in trial.rows]
        row_logprobs = iter(compute_sequence_logprobs(model, request, rows))
        for trial in batch:
            total_logprob = sum(islice(row_logprobs, len(trial.rows)))
            logprob_cache[_get_cache_key(trial)] = total_logprob / trial.token_count

    measurements = MeasurementSet(missing={"repetition": "needs at least 4 new tokens"})
    for trial in trials:
        measurements.add("logprob", logprob_cache[_get_cache_key(trial)], trial.sample)
        repeated_fraction = compute_repeated_fraction(trial.rows)
        if repeated_fraction is not None:
            measurements.add("repetition", repeated_fraction, trial.sample)
            measurements.missing.clear()
    return measurements


def compute_repeated_fraction(rows: Sequence[Sequence[int]]) -> float | None:
    """Return the fraction of 4-grams that occur earlier in their row, or None if there are no 4-grams."""
    ngrams_by_row = [[tuple(row[start : start + 4]) for start in range(len(row) - 3)] for row in rows]
    total_count = sum(map(len, ngrams_by_row))
    distinct_count = sum(len(set(ngrams)) for ngrams in ngrams_by_row)
    return 1 - distinct_count / total_count if total_count else None


def _batch_trials(trials: Sequence[Trial]) -> Iterator[tuple[Trial, ...]]:
    """Batch trials of equal prompt width, since a forward pass over a few dozen tokens is memory-bound."""
    for prompt_width, group in groupby(sorted(trials, key=_get_prompt_width), _get_prompt_width):
        token_count = len(trials[0].rows) * (prompt_width + trials[0].request.new_tokens)
        yield from batched(group, max(1, _MAX_BATCH_TOKENS // token_count), strict=False)


def _get_cache_key(trial: Trial) -> str:
    return repr((trial.item.prompts, trial.rows))


def _get_prompt_width(trial: Trial) -> int:
    return trial.request.prompt_width
