"""The `train ngram` command, and its models through `nb.load`."""

import gzip
import math
import re
import tracemalloc
from unittest.mock import Mock

import pytest
import torch

import nextword_bench as nb
from nextword_bench.cli import train_corpus, train_ngram
from nextword_bench.cli.main import main
from nextword_bench.data import default_corpus
from nextword_bench.data.corpus import Corpus, read_corpus
from nextword_bench.models.loader import load_trained_model
from nextword_bench.models.ngram import memory_estimate, training
from nextword_bench.models.ngram.config import NgramConfig
from nextword_bench.suggestion.factory import make_suggester
from nextword_bench.suggestion.subword import SubwordSuggester
from ngram_reference import ReferenceModel, fit_ngram_model, generate_random_lines

SENTENCES = ["the cat sat on the mat.", "the cat sat on the dog.", "then the dog ran."]
LINES = generate_random_lines(0, 300)


@pytest.fixture
def run_training(tmp_path):
    """Return a function that runs `train ngram` on lines into tmp_path/model and returns its exit code."""

    def run_command(lines, *flags):
        (tmp_path / "text.gz").write_bytes(gzip.compress("\n".join(lines).encode(), 1))
        arguments = [tmp_path / "text.gz", "--out", tmp_path / "model", *flags]
        return main(["train", "ngram", *map(str, arguments)])

    return run_command


@pytest.fixture(scope="module", params=[1, 2, 4])
def model_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ngram")
    result = training.train_ngram_model(LINES, NgramConfig(order=request.param))
    result.save_model(directory, Corpus(LINES, [], []))
    return directory


def spy_on_function(monkeypatch, module, name):
    """Replace the function `name` in `module` by a mock that records its calls, and return the mock.

    `module` must be the caller's: a resolved lazy import bypasses a patch of the defining module.
    """
    spy = Mock(wraps=getattr(module, name))
    monkeypatch.setattr(module, name, spy)
    return spy


def test_directory_and_arpa_file_contain_same_model(run_training, tmp_path):
    assert run_training(LINES, "--order", 4, "--prune", 0, 1, "--arpa", tmp_path / "model.arpa") == 0
    held_out = load_trained_model(str(tmp_path / "model")).read_test_passages()
    assert held_out == read_corpus([tmp_path / "text.gz"]).test != []
    expected = nb.load(tmp_path / "model").perplexity(held_out)
    assert nb.load(tmp_path / "model.arpa").perplexity(held_out) == pytest.approx(expected)


@pytest.mark.parametrize(
    "lines",
    [["a"], ["a b c"], ["a b c"] * 100, ["a b c " * 50_000]],
    ids=["one-word", "one-line", "repeated", "long-line"],
)
def test_degenerate_corpus_trains_and_reports_fallback(run_training, tmp_path, capsys, lines):
    assert run_training(lines, "--order", 6) == 0
    assert "(0.5, 1.0, 1.5)" in capsys.readouterr().out
    assert nb.load(tmp_path / "model").suggest("")[0].word == "A"


@pytest.mark.parametrize(
    ("lines", "flags", "cause"),
    [
        ([], [], "no text"),
        (SENTENCES, ["--order", 9], "--order is 9"),
        (SENTENCES, ["--sample", 2], "--sample is 2"),
        (SENTENCES, ["--size", "nan"], "--size is nan"),
        (SENTENCES, ["--size", 1e-5], "unigrams alone"),
        (SENTENCES, ["--test", "absent.txt"], "absent.txt does not exist"),
        (SENTENCES, ["--test", "test.txt", "--holdout", 0.2], "--holdout"),
        (SENTENCES, ["--min-count", 0], "--min-count is 0"),
        (SENTENCES, ["--arpa", "model.txt"], ".arpa.gz"),
        (SENTENCES, ["--arpa", "absent/model.arpa"], "absent does not exist"),
        (SENTENCES, ["--tokenizer", "gpt2", "--min-count", 2], "is fixed"),
    ],
)
def test_usage_error_prints_one_line_and_writes_nothing(run_training, tmp_path, capsys, lines, flags, cause):
    assert run_training(lines, *flags) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert [path.name for path in tmp_path.iterdir()] == ["text.gz"]


def test_separate_test_file_disables_holdout(run_training, tmp_path, capsys):
    assert run_training(LINES, "--test", tmp_path) == 2
    assert "also in the corpus" in capsys.readouterr().err
    (tmp_path / "test.txt").write_text("\n\n".join(SENTENCES), encoding="utf-8")
    assert run_training(LINES, "--test", tmp_path / "test.txt") == 0
    model = load_trained_model(str(tmp_path / "model"))
    assert model.read_test_passages() == SENTENCES
    assert model.info.train_words == len(" ".join(LINES).split())


