"""BLEU and chrF, computed by sacrebleu in two steps: translations to counts, and counts to scores."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import regex
lazy import sacrebleu

from nextword_bench.errors import UsageError, format_install_hint
from nextword_bench.measurement.measurements import Measurement, MeasurementSet
from nextword_bench.measurement.statistics import Estimate, bootstrap_score

_MAX_BLOCKS = 200  # the counts of a longer file are summed into this many blocks, to keep samples.csv small
_UNSEGMENTED_LETTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")


def create_scorers(by_character: bool = False) -> dict[str, Any]:
    """Return sacrebleu's scorers by metric. With `by_character`, BLEU treats each character as a word."""
    try:
        return {"bleu": sacrebleu.BLEU(tokenize="char" if by_character else None), "chrf": sacrebleu.CHRF()}
    except ImportError:
        raise UsageError(f"the translate task needs sacrebleu; {format_install_hint('sacrebleu')}") from None


def is_unsegmented_script(references: Sequence[str]) -> bool:
    """Return whether most letters are of a script without spaces, which BLEU's tokenizer cannot split."""
    text = "".join(references)
    return 2 * len(_UNSEGMENTED_LETTER.findall(text)) > sum(map(str.isalpha, text))


def count_matches(translations: Sequence[str], references: Sequence[str]) -> MeasurementSet:
    """Count the matches and lengths behind each score. `sample` indexes the block, and `step` the count."""
    measurements = MeasurementSet()
    measurements.add("pairs", len(references))
    for metric, scorer in create_scorers(is_unsegmented_script(references)).items():
        # sacrebleu has no public function for these counts, which its own bootstrap uses in the same way.
        counts = np.array(scorer._extract_corpus_statistics(translations, [references]))
        for block_index, block in enumerate(np.array_split(counts, min(_MAX_BLOCKS, len(counts)))):
            for count_index, value in enumerate(block.sum(axis=0).tolist()):
                measurements.add(f"{metric}_counts", value, block_index, count_index)
    return measurements


def derive_translation_metrics(measurements: Sequence[Measurement]) -> Iterator[tuple[str, Estimate]]:
    """Derive each score and its bootstrap interval from the result of `count_matches`."""
    for metric, scorer in create_scorers().items():
        counts_by_block: dict[int | None, list[float]] = {}
        for measurement in measurements:
            if measurement.metric == f"{metric}_counts":
                counts_by_block.setdefault(measurement.sample, []).append(measurement.value)
        if counts_by_block:
            yield metric, bootstrap_score(list(counts_by_block.values()), make_score_function(scorer))


def make_score_function(scorer: Any) -> Callable[[list[float]], float]:
    """Return the function that maps summed counts to the score of `scorer`."""
    return lambda counts: float(scorer._compute_score_from_stats(counts).score)
