"""Tests of reading chat prompts, Parquet files and prompt groups."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from nextword_bench import UsageError
from nextword_bench.data.chat import Message
from nextword_bench.data.prompts import Prompt, read_prompts

SYSTEM, USER = Message("system", "Be terse."), Message("user", "Name a tree.")
OPENAI_TURNS = [
    {"role": "user", "content": USER.content},
    {"role": "assistant", "content": "Oak."},
    {"role": "user", "content": "Another."},
]
TEXT_PARTS = [{"type": "text", "text": "Name"}, {"type": "text", "text": "a tree."}]


def write_rows(path, rows):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), path)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [SYSTEM._asdict(), *OPENAI_TURNS]}, [SYSTEM, USER]),
        ({"messages": [{"role": "user", "content": TEXT_PARTS}]}, [Message("user", "Name\na tree.")]),
        ({"prompt": "A summary", "messages": OPENAI_TURNS}, [USER]),
        ({"prompt": OPENAI_TURNS}, [USER]),
        (
            {
                "system": SYSTEM.content,
                "conversations": [{"from": "human", "value": USER.content}, {"from": "gpt", "value": "Oak."}],
            },
            [SYSTEM, USER],
        ),
        ({"turns": [USER.content, "Another."], "reference": ["Oak."]}, [USER]),
        ({"turns": [{"content": USER.content}]}, [USER]),
        ({"instruction": USER.content, "input": "", "text": "Name a tree. Oak."}, [USER]),
        ({"instruction": "Add.", "input": "2, 3", "output": "5"}, [Message("user", "Add.\n\n2, 3")]),
    ],
)
def test_chat_row_is_read_up_to_first_assistant_turn(tmp_path, suffix, row, expected):
    assert read_prompts(write_rows(tmp_path / f"a{suffix}", [row])) == [Prompt(messages=tuple(expected))]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_indices_and_groups_follow_rows(tmp_path, suffix):
    rows = [
        {"prompt": "a", "Level": 1},
        {"conversations": [{"from": "gpt", "value": "Hello."}], "Level": 2},
        {"turns": [USER.content]},
    ]
    prompts = read_prompts(write_rows(tmp_path / f"a{suffix}", rows), group_key="level")
    assert [(prompt.plain_text, prompt.is_blank, prompt.group) for prompt in prompts] == [
        ("a", False, "1"),
        ("", True, "2"),
        (USER.content, False, "(none)"),
    ]


def test_csv_column_gives_groups(tmp_path):
    (tmp_path / "a.csv").write_text("Kind;prompt\ncode;a\nmath;b\n")
    expected = [Prompt("a", group="code"), Prompt("b", group="math")]
    assert read_prompts(tmp_path / "a.csv", group_key="kind") == expected


@pytest.mark.parametrize(
    ("rows", "group_key", "message"),
    [
        ([{"messages": ["Hello"]}], None, "line 1: message 1 has no role"),
        ([{"messages": [{"role": "tool", "content": "a"}]}], None, "has the role 'tool'"),
        ([{"messages": [{"role": "user"}]}], None, "message 1 has no content"),
        ([{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}], None, "type 'image_url'"),
        ([{"turns": [3]}], None, "content that is not text"),
        ([{"turns": ["\ud83d"]}], None, "unpaired surrogate"),
        ([{"messages": OPENAI_TURNS[1:]}], None, "put a user message before the first assistant turn"),
        ([{"turns": ["a"], "category": "b"}], "kind", "name one of 'turns', 'category'"),
        (["a"], "kind", "use JSON Lines, CSV or Parquet"),
        ([{"prompt": "a"}], "prompt", "names the prompt's text"),
        ([{"prompt": "a", "tags": ["b"]}], "tags", "is not a single value"),
        ([{"prompt": "a", "id": index} for index in range(101)], "id", "101 values for it, above the limit"),
    ],
)
def test_invalid_rows_raise_usage_error(tmp_path, rows, group_key, message):
    with pytest.raises(UsageError, match=message):
        read_prompts(write_rows(tmp_path / "a.jsonl", rows), group_key=group_key)


def test_invalid_parquet_file_raises_usage_error(tmp_path, monkeypatch):
    path = tmp_path / "a.parquet"
    with pytest.raises(UsageError, match="does not exist"):
        read_prompts(path)
    with pytest.raises(UsageError, match=r"row 1 has no prompt \(its keys are 'question'\)"):
        read_prompts(write_rows(path, [{"question": "a"}]))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UsageError, match="as Parquet"):
        read_prompts(path)
    monkeypatch.setattr("nextword_bench.data.prompts.MAX_TABLE_BYTES", 10_000)
    write_rows(path, [{"prompt": "a" * 100}] * 1000)
    assert path.stat().st_size < 10_000
    with pytest.raises(UsageError, match="exceeds the limit"):
        read_prompts(path)
