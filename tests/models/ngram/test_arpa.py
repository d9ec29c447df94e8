"""Reading and writing ARPA files, and agreement with KenLM."""

import math
import os
import subprocess

import numpy as np
import pytest

import nextword_bench as nb
from nextword_bench.data.corpus import read_corpus
from nextword_bench.data.files import read_text
from nextword_bench.models.ngram.arpa import write_arpa
from nextword_bench.models.ngram.model import load_arpa_model
from nextword_bench.suggestion.factory import make_suggester
from ngram_reference import (
    compute_next_token_probabilities,
    fit_ngram_model,
    generate_random_lines,
    parse_arpa_entries,
)

SMALL_ARPA = """\\data\\
ngram 1=5
ngram 2=3

\\1-grams:
-1.0\t<unk>
-99\t<s>\t-0.5
-0.7\t</s>
-0.4\tb\t-0.2
-0.5\ta\t-0.3

\\2-grams:
-0.1\ta b
-0.2\t<s> a
-0.3\tb </s>

\\end\\
"""
# The file name, the pruning thresholds and KenLM's perplexity.
KENLM_MODELS = [("kn4", (0,), 244.0798), ("kn4-pruned", (0, 1, 1, 1), 264.4960)]


def read_lines(path):
    return read_corpus([path], holdout=0).train


def compute_likelihoods(model, lines):
    return make_suggester("cached", model).compute_likelihoods(lines)


def compute_perplexity(model, lines):
    likelihoods = compute_likelihoods(model, lines)
    return math.exp(-likelihoods.logprob.sum() / likelihoods.token_counts.sum())


def export_model(model, path):
    write_arpa(path, model.trie, model.tokenizer)
    return path


def load_arpa_text(text, directory):
    (directory / "model.arpa").write_bytes(text.encode())
    return load_arpa_model(directory / "model.arpa")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "prune", "expected_perplexity"), KENLM_MODELS)
def test_entries_and_perplexity_match_kenlm(
    shared_data_directory, tmp_path, name, prune, expected_perplexity
):
    directory = shared_data_directory / "kenlm"
    model = fit_ngram_model(read_lines(directory / "train.txt"), order=4, tokenizer="whitespace", prune=prune)
    actual = parse_arpa_entries(read_text(export_model(model, tmp_path / "model.arpa")))
    expected = parse_arpa_entries(read_text(directory / f"{name}.arpa.xz"))
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose(
        [actual[ngram] for ngram in expected], list(expected.values()), rtol=0, atol=1e-4
    )
    test_lines = read_lines(directory / "test.txt")
    likelihoods = compute_likelihoods(model, test_lines)
    assert (likelihoods.token_counts.sum(), likelihoods.unknown_counts.sum()) == (1961, 156)
    assert compute_perplexity(model, test_lines) == pytest.approx(expected_perplexity, abs=1e-3)


@pytest.mark.parametrize(("name", "expected"), [(name, expected) for name, _, expected in KENLM_MODELS])
def test_kenlm_file_gives_kenlm_perplexity(shared_data_directory, name, expected):
    directory = shared_data_directory / "kenlm"
    predictor = nb.load(directory / f"{name}.arpa.xz")
    assert predictor.perplexity(read_lines(directory / "test.txt")) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_wikitext_matches_kenlm_perplexity_within_14_bytes_per_ngram(shared_data_directory):
    train_lines = read_lines(shared_data_directory / "wikitext-2/train.tokens.xz")
    test_lines = read_lines(shared_data_directory / "wikitext-2/test.tokens.xz")
    for order, expected in [(3, 230.886), (5, 224.812)]:
        model = fit_ngram_model(train_lines, order=order, tokenizer="whitespace")
        assert compute_perplexity(model, test_lines) == pytest.approx(expected, abs=2e-3)
        assert model.trie.size_bytes + model.tokenizer.size_bytes <= 14 * sum(model.trie.ngram_counts)


