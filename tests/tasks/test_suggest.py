"""End-to-end tests of the `suggest` task, with one model of each family."""

import numpy as np
import pytest

import nextword_bench as nb
from nextword_bench.cli.main import main
from nextword_bench.data.default_corpus import read_split
from nextword_bench.data.segmentation import find_word_spans
from nextword_bench.models.loader import load_trained_model
from nextword_bench.tasks.evaluation_text import EvaluationText, sample_passages

pytestmark = pytest.mark.slow

SETTINGS = {"task": "suggest", "device": "cpu", "threads": 1, "samples": 6}
WORD_COUNT = 60


@pytest.fixture(scope="module")
def model_root(tmp_path_factory):
    """A directory with a text file, and an n-gram model and an LSTM that were trained on it."""
    root = tmp_path_factory.mktemp("suggest")
    (root / "text.txt").write_text("\n".join(read_split("test")[:300]))
    for family, flags in {"ngram": [], "lstm": ["--epochs", "1", "--width", "16"]}.items():
        assert main(["train", family, str(root / "text.txt"), "--out", str(root / family), *flags]) == 0
    return root


@pytest.fixture(scope="module")
def table(model_root, get_tiny_model):
    models = [model_root / "ngram", model_root / "lstm", get_tiny_model()]
    return nb.run(model=models, words=WORD_COUNT, out=model_root / "run", **SETTINGS)


@pytest.fixture
def ngram_metrics(table):
    return table[table.model.str.endswith("ngram")].set_index("metric").value


def test_all_families_are_scored_on_same_held_out_words(table):
    assert set(table.status) == {"ok"}
    assert table.data.nunique() == 1
    assert table.data[0].startswith("ngram-test#")
    metrics = table.pivot(index="model", columns="metric", values="value")
    assert metrics.words.tolist() == [WORD_COUNT] * 3
    expected_names = ["top1", "top3", "keystroke_savings", "perplexity", "oov_rate", "model_memory_mb"]
    assert metrics[[*expected_names, "latency_ms", "latency_p95_ms"]].notna().all(axis=None)
    assert metrics.bits_per_byte.notna().sum() == 1  # only the transformer's tokenizer is lossless


def normalize_word(word):
    return word.lower().replace("’", "'")


def test_metrics_match_word_by_word_prediction(model_root, ngram_metrics):
    model = nb.load(model_root / "ngram")
    passages = load_trained_model(str(model_root / "ngram")).read_test_passages()
    lines = sample_passages(EvaluationText("", passages), WORD_COUNT, 0).passages
    hits = []
    for line in lines:
        for start, end in find_word_spans(line):
            suggested_words = [normalize_word(suggestion.word) for suggestion in model.suggest(line[:start])]
            hits.append(normalize_word(line[start:end]) in suggested_words)
    assert 0 < ngram_metrics["top3"] == pytest.approx(np.mean(hits))
    assert ngram_metrics["perplexity"] == pytest.approx(model.perplexity(lines))


def test_model_memory_excludes_numba(ngram_metrics):
    assert ngram_metrics["model_memory_mb"] < 15


def test_training_text_is_rejected(model_root):
    output_directory = model_root / "rejected"
    with pytest.raises(nb.UsageError, match=r"trained on \d+% of text.txt"):
        nb.run(model=model_root / "ngram", text=model_root / "text.txt", out=output_directory, **SETTINGS)
    assert not output_directory.exists()