def test_oversized_job_is_rejected_before_reading_and_suggests_sample(run_training, capsys, monkeypatch):
    lines = generate_random_lines(0, 4000, words=200)
    monkeypatch.setattr(train_ngram, "get_available_memory_bytes", lambda: 400_000)
    corpus_reader = spy_on_function(monkeypatch, train_corpus, "read_corpus")
    assert run_training(lines) == 2
    (sample,) = re.findall(r"use --sample ([\d.]+)", capsys.readouterr().err)
    assert run_training(lines, "--sample", 2 * float(sample)) == 2
    corpus_reader.assert_not_called()
    assert run_training(lines, "--sample", sample) == 0
    corpus_reader.assert_called_once()


def test_repetitive_text_passes_memory_check(run_training, monkeypatch):
    monkeypatch.setattr(train_ngram, "get_available_memory_bytes", lambda: 2_000_000)
    estimator = spy_on_function(monkeypatch, memory_estimate, "estimate_memory")
    assert run_training([" ".join(SENTENCES)] * 2000, "--order", 6) == 0
    estimator.assert_called_once()  # with the real amount of memory, the estimate would be skipped


@pytest.mark.slow
@pytest.mark.parametrize("config", [NgramConfig(order=3), NgramConfig(order=5), NgramConfig(keep_best=3)])
def test_memory_estimate_from_prefix_is_near_measured_peak(tmp_path, monkeypatch, config):
    path, text = tmp_path / "text.txt", "\n".join(default_corpus.read_split("train")[-3000:])
    size_bytes = path.write_bytes(text.encode())
    monkeypatch.setattr(memory_estimate, "_PREFIX_CHARACTERS", len(text) // 10)
    estimate = memory_estimate.estimate_memory([path], size_bytes, "utf-8", config)
    tracemalloc.start()
    try:
        training.train_ngram_model(read_corpus([path], holdout=0).train, config)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.6 < estimate.compute_peak_bytes(holdout=0, sample=1) / peak_bytes < 1.6


def test_memory_error_is_reported_as_usage_error(run_training, capsys, monkeypatch):
    monkeypatch.setattr(training, "count_ngrams", Mock(side_effect=MemoryError))
    assert run_training(SENTENCES) == 2
    assert re.search(r"out of memory.*--sample", capsys.readouterr().err)


@pytest.mark.parametrize("tokenizer", ["chars", pytest.param("subwords", marks=pytest.mark.slow)])
def test_subword_model_suggests_whole_words(run_training, tmp_path, get_tiny_model, tokenizer):
    name = get_tiny_model() if tokenizer == "subwords" else tokenizer
    assert run_training(SENTENCES * 5, "--tokenizer", name, "--order", 6, "--holdout", 0) == 0
    predictor = nb.load(tmp_path / "model")
    assert predictor.suggest("the cat ")[0].word == "sat"
    assert predictor.suggest("on the d")[0].word == "dog"
    assert predictor.generate("then the dog r", 8)[0].text.startswith("an.")


@pytest.mark.parametrize("order", [1, 4])
def test_character_suggester_matches_generic_suggester(order):
    model = fit_ngram_model(SENTENCES, tokenizer="chars", order=order)
    lines = ["the dog sat on a cat.", "then"]
    specialized, generic = make_suggester("cached", model), SubwordSuggester(model)
    assert specialized.compute_hits(lines) == generic.compute_hits(lines)
    likelihoods = specialized.compute_likelihoods(lines)
    assert likelihoods.logprob == pytest.approx(generic.compute_likelihoods(lines).logprob, rel=1e-5)
    assert likelihoods.is_lossless
    assert not specialized.compute_likelihoods(["unseen: é"]).is_lossless


@pytest.mark.parametrize(
    "strategy",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"top_k": 5},
        {"top_p": 0.9, "temperature": 0.7},
        {"min_p": 0.1},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    ],
    ids=lambda strategy: ",".join(strategy) or "greedy",
)
@pytest.mark.parametrize("ignore_eos", [False, True])
def test_cached_matches_naive(model_directory, strategy, ignore_eos):
    def generate_tokens(decoder):
        prompts = ["", "b1", "a0 c2 b1 a0 new a3"]
        predictor = nb.load(model_directory, decoder)
        completions = predictor.generate(prompts, 12, seed=1, ignore_eos=ignore_eos, **strategy)
        return [completion.tokens for completion in completions]

    assert generate_tokens("cached") == generate_tokens("naive")


def test_padded_row_matches_reference():
    model, reference = fit_ngram_model(LINES, order=4), ReferenceModel(LINES, 4)
    short_prompt, long_prompt = model.tokenizer.encode("b1"), model.tokenizer.encode("a0 c2\nb1")
    padding = [0] * (len(long_prompt) - len(short_prompt))
    mask = torch.tensor([padding + [1] * len(short_prompt), [1] * len(long_prompt)])
    state = model.create_state(mask, extra_capacity=1)
    state.forward_tokens(torch.tensor([padding + short_prompt, long_prompt]))
    logits = state.forward_tokens(torch.tensor([model.tokenizer.lookup_ids(["a0"])] * 2))[:, 0]
    words = model.tokenizer.tokens[2:]
    expected = [math.log(reference.compute_probability(["b1", "a0"], word)) for word in words]
    for row in logits:  # a line break resets the context, so both rows have the same one
        assert row[2:].tolist() == pytest.approx(expected, rel=1e-5)
