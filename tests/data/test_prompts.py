"""Tests of reading prompt files."""

import json

import pytest

from nextword_bench import UsageError
from nextword_bench.data.prompts import Prompt, read_prompts

PROMPTS = ["Hello, world", 'She said "café"']


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("notepad.txt", 'Hello, world\r\n\r\nShe said "café"\r\n'.encode("utf-8-sig")),
        (
            "objects.jsonl",
            rb'{"id": 1, "prompt": "Hello, world"}' + b"\n\n" + rb'{"Text": "She said \"caf\u00e9\""}',
        ),
        ("two.CSV", 'id,Prompt\r\n1,"Hello, world"\r\n2,"She said ""café"""\r\n,\r\n'.encode("utf-8-sig")),
        ("one.csv", 'prompt\nHello, world\nShe said "café"\n'.encode()),
        ("tabs.tsv", 'id\ttext\n1\tHello, world\n2\tShe said "café"\n'.encode()),
        (
            "titled.csv",
            'Prompts,\r\n,\r\nid,prompt\r\n1,"Hello, world"\r\n2,"She said ""café"""\r\n'.encode(),
        ),
        ("subtitled.csv", 'Text\nfor May\nid;prompt\n1;Hello, world\n2;She said "café"\n'.encode()),
        ("one titled.csv", 'Prompts\n\nPrompt\nHello, world\nShe said "café"\n'.encode()),
        ("hinted.csv", 'sep=;\nid;prompt\n1;Hello, world\n2;She said "café"\n'.encode()),
        ("joined.csv", 'id;prompt\n1;Hello, world\n\ufeffid;prompt\n2;She said "café"\n'.encode()),
        ("notepad.jsonl.txt", '{"prompt": "Hello, world"}\r\n"She said \\"café\\""'.encode("utf-8-sig")),
        ("unicode.txt", 'id\tprompt\r\n1\tHello, world\r\n2\t"She said ""café"""\r\n'.encode("utf-16")),
        ("array.json", json.dumps([{"prompt": prompt} for prompt in PROMPTS], indent=2).encode()),
        ("object.json", json.dumps({"prompts": PROMPTS}, indent=2).encode()),
        ("commented.csv", '# Exported today\nprompt\nHello, world\nShe said "café"\n'.encode()),
        ("exported.csv", 'By:,me\n\nid,prompt\n1,"Hello, world"\n2,"She said ""café"""\n'.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_prompts_accepts_file_format(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_prompts(tmp_path / name) == list(map(Prompt, PROMPTS))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("empty.txt", b"\n \n", "contains no prompt"),
        ("latin.txt", "café".encode("latin-1"), "latin.txt .* --encoding"),
        ("cut.jsonl", b'{"prompt": "a"}\n{"prompt": "b', "line 2"),
        ("unquoted.csv", b"id,prompt\n1,Hello, world\n", "line 2: 3 cells under 2 headings"),
        ("broken.csv", b"id,prompt\n1,Hello\nworld\n", "line 3 has no prompt"),
        ("twice.csv", b"prompt,Prompt\na,b\n", "several columns headed prompt"),
        ("column.txt", b"Prompt\r\nHello\r\n", "may be a heading or a prompt"),
        ("book.XLSX", b"PK", "is a workbook; save it as CSV UTF-8"),
        ("list.json", b'[\n{"question": "a"}\n]', r"item 1 has no prompt \(its keys are 'question'\)"),
        ("tokens.jsonl", b'{"text": ["a", "b"]}', "its 'text' is not a string"),
        ("cut.json", b'[\n{"prompt": "a"},\n{"prompt": "b', "line 3"),
        ("book.txt", b"a " * 5_000_001, "above the limit of 10,000,000"),
        ("halved.jsonl", rb'"a \ud83d"', "line 1: .* unpaired surrogate"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_invalid_prompts_raise_usage_error(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=message):
        read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "header", "prompts"),
    [
        ("prose.csv", "prompt\n", ["Hello", "First, text", "x" * 200_000]),
        ("code.txt", "", ["print(a,text,b)", "\ttext", "Text, as it is"]),
    ],
)
def test_long_or_header_like_prompt_is_preserved(tmp_path, name, header, prompts):
    (tmp_path / name).write_text(header + "\n".join(prompts))
    assert read_prompts(tmp_path / name) == list(map(Prompt, prompts))
