"""Tests that the manual's links resolve, and that its references match the parsers and the public API."""

import argparse
import inspect
import re
import shlex
from annotationlib import Format
from urllib.parse import urlsplit

import pytest

import nextword_bench
from nextword_bench.cli.main import _build_parser
from nextword_bench.config.metrics import METRICS
from nextword_bench.predictor import Predictor
from project_paths import TESTS_DIRECTORY

ROOT_DIRECTORY = TESTS_DIRECTORY.parent
DOCS_DIRECTORY = ROOT_DIRECTORY / "docs"
PAGES = [ROOT_DIRECTORY / "README.md", ROOT_DIRECTORY / "CHANGELOG.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]
GUIDE_PAGES = sorted((DOCS_DIRECTORY / "guide").glob("*.md"))

CODE_BLOCK_PATTERN = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
LINK_PATTERN = re.compile(r'(?:\]\(|<img src=")([^)"\s]+)')
FLAG_PATTERN = re.compile(r"`(--?[a-z][a-z-]*)")


def read_page(path):
    return path.read_text(encoding="utf-8")


def read_prose(path):
    return CODE_BLOCK_PATTERN.sub("", read_page(path))


def list_anchors(path):
    """Return the anchors that GitHub derives from the headings of the page at `path`."""
    headings = re.findall(r"^#+ (.+)$", read_prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def is_broken_link(page, link):
    url = urlsplit(link)
    if url.scheme:
        return False
    target = page.parent / url.path if url.path else page
    return not target.exists() or (bool(url.fragment) and url.fragment not in list_anchors(target))


def collect_flags(parser):
    """Return the flags of `parser` and of all its subcommands."""
    flags = set()
    for action in parser._actions:
        flags.update(action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            flags.update(*map(collect_flags, action.choices.values()))
    return flags


def format_signature(function):
    """Return the parameters of `function` as api.md writes them: without annotations and `self`."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


def read_api_reference():
    return " ".join(read_page(DOCS_DIRECTORY / "api.md").split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT_DIRECTORY).as_posix())
def test_relative_links_resolve(page):
    links = LINK_PATTERN.findall(read_prose(page))
    assert [link for link in links if is_broken_link(page, link)] == []


@pytest.mark.parametrize(
    ("link", "expected"),
    [("api.md#load", False), ("#exit-codes", False), ("api.md#exit-codes", True), ("absent.md", True)],
)
def test_broken_link_detection(link, expected):
    assert is_broken_link(DOCS_DIRECTORY / "cli.md", link) == expected


def test_cli_reference_defines_every_flag():
    first_cells = re.findall(r"^\|([^|]*)\|", read_page(DOCS_DIRECTORY / "cli.md"), re.MULTILINE)
    defined_flags = set(FLAG_PATTERN.findall("".join(first_cells)))
    assert defined_flags == collect_flags(_build_parser()) - {"-h", "--help"}


def test_cli_reference_mentions_only_existing_flags():
    mentioned_flags = set(FLAG_PATTERN.findall(read_page(DOCS_DIRECTORY / "cli.md")))
    assert mentioned_flags - collect_flags(_build_parser()) == set()


@pytest.mark.parametrize("page", GUIDE_PAGES, ids=lambda page: page.name)
def test_guide_commands_parse(page):
    text = read_page(page).replace("\\\n", "")
    commands = re.findall(r"(?:^(?:\$ )?nextword-bench|-m nextword_bench) (.+)$", text, re.MULTILINE)
    assert commands
    parser = _build_parser()
    for command in commands:
        parser.parse_args(shlex.split(command, comments=True))


@pytest.mark.parametrize("name", nextword_bench.__all__)
def test_api_reference_has_public_name(name):
    member = getattr(nextword_bench, name)
    signature = format_signature(member) if inspect.isfunction(member) else ""
    assert f"nb.{name}{signature}" in read_api_reference()


@pytest.mark.parametrize("name", [name for name in vars(Predictor) if not name.startswith("_")])
def test_api_reference_has_predictor_member(name):
    member = getattr(Predictor, name)
    expected = f"predictor.{name}{format_signature(member)}" if inspect.isfunction(member) else f"`{name}`"
    assert expected in read_api_reference()


def test_format_reference_defines_every_metric():
    text = read_page(DOCS_DIRECTORY / "formats.md").partition("\n## Metrics\n")[2].partition("\n## ")[0]
    assert [name for name in METRICS if f"`{name}`" not in text] == []