@pytest.mark.parametrize(
    "settings", [{"order": 1}, {"order": 2}, {"order": 6}, {"prune": (0, 1)}, {"order": 4, "keep_best": 2}]
)
def test_kenlm_package_scores_exported_model_identically(tmp_path, settings):
    python = os.environ.get("NEXTWORD_KENLM_PYTHON")
    if not python:
        pytest.skip("set NEXTWORD_KENLM_PYTHON to an interpreter that has the kenlm package")
    model = fit_ngram_model(generate_random_lines(0), **settings)
    lines = [*generate_random_lines(0, 20), *generate_random_lines(1, 20, words=80)]
    script = "import kenlm, sys; print(*map(kenlm.Model(sys.argv[1]).score, sys.argv[2:]))"
    scores = subprocess.check_output(
        [python, "-c", script, export_model(model, tmp_path / "model.arpa"), *lines]
    )
    expected = [float(score) * math.log(10) for score in scores.split()]
    assert compute_likelihoods(model, lines).logprob == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("file_name", ["model.arpa", "model.arpa.gz", "model.ARPA.xz"])
@pytest.mark.parametrize("tokenizer", ["words", "whitespace"])
@pytest.mark.parametrize("order", [1, 3])
def test_round_trip_preserves_model(tmp_path, file_name, tokenizer, order):
    lines = ["So I love America, naïvely.", "a <unk> and <s> and \\<s> and 1\xa0000 </s> 語", "a \ufeffa"]
    model = fit_ngram_model(lines, tokenizer=tokenizer, order=order)
    restored = load_arpa_model(export_model(model, tmp_path / file_name))
    assert restored.tokenizer.surface_forms == model.tokenizer.surface_forms
    for context in ["", "So I", "a <unk> and <s>"]:
        expected = compute_next_token_probabilities(model, context)
        assert compute_next_token_probabilities(restored, context) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        SMALL_ARPA,
        "\ufeff" + SMALL_ARPA.replace("\n", "\r\n"),
        "Made by another toolkit.\n\n" + SMALL_ARPA.replace("\t", "  ").replace("1=", " 1 = "),
        SMALL_ARPA.replace("<unk>", "<UNK>"),
        SMALL_ARPA.replace("1=5", "1=6").replace("-0.7", "-9\t\fa\n-0.7"),
    ],
    ids=["plain", "bom-crlf", "comment-spaces", "upper-case-unk", "form-feed"],
)
def test_scores_follow_backoff_rule_for_any_layout(tmp_path, text):
    likelihoods = compute_likelihoods(load_arpa_text(text, tmp_path), ["a b", "b a z"])
    expected = [-0.2 - 0.1 - 0.3, (-0.5 - 0.4) + (-0.2 - 0.5) + (-0.3 - 1.0) - 0.7]
    assert likelihoods.logprob / math.log(10) == pytest.approx(expected)


def test_ngram_without_its_suffix_is_used(tmp_path):
    text = SMALL_ARPA.replace("2=3", "2=3\nngram 3=1").replace("\\end", "\\3-grams:\n-0.05\t<s> a a\n\\end")
    model = load_arpa_text(text, tmp_path)
    assert compute_next_token_probabilities(model, "a")["a"] == pytest.approx(10**-0.05)
    expected = -0.2 - 0.05 + (-0.3 - 0.7)
    assert compute_likelihoods(model, ["a a"]).logprob[0] == pytest.approx(expected * math.log(10))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", r"no `\\data\\` line"),
        (SMALL_ARPA[: SMALL_ARPA.index("-0.3\tb")], "2 of its 3 2-grams"),
        (SMALL_ARPA.replace("\\end\\", ""), r"expected `\\end\\`"),
        (SMALL_ARPA.replace("2=3", "2=2"), "found `-0.3 b </s>`"),
        (SMALL_ARPA.replace("a b", "a c"), "`c` .* not a 1-gram"),
        (SMALL_ARPA.replace("<s> a", "a b"), "listed twice"),
        (SMALL_ARPA.replace("-0.1", "0.1"), "above 1"),
        (SMALL_ARPA.replace("-0.1", "nan"), "not a number"),
        (SMALL_ARPA.replace("-0.1", "-0,1"), "`-0,1` is not a number"),
    ],
    ids=[
        "empty",
        "truncated",
        "no-end",
        "wrong-count",
        "unknown-word",
        "duplicate",
        "positive",
        "nan",
        "comma",
    ],
)
def test_invalid_file_reports_path_and_cause(tmp_path, text, cause):
    with pytest.raises(nb.UsageError, match=rf"model\.arpa .*{cause}"):
        load_arpa_text(text, tmp_path)
