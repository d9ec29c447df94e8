"""Tests of tables, ARPA files and suites, through the commands and the API."""

import math
import random
import re
from contextlib import suppress
from pathlib import Path

import pytest

import nextword_bench as nb
from nextword_bench.cli.main import main
from nextword_bench.data.corpus import read_corpus
from nextword_bench.data.pairs import read_pairs
from nextword_bench.data.prompts import read_prompts

UPPERCASE_ARPA = """\\data\\
ngram 1=5
ngram 2=3

\\1-grams:
-99 <s> -0.5
-0.6 </s>
-0.3 TURN -0.8
-0.9 LEFT -0.2
-0.7 AROUND 0

\\2-grams:
-0.1 <s> TURN
-0.2 TURN LEFT
-0.3 LEFT </s>

\\end\\
"""
MUTATION_COUNT = 400
FRAGMENTS = [
    *(b'"', b'""', b",", b";", b"\t", b"\n", b"\r", b" ", b"\0", b"\xff", b"\xef\xbb\xbf", b"\xff\xfe"),
    *(b"\\", b"[", b"{", b"[" * 5000, b"9" * 5000, b"0", b"-1", b"1e999", b"1e39", b"400", b"-inf", b"nan"),
    *(b"prompt", b"text", b"<s>", b"</s>", b"<unk>", b"<UNK>", b"\\<s>", b"turn", b"\nngram 3=0\n"),
    b"# nextword-bench tokenizer: words\n",
]


@pytest.fixture(autouse=True)
def _change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def generate_mutations(data, seed):
    """Copies of `data` with one to four insertions, deletions, replaced words or reordered lines."""
    generator = random.Random(seed)
    for _ in range(MUTATION_COUNT):
        mutated = data
        for _ in range(generator.randint(1, 4)):
            index, fragment = generator.randint(0, len(mutated)), generator.choice(FRAGMENTS)
            lines = mutated.split(b"\n")
            lines.insert(generator.randrange(len(lines)), lines.pop(generator.randrange(len(lines))))
            mutated = generator.choice(
                [
                    mutated[:index] + fragment + mutated[index:],
                    mutated[:index] + mutated[index + generator.choice([1, 5, 1000]) :],
                    mutated.replace(generator.choice(mutated.split() or [b""]), fragment),
                    b"\n".join(lines),
                ]
            )
        yield mutated


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("later.csv", "query;kind\nSort a list;code\nName a river;text\nAdd;math\n", "'query', 'kind'"),
        ("numbered.csv", "#,query,kind\na,Name a river,text\nb,Add,math\n", "'#', 'query', 'kind'"),
        ("spaced.csv", "query,kind\n\nName a river,text\n\nAdd,math\n", "'query', 'kind'"),
        ("sheet.txt", "query\tkind\nName a river\ttext\nAdd\tmath\n", "'query', 'kind'"),
        ("single.csv", "kind\ncode\ntext\nmath\n", "'kind'"),
        ("multiline.csv", 'query\n"Fix this:\n\ntext\nmore"\n', "'query'"),
        ("headless.csv", "1,Name a river,text\n2,Add,math\n3,Greet,text\n", "'1', 'Name a river', 'text'"),
    ],
)
def test_data_row_is_not_taken_as_header(name, text, columns):
    Path(name).write_text(text)
    with pytest.raises(
        nb.UsageError, match=re.escape(f"no column headed prompt (its columns are {columns})")
    ):
        read_prompts(Path(name))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (['"Say ""when"""', '"tea; milk"', '"no reason"'], ['Say "when"', "tea; milk", "no reason"]),
        (['"tea; milk"', "plain"], ["tea; milk", "plain"]),
        (['"a\tb"', '"5"" nail"'], ["a\tb", '5" nail']),
    ],
)
def test_excel_tsv_gives_cell_values(rows, expected):
    Path("sheet.tsv").write_text("id\ttext\n" + "".join(f"1\t{row}\n" for row in rows), encoding="utf-16")
    assert read_corpus(["sheet.tsv"], holdout=0).train == expected


@pytest.mark.parametrize("command", ["run", "guard", "profile", "train ngram text.txt --out model"])
def test_every_command_that_reads_text_takes_encoding(capsys, command):
    Path("text.txt").write_text("Some words.")
    assert main([*command.split(), "--encoding", "utf-9"]) == 2
    assert "unknown --encoding 'utf-9'" in capsys.readouterr().err


