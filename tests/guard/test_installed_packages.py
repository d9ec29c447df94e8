"""Packages that pip has installed from the repository under guard."""

import json
import sys
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import distributions

import pytest

from git_helpers import commit_all
from nextword_bench.cli.main import main
from nextword_bench.guard import installed_packages, runner
from nextword_bench.guard.repository import Repository
from nextword_bench.workers.source_checkout import CheckoutFinder, SourceCheckout
from run_helpers import SMALL_SETTINGS, format_flags

EXTENSION_FILE = f"compiled/kernel{EXTENSION_SUFFIXES[0]}"


def install_fake_distribution(site_directory, source_directory, name, files, is_editable=False):
    """Write the files and the metadata that `pip install SOURCE_DIRECTORY` would."""
    metadata_directory = site_directory / f"{name}-1.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text(f"Name: {name}\n")
    (metadata_directory / "RECORD").write_text("".join(f"{file},,\n" for file in files))
    direct_url = {"url": source_directory.as_uri(), "dir_info": {"editable": is_editable}}
    (metadata_directory / "direct_url.json").write_text(json.dumps(direct_url))
    for file in files:
        (site_directory / file).parent.mkdir(exist_ok=True)
        (site_directory / file).write_text("LOCATION = 'installed'")


def test_non_editable_install_is_imported_from_checkout(origin, tmp_path, monkeypatch):
    source_file = origin / "src" / "copied" / "__init__.py"
    source_file.parent.mkdir(parents=True)
    source_file.write_text("LOCATION = 'base'")
    commit_all(origin)
    source_file.write_text("LOCATION = 'working tree'")
    site_directory = tmp_path / "site-packages"
    install_fake_distribution(site_directory, origin, "copied", ["copied/__init__.py"])
    install_fake_distribution(site_directory, origin, "compiled", ["compiled/__init__.py", EXTENSION_FILE])
    install_fake_distribution(site_directory, tmp_path, "unrelated", ["module.py"])
    monkeypatch.syspath_prepend(site_directory)

    repository = Repository(origin)
    packages = installed_packages.find_installed_packages(repository)
    assert list(packages.sources) == ["copied"]
    assert [note.split()[0] for note in packages.notes] == ["compiled"]
    repository.export_commit("HEAD", tmp_path / "base")
    for directory, expected in ((tmp_path / "base", "base"), (origin, "working tree")):
        with CheckoutFinder(SourceCheckout(origin, directory, packages.sources)).redirect_imports():
            assert expected == import_module("copied").LOCATION
        del sys.modules["copied"]


@pytest.mark.slow
def test_change_to_shared_compiled_build_is_inconclusive(origin, tmp_path, monkeypatch, get_tiny_model):
    (origin / "kernel.cpp").write_text("int unroll = 1;")
    (origin / "custom.py").write_text(
        "def decode(model, input_ids, max_new_tokens):\n"
        "    return model.generate(input_ids, max_new_tokens=max_new_tokens)\n"
    )
    commit_all(origin)
    (origin / "kernel.cpp").write_text("int unroll = 2;")
    site_directory = tmp_path / "site-packages"
    install_fake_distribution(site_directory, origin, "compiled", [EXTENSION_FILE], is_editable=True)
    # Adding the directory to sys.path would start a new fork server.
    monkeypatch.setattr(
        installed_packages, "distributions", lambda: distributions(path=[str(site_directory)])
    )
    monkeypatch.setattr(runner, "attribute_slowdowns", lambda comparisons, verdicts: ([], []))
    monkeypatch.chdir(origin)

    settings = SMALL_SETTINGS | {"model": get_tiny_model(), "decoder": "custom.py:decode", "new_tokens": 1}
    assert main(["guard", *format_flags(against="HEAD", budget=0, out="out", **settings)]) == 1
    verdicts = json.loads((origin / "out" / "verdicts.json").read_bytes())["verdicts"]
    verdict = next(verdict for verdict in verdicts if verdict["metric"] == "forward_calls")
    assert (verdict["verdict"], verdict["note"].split()[0]) == ("inconclusive", "kernel.cpp")
