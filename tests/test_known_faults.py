"""Regression tests for bugs that other decoders and harnesses have shipped, which span several packages."""

import json
import math
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import nextword_bench as nb
from nextword_bench.generation import beam_search
from nextword_bench.models.loader import load_model
from nextword_bench.suggestion.factory import make_suggester
from ngram_reference import fit_ngram_model
from run_helpers import SMALL_SETTINGS, get_custom_decoder, select_case
from stubs import StubMarkovModel, generate_continuations
from tiny_models import END, save_tiny_model

PROMPT = "the cat sat on the mat and then the cat"
OTHER_DECODERS = [
    pytest.param("fast", marks=pytest.mark.slow),
    "hf-lookup",
    pytest.param(get_custom_decoder("forward_keywords"), id="custom"),
    pytest.param(
        "ctranslate2",
        marks=[pytest.mark.slow, pytest.mark.skipif(not find_spec("ctranslate2"), reason="is an extra")],
    ),
]


def generate_tokens(model_directory, decoder, prompts, new_tokens):
    completions = nb.load(model_directory, decoder).generate(prompts, new_tokens, ignore_eos=True)
    return [completion.tokens for completion in completions]


def compute_next_logits(model, tokens):
    return model.module(torch.tensor([tokens])).logits[0, -1]


@pytest.fixture(scope="module")
def tiny_model(get_tiny_model):
    return load_model(get_tiny_model(), "cpu", "float32")


@pytest.fixture(scope="module")
def sampling_checkpoint(get_tiny_model, tmp_path_factory):
    """A copy of the tiny model whose generation_config.json turns on sampling and a repetition penalty."""
    directory = shutil.copytree(get_tiny_model(), tmp_path_factory.mktemp("checkpoint") / "sampling")
    settings = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0, "eos_token_id": 0}
    (directory / "generation_config.json").write_text(json.dumps(settings))
    return directory


def test_beam_score_is_normalized_by_new_tokens_only(monkeypatch):
    """If every token has the log-probability -2, so has every beam, whatever the prompt's length."""
    final_scores = []
    build_output = beam_search._BeamHypotheses.build_output

    def record_scores(hypotheses):
        final_scores.append(hypotheses._scores.flatten().tolist())
        return build_output(hypotheses)

    monkeypatch.setattr(beam_search._BeamHypotheses, "build_output", record_scores)
    logprobs = [-2] * 7 + [math.log(1 - 7 * math.exp(-2))]
    generate_continuations(StubMarkovModel([logprobs] * 8), [[0], [0] * 50], 5, num_beams=3)
    assert final_scores[0] == pytest.approx([-2] * 6)


@pytest.mark.parametrize("decoder", OTHER_DECODERS)
def test_greedy_ignores_generation_config(tiny_model, sampling_checkpoint, decoder):
    tokens = tiny_model.tokenizer.encode(PROMPT)
    for _ in range(12):
        tokens.append(int(compute_next_logits(tiny_model, tokens).argmax()))
    assert generate_tokens(sampling_checkpoint, decoder, [PROMPT], 12) == [tokens[-12:]]


@pytest.fixture(scope="module")
def reference_continuations(sampling_checkpoint):
    """The tokens that `hf` generates after an empty prompt, and after "Hello"."""
    return [generate_tokens(sampling_checkpoint, "hf", [prompt], 6)[0] for prompt in ("", "Hello")]


@pytest.mark.parametrize("decoder", ["cached", "naive", "hf", *OTHER_DECODERS])
def test_empty_prompt_starts_from_bos_token(
    tiny_model, sampling_checkpoint, reference_continuations, decoder
):
    bos_token = tiny_model.tokenizer.backend.convert_tokens_to_ids(END)
    expected = reference_continuations[0]
    assert expected[0] == compute_next_logits(tiny_model, [bos_token]).argmax()
    assert generate_tokens(sampling_checkpoint, decoder, [""], 6) == [expected]
    if decoder != "hf-lookup":  # which supports no batches
        assert generate_tokens(sampling_checkpoint, decoder, ["", "Hello"], 6) == reference_continuations


