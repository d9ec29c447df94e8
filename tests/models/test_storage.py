"""Writing and reading model directories."""

import json
import shutil
from pathlib import Path

import pytest

import nextword_bench as nb
from nextword_bench.config.case import Case
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.data.corpus import Corpus
from nextword_bench.errors import UnsupportedError
from nextword_bench.models import storage
from nextword_bench.models.loader import load_trained_model
from nextword_bench.models.names import MANIFEST_FILE
from nextword_bench.models.ngram.config import NgramConfig
from nextword_bench.models.ngram.training import train_ngram_model
from project_paths import STORED_DIRECTORY

# Written by the first release. Never regenerate it: a new format gets a new directory.
FORMAT_1_MODEL = STORED_DIRECTORY / "ngram-1"
CORPUS = Corpus(
    ["We sail at dawn.", "We sail at noon."], ["We rest."], ["We sail\u2028on.", "日本語"], save_text=True
)


def train_and_save(output_directory):
    train_ngram_model(CORPUS.train, NgramConfig()).save_model(output_directory, CORPUS)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(FORMAT_1_MODEL, tmp_path / "model")


def test_format_1_model_gives_recorded_results():
    model, predictor = load_trained_model(str(FORMAT_1_MODEL)), nb.load(FORMAT_1_MODEL)
    assert model.read_test_passages() == ["I don't like the ferry when the sea is rough."]
    assert (model.info.train_words, model.info.revision) == (97, "3e77aedf57da")
    assert predictor.perplexity(model.read_test_passages()) == pytest.approx(19.20884)
    words, probabilities = zip(*predictor.suggest("at the ca"), strict=True)
    assert words == ("café", "captain", "calm")
    assert probabilities == pytest.approx((0.5427515, 0.04275146, 0.004666666))
    assert model.compute_training_overlap(["At noon the gulls follow the bread."]) == 1
    assert model.compute_training_overlap(model.read_test_passages()) == 0


def test_save_into_empty_directory_preserves_test_split(tmp_path):
    train_and_save(tmp_path)
    assert load_trained_model(str(tmp_path)).read_test_passages() == CORPUS.test
    assert read_json(tmp_path / MANIFEST_FILE)["format"] == 1


def test_saved_model_uses_format_1_keys(tmp_path):
    train_and_save(tmp_path)
    manifest, stored_manifest = read_json(tmp_path / MANIFEST_FILE), read_json(FORMAT_1_MODEL / MANIFEST_FILE)
    assert manifest.keys() == stored_manifest.keys()
    assert manifest["sha256"].keys() == stored_manifest["sha256"].keys()
    assert manifest["settings"].keys() >= stored_manifest["settings"].keys()
    assert read_json(tmp_path / "tokens.json").keys() == read_json(FORMAT_1_MODEL / "tokens.json").keys()


@pytest.mark.parametrize(
    ("error", "expected_error"),
    [(OSError(28, "No space left"), nb.UsageError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_interrupted_save_leaves_no_files(tmp_path, monkeypatch, error, expected_error):
    def raise_error(_):
        assert list(tmp_path.rglob("arrays.safetensors"))
        assert not (tmp_path / "model").exists()
        raise error

    monkeypatch.setattr(storage, "compute_fingerprints", raise_error)
    with pytest.raises(expected_error):
        train_and_save(tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def test_non_empty_directory_is_not_overwritten(model_directory):
    with pytest.raises(nb.UsageError, match="already exists"):
        train_and_save(model_directory)
    assert load_trained_model(str(model_directory)).info.train_words == 97


def test_directory_with_only_hidden_file_is_rejected(tmp_path):
    (tmp_path / ".hidden").touch()
    with pytest.raises(nb.UsageError, match="already exists"):
        storage.check_model_destination(tmp_path)


@pytest.mark.parametrize("file_name", [MANIFEST_FILE, "arrays.safetensors", "tokens.json"])
@pytest.mark.parametrize("corrupt_file", [Path.unlink, truncate_file])
def test_missing_or_truncated_file_is_named_in_error(model_directory, file_name, corrupt_file):
    corrupt_file(model_directory / file_name)
    with pytest.raises(nb.UsageError, match=f"{file_name} is missing, truncated"):
        nb.load(model_directory)


@pytest.mark.parametrize("file_name", ["test.txt.gz", "seen.npy"])
def test_truncated_corpus_file_fails_on_first_use(model_directory, file_name):
    truncate_file(model_directory / file_name)
    model = load_trained_model(str(model_directory))
    with pytest.raises(nb.UsageError, match=f"{file_name} is missing, truncated"):
        model.compute_training_overlap(model.read_test_passages())


def test_model_loads_by_home_relative_name(model_directory, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(model_directory.parent))
    (case,) = expand_suite(read_suite(None, {"model": model_directory}), ["cpu"], 1)
    assert (case.model[0], case.reference_decoder) == ("~", "naive")
    assert nb.load(case.model).suggest("at the ca")[0].word == "café"


def test_stored_case_keeps_reference_decoder_without_model_directory(model_directory):
    (case,) = expand_suite(read_suite(None, {"model": model_directory}), ["cpu"], 1)
    shutil.rmtree(model_directory)
    assert Case.model_validate_json(case.model_dump_json()).reference_decoder == "naive"


@pytest.mark.parametrize("change", [{"format": 2}, {"kind": "mamba"}])
def test_model_from_later_release_requests_upgrade(model_directory, change):
    manifest_path = model_directory / MANIFEST_FILE
    manifest_path.write_text(json.dumps(read_json(manifest_path) | change))
    with pytest.raises(nb.UsageError, match="upgrade nextword-bench"):
        nb.load(model_directory)


@pytest.mark.parametrize("settings", [{"device": "cuda"}, {"dtype": "bfloat16"}])
def test_ngram_rejects_other_devices_and_dtypes(settings):
    with pytest.raises(UnsupportedError, match="n-gram"):
        load_trained_model(str(FORMAT_1_MODEL), **settings)
