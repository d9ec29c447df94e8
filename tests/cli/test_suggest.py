"""The `suggest` command."""

import pytest

from nextword_bench.cli.main import main

pytestmark = pytest.mark.slow

# Without smoothing, "the" is followed by cat, camel and dog with the probabilities 3/6, 2/6 and 1/6.
CORPUS = "the cat\n" * 3 + "the camel\n" * 2 + "the dog\n"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("suggest")
    (root / "corpus.txt").write_text(CORPUS)
    flags = ["--order", "2", "--smoothing", "counts", "--holdout", "0", "--out", str(root / "model")]
    assert main(["train", "ngram", str(root / "corpus.txt"), *flags]) == 0
    return root / "model"


@pytest.fixture
def run_suggest(model_directory, capsys):
    """Return a function that runs the command and returns its exit code, stdout lines and stderr."""

    def run_command(*arguments):
        capsys.readouterr()
        exit_code = main(["suggest", *arguments, "--model", str(model_directory)])
        stdout, stderr = capsys.readouterr()
        return exit_code, stdout.splitlines(), stderr

    return run_command


def test_prints_three_words_by_probability(run_suggest):
    assert run_suggest("the ") == (0, ["cat    50%", "camel  33.3%", "dog    16.7%"], "")


def test_k_limits_word_count(run_suggest):
    assert run_suggest("the ", "-k", "1") == (0, ["cat  50%"], "")


def test_partial_word_is_completed(run_suggest):
    exit_code, lines, _ = run_suggest("the ca")
    assert exit_code == 0
    assert [line.split()[0] for line in lines] == ["cat", "camel"]


def test_unknown_prefix_prints_advice(run_suggest):
    exit_code, (line,), _ = run_suggest("the zz")
    assert exit_code == 0
    assert "end with a space" in line


def test_zero_k_is_rejected(run_suggest):
    exit_code, lines, stderr = run_suggest("the ", "-k", "0")
    assert (exit_code, lines) == (2, [])
    assert "at least 1" in stderr
