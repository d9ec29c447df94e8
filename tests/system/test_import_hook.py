"""Tests of the disk cache for transformers' import structure. conftest.py installs the hook."""

from pathlib import Path

import pytest
import transformers
from transformers.loss import loss_for_object_detection
from transformers.utils.import_utils import define_import_structure

from nextword_bench.system import import_hook


@pytest.fixture
def models_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    directory = tmp_path / "library" / "models"
    directory.mkdir(parents=True)
    (directory / "first.py").write_text("A")
    return directory


@pytest.fixture
def scanned_paths():
    return []


@pytest.fixture
def load_in_new_process(scanned_paths):
    def scan(path, prefix=""):
        scanned_paths.append(path)
        return {frozenset(): {prefix + file.stem: {file.read_text()} for file in path.glob("*.py")}}

    def load_structure(path, **keywords):
        import_hook._compute_source_signature.cache_clear()
        return import_hook.load_import_structure(scan, path, **keywords)[frozenset()]

    return load_structure


def test_scan_is_repeated_only_after_a_change(models_directory, load_in_new_process, scanned_paths):
    assert load_in_new_process(models_directory) == load_in_new_process(models_directory) == {"first": {"A"}}
    assert len(scanned_paths) == 1
    assert load_in_new_process(models_directory, prefix="models.") == {"models.first": {"A"}}
    (models_directory / "first.py").write_text("AB")
    assert load_in_new_process(models_directory) == {"first": {"AB"}}
    (models_directory / "first.py").rename(models_directory / "second.py")
    assert load_in_new_process(models_directory) == {"second": {"AB"}}


def test_corrupt_or_unwritable_cache_is_ignored(models_directory, load_in_new_process, tmp_path, monkeypatch):
    load_in_new_process(models_directory)
    [cache_file] = (tmp_path / "cache").glob("*/imports/*")
    cache_file.write_bytes(cache_file.read_bytes()[:-3])
    assert load_in_new_process(models_directory) == {"first": {"A"}}
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_file))
    assert load_in_new_process(models_directory) == {"first": {"A"}}


def test_cached_structure_equals_that_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    directory = Path(transformers.__file__).parent / "models"
    [scan] = define_import_structure.args
    expected = scan.__wrapped__(directory, prefix="models")
    assert (
        import_hook.load_import_structure(lambda *_, **__: expected, directory, prefix="models") == expected
    )
    assert import_hook.load_import_structure(None, directory, prefix="models") == expected  # from the cache


def test_lazy_loss_import_resolves_on_use():
    assert loss_for_object_detection.linear_sum_assignment([[2, 1], [1, 2]])[1].tolist() == [1, 0]
