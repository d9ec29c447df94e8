"""Tests of importing a custom decoder from a file or a package, and of its source digest."""

import sys

import pytest
import torch

from nextword_bench.decoders.custom import import_custom_decoder
from nextword_bench.verification.decoder_inspector import DecoderInspector


@pytest.fixture(autouse=True)
def _isolate_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.fixture
def package_directory(tmp_path):
    """The directory of a subpackage whose `main.py` has a relative import."""
    directory = tmp_path / "my code" / "serving" / "engines"
    directory.mkdir(parents=True)
    (directory.parent / "__init__.py").touch()
    (directory / "__init__.py").touch()
    (directory.parent / "loop.py").write_text("STEPS = 1")
    (directory / "main.py").write_text("from ..loop import STEPS\ndef decode(): return STEPS")
    yield directory
    unload_package()


def unload_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "serving"]:
        del sys.modules[name]


def test_file_in_package_may_import_relatively(package_directory):
    assert import_custom_decoder(f"{package_directory / 'main.py'}:decode")() == 1


def test_file_may_have_bom_and_crlf(tmp_path):
    path = tmp_path / "my sampler.py"
    path.write_bytes("def decode():\r\n  return 'é'\r\n".encode("utf-8-sig"))
    assert import_custom_decoder(f"{path}:decode")() == "é"


def test_package_does_not_shadow_library_of_same_name(tmp_path):
    directory = tmp_path / "torch"
    directory.mkdir()
    (directory / "__init__.py").touch()
    (directory / "sibling.py").write_text("import torch\ndef decode(): return torch")
    assert import_custom_decoder(f"{directory / 'sibling.py'}:decode")() is torch


@pytest.mark.parametrize("name", ["decode", "partial_decode"])
def test_digest_covers_exactly_the_imported_modules(package_directory, name):
    def compute_digest():
        unload_package()
        return DecoderInspector().inspect_decoder(f"{package_directory / 'main.py'}:{name}").digest

    with (package_directory / "main.py").open("a") as file:
        file.write("\nimport functools\npartial_decode = functools.partial(decode)")
    original_digest = compute_digest()
    (package_directory / "unused.py").touch()
    assert compute_digest() == original_digest
    (package_directory.parent / "loop.py").write_text("STEPS = 22")
    assert compute_digest() != original_digest
