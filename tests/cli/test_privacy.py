"""Users' text is stored only under --save-text, and secrets never are."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

import nextword_bench as nb
from nextword_bench.cli.main import main
from nextword_bench.data.corpus import read_corpus
from nextword_bench.models.loader import load_trained_model
from nextword_bench.results.reader import read_run
from run_helpers import format_flags, get_custom_decoder
from synthetic_runs import simulate_run

PROMPTS = [f"Zoë's diagnosis {index}" for index in range(4)]
PASSAGES = [f"Patient {index} was seen on ward {index % 7}." for index in range(200)]


@pytest.fixture(autouse=True)
def _change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_all_files(directory):
    contents = (path.read_bytes() for path in sorted(Path(directory).iterdir()))
    return b"".join(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data for data in contents)


def train_ngram(*arguments):
    Path("notes").mkdir(exist_ok=True)
    Path("notes/ward.txt").write_text("\n".join(PASSAGES), encoding="utf-8")
    assert main(["train", "ngram", *arguments]) == 0
    return read_corpus(["notes/ward.txt"]).test


@pytest.mark.slow
@pytest.mark.parametrize("save_text", [False, True])
def test_run_stores_user_prompts_only_with_save_text(get_tiny_model, save_text):
    Path("prompts.txt").write_text("\n".join(PROMPTS), encoding="cp1252")
    flags = format_flags(model=get_tiny_model(), decoder=get_custom_decoder("corrupt_third_token"), out="out")
    flags += format_flags(prompts="prompts.txt", encoding="cp1252")
    flags += format_flags(device="cpu", threads=1, new_tokens=4, samples=1)
    assert main(["run", *flags, *["--save-text"] * save_text]) == 1
    (record,) = read_run(Path("out")).cases
    assert (record.status, record.divergence.position) == ("mismatch", 2)
    assert record.attention_implementation == "sdpa"
    assert f"prompt {record.divergence.prompt_index} of the file" in Path("out/index.html").read_text("utf-8")
    assert record.divergence.prompt == (PROMPTS[record.divergence.prompt_index] if save_text else "")
    assert (b"diagnosis" in read_all_files("out")) == save_text
    assert bool(record.divergence.actual.token) == save_text
    assert ("The text is not stored" in Path("out/index.html").read_text(encoding="utf-8")) != save_text


def test_verdict_notes_are_redacted_in_every_output(monkeypatch, capsys):
    secret = "first-line-of-key\nsecond-line-of-key"
    for side in ("base", "new"):
        simulate_run(
            Path(side), {"decoder": "custom.py:broken"}, text=f"{secret!r} {' '.join(secret.split())}"
        )
    monkeypatch.setenv("SERVICE_KEY", secret)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "job.md")
    assert main(["compare", "base", "new", "--out", "out"]) == 1
    outputs = read_all_files("out") + Path("job.md").read_bytes() + capsys.readouterr().out.encode()
    assert b"[secret]" in outputs
    assert b"line-of-key" not in outputs


@pytest.mark.slow
@pytest.mark.parametrize("save_text", [False, True])
def test_model_directory_holds_passages_only_with_save_text(save_text):
    expected = train_ngram("notes", "--out", "model", *["--save-text"] * save_text)
    stored = read_all_files("model").decode(errors="replace")
    assert [passage for passage in PASSAGES if passage in stored] == (expected if save_text else [])
    assert load_trained_model("model").read_test_passages() == expected != []


@pytest.mark.slow
def test_test_passages_are_found_after_corpus_grows_or_moves_with_model():
    expected = train_ngram("notes", "--out", "notes/model")
    Path("notes/ward.txt").write_text("\n".join(["A later note.", *PASSAGES[::-1]]), encoding="utf-8")
    shutil.copytree("notes/model", "copy")
    assert load_trained_model("copy").read_test_passages() == expected
    Path("notes").rename("archive")
    assert load_trained_model("archive/model").read_test_passages() == expected


@pytest.mark.slow
def test_model_directory_does_not_name_home_directory(monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path("notes").resolve()))
    expected = train_ngram("notes/ward.txt", "--out", "model")
    assert json.loads(Path("model/test.json").read_bytes())["paths"] == ["~/ward.txt"]
    assert load_trained_model("model").read_test_passages() == expected


@pytest.mark.slow
def test_run_names_corpus_that_lost_test_passages():
    removed, *_ = train_ngram("notes", "--out", "model")
    Path("notes/ward.txt").write_text("\n".join(set(PASSAGES) - {removed}), encoding="utf-8")
    with pytest.raises(nb.UsageError, match=r"1 of its \d+ test passages are no longer in .*notes; .*--text"):
        nb.run(task="suggest", model="model", device="cpu", out="out")


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
def test_test_passages_from_pipe_are_not_read_again():
    read_end, write_end = os.pipe()
    os.write(write_end, "\n".join(PASSAGES).encode())
    os.close(write_end)
    train_ngram(f"/dev/fd/{read_end}", "--out", "model")
    os.close(read_end)
    with pytest.raises(nb.UsageError, match=r"came from a pipe; .*--save-text"):
        load_trained_model("model").read_test_passages()
