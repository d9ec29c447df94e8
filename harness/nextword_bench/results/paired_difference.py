"""The paired difference between the scores of two cases on the same blocks of text.

The separate intervals of two scores mostly reflect the variance of the text, which pairing cancels.
"""

from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import pandas as pd

from nextword_bench.measurement.statistics import Estimate, bootstrap_score, estimate_ratio_of_sums
from nextword_bench.tasks.translation_metrics import create_scorers, make_score_function

MeasurementLoader = Callable[[str], pd.DataFrame]  # returns one case's raw measurements of a metric

_REFERENCE_LENGTH_INDEX = 1  # in the BLEU counts of a block


def estimate_paired_difference(
    metric: str, load_first: MeasurementLoader, load_second: MeasurementLoader
) -> Estimate | None:
    """Estimate the first case's `metric` minus the second's.

    Return None if `metric` has no per-block counts, or if the blocks of the two cases differ.
    """
    if metric == "top3":
        return _estimate_top3_difference(load_first, load_second)
    if metric == "bleu" and find_spec("sacrebleu"):
        return _estimate_bleu_difference(load_first, load_second)
    return None


def _estimate_top3_difference(
    load_first: MeasurementLoader, load_second: MeasurementLoader
) -> Estimate | None:
    word_counts = _load_block_counts(load_first, "words")[:, 0]
    if not np.array_equal(word_counts, _load_block_counts(load_second, "words")[:, 0]):
        return None
    extra_hits = _load_block_counts(load_first, "top3_hits") - _load_block_counts(load_second, "top3_hits")
    return estimate_ratio_of_sums(extra_hits[:, 0].tolist(), word_counts.tolist())


def _estimate_bleu_difference(
    load_first: MeasurementLoader, load_second: MeasurementLoader
) -> Estimate | None:
    first = _load_block_counts(load_first, "bleu_counts")
    second = _load_block_counts(load_second, "bleu_counts")
    if not np.array_equal(first[:, _REFERENCE_LENGTH_INDEX], second[:, _REFERENCE_LENGTH_INDEX]):
        return None
    compute_bleu = make_score_function(create_scorers()["bleu"])
    width = first.shape[1]
    return bootstrap_score(
        np.hstack([first, second]).tolist(),
        lambda sums: compute_bleu(sums[:width]) - compute_bleu(sums[width:]),
    )


def _load_block_counts(load_measurements: MeasurementLoader, metric: str) -> np.ndarray:
    """Return the values of `metric` as an array of shape [blocks, counts]."""
    measurements = load_measurements(metric).sort_values(["sample", "step"])
    return measurements.value.to_numpy().reshape(measurements["sample"].nunique(), -1)