def test_suite_path_may_start_with_tilde(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    Path("suite.toml").write_text("[[cases]]\nbtach = 1\n")
    with pytest.raises(nb.UsageError, match="did you mean 'batch'"):
        nb.run("~/suite.toml")


@pytest.mark.parametrize("header", ["iARPA", "qARPA 2 256 256"])
def test_irstlm_intermediate_format_is_refused(capsys, header):
    Path("model.arpa").write_text(f"{header}\n\n{UPPERCASE_ARPA}")
    assert main(["suggest", "turn ", "--model", "model.arpa"]) == 2
    assert "`compile-lm --text=yes`" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["model.lm", "model.arpa", "3-gram.txt"])
@pytest.mark.slow
def test_uppercase_arpa_uses_lowercase_context_under_any_name(capsys, name):
    Path(name).write_text(UPPERCASE_ARPA)
    assert main(["suggest", "Please turn ", "-k", "1", "--model", name]) == 0
    assert capsys.readouterr().out == f"LEFT  {100 * 10**-0.2:.3g}%\n"
    assert nb.load(name).generate("turn", 1)[0].text == " LEFT"


@pytest.mark.slow
def test_arpa_of_character_model_is_refused_as_model(capsys):
    Path("text.txt").write_text("Unspaced")
    outputs = ["--out", "model", "--arpa", "model.arpa"]
    assert main(["train", "ngram", "text.txt", "--tokenizer", "chars", *outputs]) == 0
    assert main(["suggest", "Un", "--model", "model.arpa"]) == 2
    assert "name the model's" in capsys.readouterr().err


@pytest.mark.slow
def test_unsegmented_text_is_refused_where_words_are_needed(capsys):
    Path("raw.txt").write_text("我们明天早上一起去图书馆看书。\n", encoding="utf-8")
    Path("segmented.txt").write_text("我们 明天 早上 一起 去 图书馆 看书 。\n", encoding="utf-8")
    for arguments in ("train ngram raw.txt --out model", "run --task suggest --text raw.txt --out out"):
        assert main(arguments.split()) == 2
        assert "no spaces between its words" in capsys.readouterr().err
    assert main(["train", "ngram", "raw.txt", "--tokenizer", "chars", "--out", "characters"]) == 0
    assert main(["train", "ngram", "segmented.txt", "--out", "words"]) == 0


@pytest.mark.slow
def test_arpa_without_unk_scores_unknown_word_by_kenlm_rule():
    Path("model.arpa").write_text(UPPERCASE_ARPA)
    Path("text.txt").write_text("TURN BACK")
    table = nb.run(task="suggest", model="model.arpa", text="text.txt", device="cpu", samples=1, out="out")
    values = table.set_index("metric").value
    assert math.log10(values["perplexity"]) == pytest.approx((0.1 + (0.8 + 100) + 0.6) / 3)
    assert values["oov_rate"] == pytest.approx(1 / 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_mutated_arpa_gives_model_or_usage_error():
    loaded_count = 0
    for data in generate_mutations(UPPERCASE_ARPA.encode(), seed=0):
        Path("model.arpa").write_bytes(data)
        with suppress(nb.UsageError):
            model = nb.load("model.arpa")
            assert all(suggestion.probability >= 0 for suggestion in model.suggest("turn "))
            assert model.perplexity("TURN LEFT now") >= 0
            loaded_count += 1
    assert 0 < loaded_count < MUTATION_COUNT


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("table.csv", b'Title\n\nsource,reference,text\na,"b, ""c""",d\n"e\nf",g,h\n'),
        ("table.tsv", b'source\treference\ttext\na\t"b; ""c"""\td\ne\tf\tg\n'),
        ("array.json", b'[\n{"text": "a", "id": 1},\n"b"\n]\n'),
    ],
    ids=["csv", "tsv", "json"],
)
def test_mutated_table_gives_texts_or_usage_error(name, data):
    read_count, path = 0, Path(name)
    for mutated in generate_mutations(data, seed=0):
        path.write_bytes(mutated)
        for read in (read_prompts, read_pairs, lambda path: read_corpus([path], holdout=0).train):
            with suppress(nb.UsageError):
                assert read(path)
                read_count += 1
    assert 0 < read_count < 3 * MUTATION_COUNT
