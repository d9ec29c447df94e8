"""Tests of BLEU and chrF against sacrebleu's own results."""

import random
import runpy
import sys

import pytest

from nextword_bench import UsageError
from nextword_bench.tasks import translation_metrics
from nextword_bench.tasks.translation_metrics import count_matches, derive_translation_metrics
from tiny_translators import WORDS

sacrebleu = pytest.importorskip("sacrebleu", reason="needs the translate extra")


def compute_bleu(texts, references):
    return dict(derive_translation_metrics(count_matches(texts, references).values))["bleu"]


@pytest.mark.slow
def test_blocks_preserve_score_and_interval(monkeypatch):
    monkeypatch.setenv("SACREBLEU_SEED", "1")
    generator = random.Random(0)
    references = [" ".join(generator.choices(WORDS, k=generator.randint(3, 12))) for _ in range(450)]
    texts = [" ".join(word for word in text.split() if generator.random() < 0.8) for text in references]
    expected = sacrebleu.BLEU().corpus_score(texts, [references], n_bootstrap=1000)
    actual = compute_bleu(texts, references)
    assert actual.value == pytest.approx(expected.score)
    assert (actual.high - actual.low) / 2 == pytest.approx(expected._ci, rel=0.2)
    assert compute_bleu(texts, references) == actual


def test_bleu_counts_characters_in_unsegmented_script():
    texts, references = ["我今天很高兴见到他"], ["我今天很高兴见到你"]
    expected = sacrebleu.corpus_bleu(texts, [references], tokenize="char")
    assert compute_bleu(texts, references).value == pytest.approx(expected.score)


def test_missing_sacrebleu_error_has_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    namespace = runpy.run_path(translation_metrics.__file__)  # a copy whose lazy import is still unresolved
    with pytest.raises(UsageError, match="run: pip install sacrebleu"):
        namespace["create_scorers"]()
