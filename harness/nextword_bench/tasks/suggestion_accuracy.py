"""Accuracy metrics of a suggester, and verification of its timed suggestions against the reference's."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from nextword_bench.config.case import Case
from nextword_bench.data.segmentation import find_target_ends, find_word_spans
from nextword_bench.measurement.measurements import Measurement, MeasurementSet, average_by_sample
from nextword_bench.measurement.statistics import DerivedMetric, Estimate, estimate_ratio_of_sums
from nextword_bench.suggestion.protocol import SUGGESTION_COUNT
from nextword_bench.tasks.evaluation_text import SuggestInput
from nextword_bench.tasks.protocol import clip_to_fraction
from nextword_bench.verification.schema import VerificationResult
lazy from nextword_bench.entry import MeasuredSuggester

type LineCounts = dict[str, float]
type SuggestOutput = list[list[tuple[str, float]]]  # words and their probabilities, for each offset

_MAX_BLOCKS = 100  # of adjacent lines; confidence intervals treat the blocks as independent
_VERIFIED_SAMPLE_COUNT = 2
_RATIO_METRICS = {  # the numerator and the denominator of each
    "top1": ("top1_hits", "words"),
    "top3": ("top3_hits", "words"),
    "keystroke_savings": ("keys_saved", "characters"),
    "oov_rate": ("tokens_unknown", "tokens_scored"),
}


def score_lines(suggester: MeasuredSuggester, lines: Sequence[str]) -> list[LineCounts]:
    """Return, for each line, the counts from which the accuracy metrics are derived."""
    counts_by_line = []
    for line, score in zip(lines, suggester.score_lines(lines), strict=True):
        ranks = [rank for rank, _ in score.hits]
        counts: LineCounts = {
            "words": len(find_target_ends(line)),
            "top1_hits": ranks.count(0),
            "top3_hits": len(ranks) - ranks.count(None),
            "characters": len(line),
            "keys_saved": count_keys_saved(line, [typed_count for _, typed_count in score.hits]),
            "nats": -score.logprob,
            "tokens_scored": score.token_count,
            "tokens_unknown": score.unknown_count,
        }
        if score.is_lossless:
            counts["bytes"] = len(line.encode(errors="replace"))
        counts_by_line.append(counts)
    return counts_by_line


def count_keys_saved(line: str, typed_counts: Sequence[int | None]) -> int:
    """Count the saved keystrokes, given the characters typed before each word was suggested, or None.

    Accepting a suggestion costs one keystroke, and enters the rest of the word and the space after it.
    """
    saved_count = 0
    for (start, end), typed_count in zip(find_word_spans(line), typed_counts, strict=True):
        if typed_count is not None:
            saved_count += end - start - typed_count - 1 + line.startswith(" ", end)
    return saved_count


def sum_into_blocks(counts_by_line: Sequence[LineCounts]) -> MeasurementSet:
    """Sum the counts of adjacent lines. The `sample` of a measurement is the index of its block."""
    line_count = len(counts_by_line)
    block_count = min(_MAX_BLOCKS, line_count)
    blocks: dict[int, Counter[str]] = {}
    for line_index, counts in enumerate(counts_by_line):
        blocks.setdefault(line_index * block_count // line_count, Counter()).update(counts)

    is_lossless = all("bytes" in counts for counts in counts_by_line)
    measurements = MeasurementSet()
    for block_index, sums in blocks.items():
        for name, value in sums.items():
            if is_lossless or name != "bytes":
                measurements.add(name, value, block_index)
    return measurements


def derive_accuracy_metrics(measurements: Sequence[Measurement]) -> Iterator[DerivedMetric]:
    """Derive accuracy, keystroke savings and perplexity from the result of `sum_into_blocks`."""

    def get_block_sums(name: str) -> list[float]:
        return list(average_by_sample(measurements, name).values())

    yield "words", Estimate(sum(get_block_sums("words")))
    for metric, (numerator, denominator) in _RATIO_METRICS.items():
        ratio = estimate_ratio_of_sums(get_block_sums(numerator), get_block_sums(denominator))
        yield metric, clip_to_fraction(ratio)

    nats = get_block_sums("nats")
    if not math.isfinite(sum(nats)):
        for metric in ("perplexity", "bits_per_byte"):
            yield metric, "it gives part of the text no probability"
        return
    yield "perplexity", estimate_ratio_of_sums(nats, get_block_sums("tokens_scored")).map(math.exp)
    if byte_counts := get_block_sums("bytes"):
        nats_per_byte = estimate_ratio_of_sums(nats, byte_counts)
        yield "bits_per_byte", nats_per_byte.map(lambda value: value / math.log(2))
    else:
        yield "bits_per_byte", "its tokens do not spell the text exactly"


def verify_suggestions(
    reference: MeasuredSuggester,
    items: Sequence[SuggestInput],
    outputs: Sequence[SuggestOutput],
    calibrate_tolerance: Callable[[str], float],
    case: Case,
) -> VerificationResult:
    """Compare the first `outputs` with the suggestions of `reference`.

    Different lists are a near-tie if their probabilities agree, rank by rank, within the rounding error.
    `calibrate_tolerance` returns the error in a logit that rounding explains on a given text.
    """
    checked_count = tie_count = 0
    errors = []
    for sample, (item, output) in enumerate(zip(items[:_VERIFIED_SAMPLE_COUNT], outputs, strict=False)):
        for offset, actual in zip(item.offsets, output, strict=True):
            text = item.line[:offset]
            expected = reference.suggest(text, SUGGESTION_COUNT)
            checked_count += 1
            actual_words = [word for word, _ in actual]
            expected_words = [word for word, _ in expected]
            if actual_words == expected_words:
                continue
            if _is_near_tie(actual, expected, calibrate_tolerance(text)):
                tie_count += 1
            elif case.has_private_text:  # the note is stored, so it must not quote the text
                errors.append(
                    f"at character {offset} of sample {sample} its suggestions are not the reference's"
                )
            else:
                errors.append(f"after {text[-30:]!r} it offers {actual_words}, not {expected_words}")

    measurements = MeasurementSet()
    measurements.add("tokens_checked", checked_count)
    measurements.add("tokens_agreed", checked_count - len(errors))
    if 1 - len(errors) / checked_count < case.min_agreement:
        return VerificationResult(None, errors[0], measurements)
    if errors:
        return VerificationResult("inexact", f"inexact: {errors[0]}", measurements)
    if tie_count:
        return VerificationResult("near-tie", f"near-ties: {tie_count}", measurements)
    return VerificationResult("same", "", measurements)


def _is_near_tie(
    actual: Sequence[tuple[str, float]], expected: Sequence[tuple[str, float]], logit_tolerance: float
) -> bool:
    relative_tolerance = -math.expm1(-logit_tolerance)
    return len(actual) == len(expected) and all(
        math.isclose(actual_probability, expected_probability, rel_tol=relative_tolerance)
        for (_, actual_probability), (_, expected_probability) in zip(actual, expected, strict=True)
    )
