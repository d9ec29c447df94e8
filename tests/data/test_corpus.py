"""Tests of corpus reading, splitting and fingerprints."""

import bz2
import gzip
import json
import lzma
from compression import zstd

import pytest

from nextword_bench import UsageError
from nextword_bench.data import default_corpus, files
from nextword_bench.data.corpus import read_corpus
from nextword_bench.data.fingerprints import compute_fingerprints, compute_seen_fraction

LINES = ["Café crème, s’il vous plaît.", "日本語 <unk> <s>", "the end"]
PLAIN_BYTES = "\n".join(LINES).encode()
PASSAGES = [f"passage number {i}" for i in range(4000)]


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="text.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        return path

    return write_content


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", PLAIN_BYTES),
        ("text.gz", gzip.compress(PLAIN_BYTES)),
        ("TEXT.XZ", lzma.compress(PLAIN_BYTES)),
        ("text.bz2", bz2.compress(PLAIN_BYTES)),
        ("text.zst", zstd.compress(PLAIN_BYTES)),
        ("notepad.txt", PLAIN_BYTES.decode().encode("utf-16")),
        ("array.json", json.dumps([{"text": line} for line in LINES], indent=1).encode()),
        ("cr.txt", PLAIN_BYTES.replace(b"\n", b"\r")),
        ("blank.txt", b"\n" + PLAIN_BYTES.replace(b"\n", b" \n\n\t\n ")),
        ("joined.txt", PLAIN_BYTES.replace(b"\n", "\n\ufeff".encode())),
        ("nul.txt", PLAIN_BYTES.replace(b"the end", b"the\0end\0")),
        (
            "sheet.csv",
            "".join(f'{i};"{line}"\r\n' for i, line in enumerate(["Text", *LINES])).encode("utf-8-sig"),
        ),
        ("set.jsonl.gz", gzip.compress(json.dumps({"id": 1, "text": "\n".join(LINES)}).encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_corpus_accepts_file_format(write_file, name, content):
    assert read_corpus([write_file(content, name)], holdout=0).train == LINES


def test_line_longer_than_block_is_not_split(write_file, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 5)
    assert read_corpus([write_file(PLAIN_BYTES)], holdout=0).train == LINES


def test_json_line_numbers_continue_across_blocks(write_file, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 5)
    with pytest.raises(UsageError, match="line 4 has no text"):
        read_corpus([write_file(['"first one"', "", '{"text": "b"}', '{"title": "c"}'], "set.jsonl")])


def test_directory_expands_to_sorted_unique_visible_files(write_file, tmp_path):
    write_file(["two"], "sub/b.txt"), write_file(["hidden"], ".git/config"), write_file(b"\xff", ".DS_Store")
    write_file(b"\xff", "Thumbs.db"), write_file(["[.ShellClassInfo]"], "sub/desktop.ini")
    assert read_corpus([tmp_path, write_file(["one"], "a.txt")], holdout=0).train == ["one", "two"]


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman"])
def test_legacy_encoding_requires_encoding_flag(write_file, encoding):
    line = LINES[0]
    path = write_file(line.encode(encoding))
    with pytest.raises(UsageError, match=r"text\.txt is not UTF-8.*--encoding"):
        read_corpus([path])
    assert read_corpus([path], encoding, holdout=0).train == [line]


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("empty.txt", b"", {}, r"no text in .*empty\.txt"),
        ("blank.txt", b" \r\n\n", {}, "no text in"),
        ("cut.gz", gzip.compress(PLAIN_BYTES)[:-12], {}, r"cannot decompress .*cut\.gz"),
        ("column.csv", PLAIN_BYTES, {}, "no column headed text"),
        ("texts.tar.gz", gzip.compress(PLAIN_BYTES), {}, "is an archive"),
        ("plain.bz2", PLAIN_BYTES, {}, "cannot decompress"),
        ("plain.zst", PLAIN_BYTES, {}, "cannot decompress"),
        ("a.txt", PLAIN_BYTES, {"encoding": "utf-9"}, "unknown --encoding"),
        ("a.txt", PLAIN_BYTES, {"holdout": 1}, "--holdout is 1"),
        ("a.txt", PLAIN_BYTES, {"sample": 0}, "--sample is 0"),
        ("a.txt", PLAIN_BYTES, {"holdout": 0, "sample": 1e-9}, "leaves no passage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_corpus_raises_usage_error(write_file, name, content, settings, message):
    with pytest.raises(UsageError, match=message):
        read_corpus([write_file(content, name)], **settings)


def test_missing_file_error_names_path(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.txt does not exist"):
        read_corpus([tmp_path / "absent.txt"])


def test_splits_partition_corpus_by_holdout(write_file):
    corpus = read_corpus([write_file(PASSAGES)], holdout=0.2)
    assert sorted(corpus.train + corpus.validation + corpus.test) == sorted(PASSAGES)
    assert [len(corpus.validation), len(corpus.test)] == pytest.approx([400, 400], abs=60)


def test_split_depends_only_on_passage_text(write_file):
    corpus, reordered = (
        read_corpus([write_file(PASSAGES)]),
        read_corpus([write_file([*PASSAGES[::-1], *PASSAGES, "more"])]),
    )
    assert set(corpus.test) == set(reordered.test) - {"more"}
    assert not set(reordered.test) & set(reordered.train)


def test_split_hash_matches_stored_models(write_file):
    corpus = read_corpus([write_file(PASSAGES[:100])])
    assert [int(passage.split()[-1]) for passage in corpus.test] == [15, 27, 43, 69, 77, 94]


def test_sample_takes_nested_subsets_of_training_split(write_file):
    full, half, tenth = (read_corpus([write_file(PASSAGES)], sample=fraction) for fraction in (1, 0.5, 0.1))
    assert (tenth.validation, tenth.test) == (full.validation, full.test)
    assert set(tenth.train) < set(half.train) < set(full.train)
    assert len(tenth.train) == pytest.approx(360, abs=60)


def test_tiny_corpus_is_not_split(write_file):
    corpus = read_corpus([write_file(["only this"] * 3)], holdout=0.999999)
    assert (corpus.train, corpus.validation, corpus.test) == (["only this"] * 3, [], [])


def test_default_corpus_splits_by_year_without_annotations():
    corpus = read_corpus(["sotu"], sample=0.01)
    assert corpus.test == default_corpus.read_split("test")
    assert any("COVID" in passage for passage in corpus.test)
    assert not any("COVID" in passage for passage in corpus.validation)
    assert not any("[Applause]" in passage for passage in corpus.validation + corpus.test)


def test_fingerprints_ignore_tokenization_and_case():
    fingerprints = compute_fingerprints(["It rained, all day. We didn't mind!"])
    assert compute_seen_fraction(["we did n't mind !", "it rained , all day ."], fingerprints) == 1
    assert compute_seen_fraction(["It rained all day. It snowed all day."], fingerprints) == 0.5
    assert compute_seen_fraction(["It rained."], fingerprints) == 0


def test_file_name_may_start_with_tilde(write_file, monkeypatch):
    monkeypatch.chdir(write_file(PLAIN_BYTES, "~draft.txt").parent)
    assert read_corpus(["~draft.txt"], holdout=0).train == LINES
