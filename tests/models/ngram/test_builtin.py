"""The built-in n-gram models and their cache."""

import inspect
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nextword_bench as nb
from nextword_bench.data import default_corpus
from nextword_bench.data.corpus import Corpus
from nextword_bench.data.fingerprints import compute_fingerprints
from nextword_bench.data.segmentation import normalize_word
from nextword_bench.models.loader import load_trained_model
from nextword_bench.models.names import BUILT_IN_MODELS
from nextword_bench.models.ngram import builtin
from nextword_bench.models.ngram.counting import count_ngrams
from nextword_bench.models.ngram.pruning import prune_by_count
from nextword_bench.models.ngram.smoothing import interpolate_orders
from nextword_bench.models.ngram.training import train_ngram_model
from nextword_bench.models.ngram.trie import build_trie
from nextword_bench.models.storage import save_model
from nextword_bench.models.tokenization import build_tokenizer
from nextword_bench.models.vocabulary import build_vocabulary
from nextword_bench.suggestion.factory import make_suggester
from nextword_bench.system import cache

SPLITS = {"train": ["We sail at dawn.", "We sail at noon."], "test": ["We sail on."]}


@pytest.fixture
def trained_configs(tmp_path, monkeypatch):
    """Use an empty cache and a tiny default corpus. Return a list of the configurations that get trained."""
    configs = []

    def record_and_train(passages, config):
        configs.append(config)
        return train_ngram_model(passages, config)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(builtin, "train_ngram_model", record_and_train)
    monkeypatch.setattr(default_corpus, "read_split", SPLITS.get)
    return configs


def test_built_in_model_is_trained_only_on_first_use(trained_configs):
    names = [name for name in BUILT_IN_MODELS if name != "lstm"]
    assert [load_trained_model(name).trie.order for name in names * 2] == [2, 3, 4, 5, 3] * 2
    assert len(trained_configs) == len(names)


def test_concurrent_first_uses_share_one_build(trained_configs, monkeypatch):
    barrier, lock_class = threading.Barrier(4, timeout=30), cache.FileLock

    def lock_after_all_cache_misses(path):
        barrier.wait()
        return lock_class(path)

    monkeypatch.setattr(cache, "FileLock", lock_after_all_cache_misses)
    with ThreadPoolExecutor(4) as executor:
        revisions = {model.info.revision for model in executor.map(load_trained_model, ["ngram2"] * 4)}
    assert len(revisions) == len(trained_configs) == 1


def test_corrupt_cache_entry_is_rebuilt(trained_configs):
    (builtin.get_built_in_directory("ngram2") / "seen.npy").write_bytes(b"")
    assert load_trained_model("ngram2").compute_training_overlap(SPLITS["train"]) == 1
    assert len(trained_configs) == 2


@pytest.mark.parametrize(
    "definition",
    [
        *(train_ngram_model, count_ngrams, prune_by_count, interpolate_orders, build_trie, save_model),
        *(build_tokenizer, build_vocabulary, normalize_word, compute_fingerprints, Corpus),
        default_corpus.read_split,
    ],
)
def test_cache_key_covers_training_code(definition):
    assert Path(inspect.getfile(inspect.unwrap(definition))) in builtin._list_source_files()


def test_cache_key_depends_on_source_contents_not_location(trained_configs, tmp_path, monkeypatch):
    original_directory = builtin.get_built_in_directory("ngram2")
    copies = [
        shutil.copy(path, tmp_path / f"{index}.py") for index, path in enumerate(builtin._list_source_files())
    ]
    monkeypatch.setattr(builtin, "_list_source_files", lambda: copies)
    assert builtin.get_built_in_directory("ngram2") == original_directory
    digests = {builtin._compute_source_digest()}
    for path in copies:
        path.write_text("# edited")
        digests.add(builtin._compute_source_digest())
    assert len(digests) == len(copies) + 1
    assert builtin.get_built_in_directory("ngram2") != original_directory


def test_unwritable_cache_error_names_environment_variable(trained_configs, tmp_path):
    (tmp_path / "cache").write_text("a file instead of a directory")
    with pytest.raises(nb.UsageError, match="XDG_CACHE_HOME"):
        load_trained_model("ngram2")


@pytest.mark.slow
def test_trigram_completes_and_capitalizes_words():
    suggest = nb.load("ngram3").suggest
    assert suggest("Thank you for your h")[0].word == "help"
    assert suggest("the united states of ")[0].word == "America"
    assert [suggestion.word for suggestion in suggest("It is done. ")] == ["The", "It", "We"]
    assert {"I", "and"} <= {suggestion.word for suggestion in suggest("Well, ")}


@pytest.mark.slow
def test_pruned_trigram_meets_size_and_accuracy_targets():
    def compute_top3_accuracy(model):
        hits_by_line = make_suggester("cached", model).compute_hits(model.read_test_passages()[::4])
        hits = [hit for line_hits in hits_by_line for hit in line_hits]
        return sum(hit.rank is not None for hit in hits) / len(hits)

    unpruned, pruned = load_trained_model("ngram3"), load_trained_model("ngram3-pruned")
    assert pruned.info.size_bytes <= 3e6
    assert compute_top3_accuracy(pruned) >= compute_top3_accuracy(unpruned) - 0.015 > 0.24
