"""The comparison of a decoder's logits with the float32 model's, and the metrics that derive from it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np
lazy import torch
lazy from scipy.special import betaincinv

from nextword_bench.config.case import Case
from nextword_bench.errors import UnsupportedError
from nextword_bench.measurement.measurements import Measurement, MeasurementSet
from nextword_bench.measurement.statistics import (
    DerivedMetric,
    Estimate,
    estimate_clustered_quantile,
    estimate_mean,
)
from nextword_bench.models.protocol import Model
from nextword_bench.tasks.protocol import clip_to_fraction
from nextword_bench.tasks.quality_workload import Passage
lazy from nextword_bench.generation.rescoring import rescore_continuations
lazy from nextword_bench.measurement.prepared_call import make_request
lazy from nextword_bench.tasks.teacher_forcing import LogitsFile
lazy from nextword_bench.verification.reference_worker import ReferenceWorker
lazy from nextword_bench.verification.scores import compute_full_kl_divergence

QUALITY_METRICS = ("kl_divergence", "kl_divergence_p99", "top1_agreement", "perplexity", "perplexity_ratio")
_TAIL_PROBABILITY = 0.025  # on each side of a 95% interval
_MAX_EXPONENT = 700  # `math.exp` overflows above about 709

# An alias, because a dataclass evaluates the types of its fields, which would import torch.
type _LogitsFile = LogitsFile


@dataclass(frozen=True)
class _ReferenceLogits:
    """The float32 model's logits for the passages of one workload, as far as they are computed."""

    file: _LogitsFile
    passage_indices: set[int] = field(default_factory=set)


# In the reference worker, by workload. It has one entry, since the cases of a workload are adjacent.
_reference_logits: dict[tuple[Case, str], _ReferenceLogits] = {}


def compare_logits(
    reference: ReferenceWorker,
    case: Case,
    data_id: str,
    passage: Passage,
    positions: range,
    logits: np.ndarray,
) -> MeasurementSet:
    """Measure each of the decoder's rows of `logits`, which are at `positions` of `passage`."""
    reference_file = _get_reference_logits(reference, case, data_id, passage)
    expected, actual = torch.from_numpy(reference_file.read_rows(passage, positions)), torch.tensor(logits)
    tokens = torch.tensor(passage.forced_tokens[positions.start : positions.stop])

    def compute_losses(scores: torch.Tensor) -> torch.Tensor:
        losses = torch.nn.functional.cross_entropy(scores.double(), tokens, reduction="none")
        return losses.nan_to_num(nan=math.inf, posinf=math.inf)

    values_by_metric = {
        "token_kl": compute_full_kl_divergence(expected, actual),
        "token_top1": (expected.argmax(dim=1) == actual.argmax(dim=1)) & ~actual.isnan().any(dim=1),
        "token_loss": compute_losses(actual),
        "token_reference_loss": compute_losses(expected),
    }
    measurements = MeasurementSet()
    for metric, values in values_by_metric.items():
        for position, value in zip(positions, values.tolist(), strict=True):
            measurements.add(metric, float(value), passage.index, position)
    return measurements


def load_float32_reference(reference: ReferenceWorker, case: Case) -> Model:
    """Return the case's model in float32, or raise UnsupportedError if it does not fit in memory."""
    model = reference.load_float32(case)
    if model is None:
        raise UnsupportedError(
            f"the float32 reference of {case.model} does not fit in memory beside the {case.dtype} model; "
            "use a smaller model, or a device with more memory"
        )
    return model


def derive_quality_metrics(measurements: Sequence[Measurement]) -> Iterator[DerivedMetric]:
    """Derive `QUALITY_METRICS`. The intervals are over passages, since adjacent tokens are correlated."""
    divergences = _group_by_passage(measurements, "token_kl")
    if not divergences:
        return
    mean_divergence = estimate_mean(list(map(fmean, divergences)))
    yield "kl_divergence", _convert_to_log_interval(mean_divergence)
    if math.isfinite(mean_divergence.value):
        yield "kl_divergence_p99", estimate_clustered_quantile(divergences, 0.99)
    else:  # interpolation is undefined next to infinity
        yield "kl_divergence_p99", Estimate(float(np.quantile(divergences, 0.99, method="higher")))

    yield "top1_agreement", _estimate_agreement(_group_by_passage(measurements, "token_top1"))
    losses, reference_losses = (
        list(map(fmean, _group_by_passage(measurements, metric)))
        for metric in ("token_loss", "token_reference_loss")
    )
    yield "perplexity", estimate_mean(losses).map(_exponentiate)
    if all(map(math.isfinite, reference_losses)):
        excess_losses = [loss - expected for loss, expected in zip(losses, reference_losses, strict=True)]
        yield "perplexity_ratio", estimate_mean(excess_losses).map(_exponentiate)
    else:
        yield "perplexity_ratio", "the float32 model gives a token of the text the probability 0"


def _get_reference_logits(
    reference: ReferenceWorker, case: Case, data_id: str, passage: Passage
) -> LogitsFile:
    """Return the file with the float32 model's logits of `passage`, which are computed on first use."""
    key = case.workload_key.model_copy(update={"dtype": "float32"}), data_id
    stored = _reference_logits.get(key)
    if stored is not None and passage.index in stored.passage_indices:
        return stored.file
    model = load_float32_reference(reference, case)
    if stored is None:
        _reference_logits.clear()
        stored = _ReferenceLogits(LogitsFile(case.new_tokens, model.info.vocabulary_size))
        _reference_logits[key] = stored
    with torch.inference_mode():
        steps = rescore_continuations(model, make_request(case, model, passage), [passage.forced_tokens])
        for position, step in enumerate(steps):
            stored.file.write_row(passage, position, step.logits[0])
    stored.passage_indices.add(passage.index)
    return stored.file


def _group_by_passage(measurements: Sequence[Measurement], metric: str) -> list[list[float]]:
    values_by_passage: dict[int | None, list[float]] = {}
    for measurement in measurements:
        if measurement.metric == metric:
            values_by_passage.setdefault(measurement.sample, []).append(measurement.value)
    return list(values_by_passage.values())


def _estimate_agreement(matches_by_passage: Sequence[Sequence[float]]) -> Estimate:
    """Estimate the fraction of matching tokens, with the union of two intervals.

    Student's interval over passages allows for correlated tokens, but has no width if all passages agree
    equally. Clopper and Pearson's binomial interval gives the uncertainty of even independent tokens.
    """
    mean = clip_to_fraction(estimate_mean(list(map(fmean, matches_by_passage))))
    if mean.low is None or mean.high is None:
        return mean
    match_count = sum(map(sum, matches_by_passage))
    miss_count = sum(map(len, matches_by_passage)) - match_count
    low = float(betaincinv(match_count, miss_count + 1, _TAIL_PROBABILITY)) if match_count else 0.0
    high = float(betaincinv(match_count + 1, miss_count, 1 - _TAIL_PROBABILITY)) if miss_count else 1.0
    return Estimate(mean.value, min(mean.low, low), max(mean.high, high))


def _convert_to_log_interval(mean: Estimate) -> Estimate:
    """Make the interval of a positive, right-skewed `mean` symmetric on a log scale, by the delta method."""
    if mean.high is None or not mean.value:
        return mean
    factor = math.exp(mean.high / mean.value - 1)
    return replace(mean, low=mean.value / factor, high=mean.value * factor)


def _exponentiate(loss: float) -> float:
    return math.exp(loss) if loss < _MAX_EXPONENT else math.inf
