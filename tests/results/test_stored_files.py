"""Files that earlier releases stored still open. Never regenerate them: a new format gets new directories."""

import json
import shutil

import pytest

import nextword_bench as nb
from nextword_bench.cli.main import main
from nextword_bench.results.reader import read_json, read_run
from nextword_bench.results.verdicts import Comparison
from nextword_bench.results.writer import RunWriter
from project_paths import STORED_DIRECTORY


@pytest.fixture
def copy_stored(tmp_path):
    """Return a function that copies a stored directory, given its name, and returns the copy."""
    return lambda name: shutil.copytree(STORED_DIRECTORY / name, tmp_path / name)


@pytest.mark.parametrize(
    ("name", "tasks"), [("run-1", {"generate", "suggest"}), ("translate-1", {"translate"})]
)
def test_stored_samples_reproduce_stored_results(copy_stored, name, tasks):
    directory = copy_stored(name)
    stored = nb.read(directory)
    with RunWriter(directory, read_run(directory)):  # derives results.csv again
        derived = nb.read(directory)
    assert set(stored.task) == tasks
    joined = stored.merge(derived, "left", on=["case", "metric"]).dropna(subset="value_x")
    assert joined.value_y.tolist() == pytest.approx(joined.value_x.tolist())


@pytest.mark.slow
def test_stored_run_is_compared_and_charted(copy_stored):
    directory = copy_stored("run-1")
    assert main(["compare", str(directory), str(directory), "--join", str(directory)]) == 0
    assert {"speedup.png", "suggest-accuracy.png"} <= {path.name for path in directory.iterdir()}


def test_stored_report_distinguishes_runs():
    table = nb.read(STORED_DIRECTORY / "report-1").set_index(["task", "decoder", "metric"]).sort_index()
    assert table.started.nunique() == 2
    assert table.value["translate", "cached", "chrf"] == pytest.approx(2.420981)


def test_stored_verdicts_are_rendered(tmp_path):
    comparison = read_json(Comparison, STORED_DIRECTORY / "verdicts-1" / "verdicts.json")
    verdict = comparison.verdicts[0]
    assert (verdict.metric, verdict.verdict, comparison.passed) == ("latency_ms", "regressed", False)
    assert (verdict.low, verdict.ratio, verdict.high) == pytest.approx((2.983280, 3.205447, 3.444159))
    assert main(["report", str(STORED_DIRECTORY / "verdicts-1"), "--out", str(tmp_path), "--strict"]) == 1
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert "+220.5%" in page
    assert "recheck (mine.py)" in page


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "perplexity"),
    [
        ("whitespace", (4 / 10 * 1 / 4) ** (-1 / 6)),  # unsmoothed: 4 of the 6 tokens have probability 1
        ("chars", 2.422380),
        ("subwords", 3.256417),
        ("words.arpa", 2.054613),
    ],
)
def test_stored_ngram_perplexity_is_unchanged(name, perplexity):
    model = nb.load(STORED_DIRECTORY / "ngram-1-tokenizers" / name)
    assert model.perplexity(["Thank you for your help."]) == pytest.approx(perplexity)


@pytest.mark.slow
def test_stored_arpa_file_preserves_capitalization():
    model = nb.load(STORED_DIRECTORY / "ngram-1-tokenizers" / "words.arpa")
    assert model.suggest("We met in p", 1)[0].word == "Paris"


@pytest.mark.slow
def test_training_resumes_from_stored_checkpoint(copy_stored, tmp_path):
    checkpoint = copy_stored("checkpoint-1") / "two-epochs.checkpoint"
    corpus = STORED_DIRECTORY / "lstm-1" / "text.txt"
    path_arguments = map(str, [corpus, "--checkpoint", checkpoint, "--out", tmp_path / "model"])
    flags = "--holdout 0.4 --width 4 --layers 1 --epochs 3 --resume"
    assert main(["train", "lstm", *path_arguments, *flags.split()]) == 0
    manifest = json.loads((tmp_path / "model" / "nextword-model.json").read_bytes())
    first, second, third = manifest["settings"]["validation_perplexity_by_epoch"]
    assert (first, second) == (28.787, 28.722)
    assert second - 0.2 < third < second
    assert manifest["train_s"] > 60  # the time that the checkpoint records for the first two epochs
