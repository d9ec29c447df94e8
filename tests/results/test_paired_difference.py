"""Paired differences on the same text, which a comparison of separate intervals would miss."""

import numpy as np
import pandas as pd
import pytest

from nextword_bench.measurement.statistics import estimate_ratio_of_sums
from nextword_bench.results.paired_difference import estimate_paired_difference
from nextword_bench.tasks.translation_metrics import count_matches


def make_loader(rows):
    table = pd.DataFrame(rows, columns=["metric", "value", "sample", "step"])
    return lambda metric: table[table.metric == metric]


def make_top3_loader(hit_counts, word_count=100):
    rows = []
    for block, hit_count in enumerate(hit_counts):
        rows += [("words", word_count, block, None), ("top3_hits", hit_count, block, None)]
    return make_loader(rows)


def make_bleu_loader(extra_match_count):
    """Return the counts of 21 translations whose first 4 to 10 words, plus `extra_match_count`, match."""
    words = [f"word{index}" for index in range(12)]
    match_counts = [4 + index % 7 + extra_match_count for index in range(21)]
    translations = [" ".join(words[:count] + ["x"] * (12 - count)) for count in match_counts]
    return make_loader(count_matches(translations, [" ".join(words)] * 21).values)


def test_consistent_top3_gain_is_detected_despite_block_variance():
    hit_counts = np.random.default_rng(0).integers(10, 60, 20)
    improved_counts = hit_counts + np.arange(20) % 3
    word_counts = [100] * 20
    unpaired_interval = estimate_ratio_of_sums(improved_counts, word_counts)
    assert unpaired_interval.low < estimate_ratio_of_sums(hit_counts, word_counts).value

    baseline = make_top3_loader(hit_counts)
    gain = estimate_paired_difference("top3", make_top3_loader(improved_counts), baseline)
    assert 0 < gain.low < gain.value == pytest.approx(0.0095)
    assert estimate_paired_difference("top3", make_top3_loader(hit_counts[::-1]), baseline).low < 0
    assert estimate_paired_difference("top3", make_top3_loader(improved_counts, 99), baseline) is None


@pytest.mark.slow
def test_consistent_bleu_gain_is_detected():
    pytest.importorskip("sacrebleu", reason="needs the translate extra")
    assert estimate_paired_difference("bleu", make_bleu_loader(1), make_bleu_loader(0)).low > 0
    assert estimate_paired_difference("bleu", make_bleu_loader(0), make_bleu_loader(1)).high < 0