@pytest.mark.slow
def test_position_limit_is_reachable_and_checked_before_decoding(tmp_path):
    save_tiny_model("gpt2", tmp_path, n_positions=1024)
    prompt = "z" * 1020  # so repetitive that prompt lookup drafts beyond the last position
    outputs = []
    for decoder in ("hf", "cached", "fast", "hf-lookup"):
        predictor = nb.load(tmp_path, decoder)
        outputs.append(predictor.generate(prompt, 4, ignore_eos=True)[0].tokens)
        predictor._decoder = lambda *arguments: pytest.fail("the decoder was called")
        with pytest.raises(nb.UsageError, match=r"prompt \(1020\) \+ new tokens \(10\) .* to 4"):
            predictor.generate(prompt, 10)
    assert len(outputs[0]) == 4
    assert outputs == [outputs[0]] * 4


@pytest.mark.slow
def test_memory_is_independent_of_case_order_and_parent_process(get_tiny_model, tmp_path):
    """The parent is a script that holds 500 MB and has no `__main__` check.

    Two values of `min_agreement` create two cases with the same computation, one of which is measured later.
    """
    decoders = [get_custom_decoder("allocate_temporary"), get_custom_decoder("RetainingDecoder")]
    settings = SMALL_SETTINGS | {"model": get_tiny_model(), "decoder": decoders, "min_agreement": [1, 0.9]}
    (tmp_path / "script.py").write_text(
        "import nextword_bench as nb\n"
        "buffer = b'1' * 500_000_000\n"
        f"nb.run(samples=1, out='out', **{settings})\n"
    )
    process = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    table = nb.read(tmp_path / "out")
    is_later_case = table.case.str.endswith("agree0.9")
    model_memory_mb = []
    for rows in (table[~is_later_case], table[is_later_case]):
        transient = select_case(rows, "allocate_temporary").value
        resident = select_case(rows, "RetainingDecoder").value
        assert transient["decode_memory_mb"] == pytest.approx(200, rel=0.05)
        assert resident["model_memory_mb"] - transient["model_memory_mb"] == pytest.approx(100, rel=0.05)
        model_memory_mb.append(resident["model_memory_mb"])
    assert model_memory_mb[0] == pytest.approx(model_memory_mb[1], abs=2)
    assert model_memory_mb[0] < 150


def test_perplexity_is_weighted_by_token_across_windows_and_lines(tmp_path):
    save_tiny_model("gpt2", tmp_path, n_positions=8)
    model = load_model(str(tmp_path), "cpu", "float32")
    lines = ["zq" * 9 + "z", "z"]
    long_tokens, short_tokens = ([0, *model.tokenizer.encode(line), 0] for line in lines)
    window_starts = [0] * 7 + [4] * 4 + [8] * 4 + [12] * 4 + [13]  # by target of the long line
    target_indices = range(1, len(long_tokens))
    windows = [
        long_tokens[start : index + 1] for start, index in zip(window_starts, target_indices, strict=True)
    ]
    windows += [short_tokens[:2], short_tokens]
    logprobs = [
        compute_next_logits(model, window[:-1]).log_softmax(-1)[window[-1]].item() for window in windows
    ]
    assert nb.load(tmp_path).perplexity(lines) == pytest.approx(math.exp(-sum(logprobs) / 22), rel=1e-4)


@pytest.mark.slow
def test_special_tokens_are_never_suggested():
    suggester = make_suggester("cached", fit_ngram_model(["a b", "a c"]))
    for text in ("", "z z ", "a ", "a b "):
        assert sorted(suggestion.word.lower() for suggestion in suggester.suggest(text, 10)) == [
            "a",
            "b",
            "c",
        ]
