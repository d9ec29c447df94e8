"""Resolution of the paths in a suite file."""

from pathlib import Path

import pytest

from nextword_bench.config.suite_reader import read_suite


@pytest.fixture(autouse=True)
def _change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_windows_suite_equals_posix_suite():
    text = "[[cases]]\nprompts = 'my texts/a b.txt'\ndecoder = 'src/custom.py:decode'\nmodel = 'models/own'\n"
    Path("my suites/models/own").mkdir(parents=True)
    Path("my suites/posix.toml").write_text(text)
    Path("my suites/windows.toml").write_text(text.replace("/", "\\"), "utf-8-sig", newline="\r\n")
    posix_suite = read_suite("my suites/posix.toml", {})
    assert read_suite("my suites/windows.toml", {}) == posix_suite
    assert posix_suite.cases[0].prompts == ["my suites/my texts/a b.txt"]


def test_built_in_model_is_distinct_from_directory_of_same_name(monkeypatch):
    Path("project/lstm").mkdir(parents=True)
    Path("project/suite.toml").write_text("[[cases]]\nmodel = ['lstm', './lstm']")
    assert read_suite("project/suite.toml", {}).cases[0].model == ["lstm", "project/lstm"]
    monkeypatch.chdir("project")
    assert read_suite("suite.toml", {}).cases[0].model == ["lstm", "./lstm"]
